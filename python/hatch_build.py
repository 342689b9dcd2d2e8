"""Tells Hatchling how to compile the wheel, and what the sdist needs from the rest of the repository.

The build needs Go, a C compiler and Python's headers. As with Go, the variables CC and GOARCH choose the compiler and the target.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

HERE = Path(__file__).resolve().parent
MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}

# The folder with go.work and the other Go modules: the repository, or the copy of it in an sdist.
SDIST_WORKSPACE = "workspace"
WORKSPACE = HERE / SDIST_WORKSPACE if (HERE / SDIST_WORKSPACE).exists() else HERE.parent


def module_versions() -> str:
    """Give what "kvserver version" shows. An sdist has no git history, so it carries the answer."""
    if (WORKSPACE / "versions").exists():
        return (WORKSPACE / "versions").read_text()
    return ",".join(subprocess.check_output([WORKSPACE / "tools/versions"], text=True).split())


def sdist_files(scratch: Path) -> dict[Path, str]:
    """Give the other modules and a go.work for them, each with its place in the sdist."""
    work = (WORKSPACE / "go.work").read_text().replace("\t./python\n", "\t..\n")
    (scratch / "go.work").write_text(work)
    (scratch / "versions").write_text(module_versions())
    copied = {WORKSPACE / name: name for name in ["go.work.sum", *re.findall(r"(?m)^\t\./(.+)$", work)]}
    written = {path: path.name for path in scratch.iterdir()}
    return {path: f"{SDIST_WORKSPACE}/{name}" for path, name in (copied | written).items()}


def compile_wheel(scratch: Path) -> str:
    """Write libpinion.so, _native.abi3.so and kvserver to scratch. Give the machine that they run on."""
    compiler, headers = shlex.split(os.environ.get("CC", "cc")), Path(sysconfig.get_path("include"))
    for program in ("go", compiler[0]):
        if not shutil.which(program):
            sys.exit(f"wheel: {program} is missing: install it")
    if not (headers / "Python.h").exists():
        sys.exit(f"wheel: {headers} has no Python.h: install Python's headers (on Debian, python3-dev)")
    go = {**os.environ, "CGO_ENABLED": "1", "CC": shlex.join(compiler), "GOWORK": str(WORKSPACE / "go.work")}
    system, architecture = subprocess.check_output(["go", "env", "GOOS", "GOARCH"], env=go, text=True).split()
    if system != "linux" or architecture not in MACHINES:
        sys.exit(f"wheel: Pinion builds for Linux on {' and '.join(MACHINES.values())}, and not for {system} on {architecture}")

    def build(package: Path, mode: str, link: str, output: str) -> None:
        flags = [f"-buildmode={mode}", "-buildvcs=false", "-trimpath", f"-ldflags=-s -w {link}"]
        subprocess.run(["go", "build", *flags, "-o", str(scratch / output)], cwd=package, env=go, check=True)

    build(HERE / "libpinion", "c-shared", "-extldflags=-Wl,-soname,libpinion.so", "libpinion.so")
    # A position-independent program reuses the packages that were compiled for the library.
    build(WORKSPACE / "apps/kvserver", "pie", f"-X main.checkoutVersions={module_versions()}", "kvserver")
    flags = ["-shared", "-fPIC", "-O2", "-s", "-Wall", "-Wextra", "-fvisibility=hidden", f"-I{HERE / 'include'}", f"-I{headers}"]
    subprocess.run([*compiler, *flags, *sorted(HERE.glob("native/*.c")), "-ldl", "-o", scratch / "_native.abi3.so"], check=True)
    return MACHINES[architecture]


class Hook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.scratch = tempfile.TemporaryDirectory()
        scratch = Path(self.scratch.name)
        if self.target_name == "sdist":
            files = sdist_files(scratch)
        else:
            build_data["tag"] = f"cp311-abi3-linux_{compile_wheel(scratch)}"
            build_data["pure_python"] = False
            files = {scratch / Path(place).name: f"pinion/{place}" for place in ("lib/libpinion.so", "_native.abi3.so", "bin/kvserver")}
        build_data["force_include"].update({str(source): place for source, place in files.items()})

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()

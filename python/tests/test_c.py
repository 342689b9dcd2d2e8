"""The wheels, and the C interface that each holds."""

import contextlib
import importlib.metadata
import os
import signal
import sys
import zipfile
from pathlib import Path

import pytest

import pinion
from support import BIN, EXAMPLES, KVSERVER, finish, reserved_port, run, started

MACHINES = {"x86_64": 62, "aarch64": 183}


def build(compiler, source, prefix, program):
    link = [f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lpinion"]
    run([compiler, "-std=c11", "-Wall", "-Wextra", "-Werror", source, f"-I{prefix}/include", *link, "-o", program])
    return program


def test_the_package_is_the_installed_wheel():
    assert pinion.get_prefix().is_relative_to(sys.prefix)
    assert importlib.metadata.version("pinion")
    assert (pinion.get_prefix() / "py.typed").exists()


@pytest.mark.parametrize("machine", MACHINES)
def test_each_wheel_runs_the_example(machine, tmp_path):
    (wheel,) = BIN.glob(f"pinion-*manylinux_2_17_{machine}*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path)
    for name in ("_native.abi3.so", "lib/libpinion.so", "bin/kvserver"):
        assert (tmp_path / "pinion" / name).read_bytes()[18] == MACHINES[machine]

    command = [build(f"{machine}-linux-gnu-gcc", EXAMPLES / "sum.c", tmp_path / "pinion", tmp_path / "sum")]
    if machine != os.uname().machine:
        command = [f"qemu-{machine}", "-L", f"/usr/{machine}-linux-gnu", *command]
    with contextlib.ExitStack() as stack:
        address = stack.enter_context(pinion.Scheduler(workers=2)).address
        stack.enter_context(pinion.Server(address))
        workers = [stack.enter_context(started([*command, f"scheduler={address}", f"rank={rank}"])) for rank in range(2)]
        assert [finish(worker)[0] for worker in workers] == [
            f"worker {rank} of 2: the mean runs from 0.5 to 65535.5\n" for rank in range(2)
        ]


@pytest.mark.parametrize("machine", MACHINES)
def test_each_wheel_runs_on_the_glibc_that_it_names(machine, tmp_path):
    (wheel,) = BIN.glob(f"pinion-*manylinux_2_17_{machine}*.whl")
    with zipfile.ZipFile(wheel) as archive:
        program = archive.extract("pinion/bin/kvserver", tmp_path)
    libraries = BIN.parent / f"wheel/{machine}-conda-linux-gnu/sysroot/lib64"
    command = [libraries / "ld-2.17.so", "--library-path", libraries, program, "doctor", "--provider", "shm"]
    if machine != os.uname().machine:
        command = [f"qemu-{machine}", *command]
    assert "worked" in run(command, LD_BIND_NOW=1)


@pytest.mark.parametrize("command", [[KVSERVER], [sys.executable, "-m", "pinion"]], ids=["script", "module"])
def test_the_wheel_brings_kvserver(command):
    with started([*command, "serve", "--listen", "127.0.0.1:0"], PATH="") as server:
        with pinion.Client(server.stdout.readline().strip()) as client:
            client.push({"x": pinion.alloc(8)})
        server.send_signal(signal.SIGTERM)
        finish(server)
    with started([*command, "nonsense"]) as wrong:
        assert wrong.wait() == 2


def test_ranks_in_c_need_no_server(tmp_path):
    program = build("cc", EXAMPLES / "allreduce.c", pinion.get_prefix(), tmp_path / "allreduce")
    with reserved_port() as port, contextlib.ExitStack() as stack:
        ranks = [stack.enter_context(started([program, f"scheduler=127.0.0.1:{port}", "workers=3", f"rank={i}"])) for i in range(3)]
        assert [finish(rank)[0] for rank in ranks] == [f"the sums are 3 and 3, and rank {i} sent {i}\n" for i in (2, 0, 1)]


def test_wrong_calls_are_errors(tmp_path):
    assert run([build("cc", Path(__file__).with_name("misuse.c"), pinion.get_prefix(), tmp_path / "misuse")]) == "all refused\n"


def test_the_header_is_also_cxx():
    assert run(["c++", "-Wall", "-Werror", "-fsyntax-only", "-x", "c++", pinion.get_prefix() / "include/pinion.h"]) == ""

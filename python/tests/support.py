import contextlib
import os
import socket
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import numpy as np

EXAMPLES = Path(__file__).parent.parent / "examples"
BIN = Path(os.environ["PINION_TEST_BIN"])
KVSERVER = Path(sys.executable).with_name("kvserver")  # the command that pip installed


class Job(NamedTuple):
    address: str
    workers: list
    servers: list


def ramp(shape, scale=1):
    return (np.arange(np.prod(shape)) % 1000 * scale).astype(np.float32).reshape(shape)


@contextlib.contextmanager
def started(command, **variables):
    environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
    with subprocess.Popen(command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


def finish(process):
    out, err = process.communicate(timeout=100)
    assert process.returncode == 0, out + err
    return out, err


def run(command, **variables):
    with started(command, **variables) as process:
        return finish(process)[0]


def script(source, *arguments):
    return [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]


@contextlib.contextmanager
def reserved_port():
    """Keep a port from other programs, while one that sets SO_REUSEADDR may still listen on it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def launch(source, places, workers=1, servers=1, **variables):
    """Run one script as StepMesh's launch scripts do, with more variables for each place. Give each one's output and log."""
    with contextlib.ExitStack() as stack:
        port = stack.enter_context(reserved_port())
        job = {"DMLC_NUM_WORKER": workers, "DMLC_NUM_SERVER": servers, "DMLC_PS_ROOT_URI": "127.0.0.1", "DMLC_PS_ROOT_PORT": port}
        commands = [(source, place) for place in places] + [("import fserver_lib as f; f.init(); f.stop()", {"DMLC_ROLE": "scheduler"})]
        processes = [stack.enter_context(started(script(text), **job, **variables, **place)) for text, place in commands]
        results = [process.communicate(timeout=100) for process in processes]
        assert not any(process.returncode for process in processes), "\n".join(out + err for out, err in results)
        return results

"""A child that outlives its parent holds none of the parent's connections."""

import contextlib
import os
import signal
from collections.abc import Iterator
from pathlib import Path

import pytest

import pinion
from support import finish, ramp, script, started

# With this, only the end of a socket can tell of a death in time.
PATIENT = {"PINION_PEER_TIMEOUT": "1h"}

FORK = """
        import multiprocessing, os, resource, sys, time, warnings, pinion
        warnings.simplefilter("ignore")

        def fork(how):
            if how == "multiprocessing":
                child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(200,))
                child.start()
                return child.pid
            limits = resource.getrlimit(resource.RLIMIT_NOFILE)
            if how == "with no descriptor left":
                resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
            if not (pid := os.fork()):
                time.sleep(200)
                os._exit(0)
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            return pid
"""


@contextlib.contextmanager
def orphan(pid: int) -> Iterator[None]:
    try:
        yield
    finally:
        os.kill(pid, signal.SIGKILL)  # This raises if the child did not last.


@pytest.mark.parametrize(
    ("how", "variables"),
    [
        ("fork", {"PINION_PROVIDER": "shm"}),
        ("multiprocessing", {"PINION_PROVIDER": "tcp", "PINION_STREAMS": "2"}),
        ("with no descriptor left", {"PINION_PROVIDER": "tcp", "PINION_TLS": "on"}),
    ],
)
def test_a_killed_worker_is_noticed_at_once(monkeypatch: pytest.MonkeyPatch, how: str, variables: dict[str, str]) -> None:
    for name, value in (PATIENT | variables).items():
        monkeypatch.setenv(name, value)
    source = """
        import numpy as np
        worker = pinion.Worker(sys.argv[1])
        print(fork(sys.argv[2]), flush=True)
        worker.push_pull({"x": np.ones(1 << 20, np.float32)})
        worker.barrier()
        time.sleep(200)
    """
    with (
        pinion.Scheduler(workers=2) as scheduler,
        pinion.Server(scheduler.address),
        started(script(FORK + source, scheduler.address, how)) as parent,
        pinion.Worker(scheduler.address) as worker,
        orphan(int(parent.stdout.readline())),
    ):
        x = ramp(1 << 20)
        worker.push_pull({"x": x}, timeout=60)
        assert (x == ramp(1 << 20) + 1).all()
        worker.barrier(timeout=60)
        parent.kill()
        with pytest.raises(pinion.PeerLostError):
            worker.push_pull({"x": x}, timeout=20)
        with pytest.raises(pinion.PeerLostError):
            worker.barrier(timeout=20)


def test_a_killed_server_leaves_its_port_and_its_folder_free(tmp_path: Path) -> None:
    source = """
        server = pinion.Server(sys.argv[1], data=sys.argv[2])
        print(fork("fork"), server.address, flush=True)
        time.sleep(200)
    """
    with pinion.Scheduler() as scheduler, started(script(FORK + source, scheduler.address, tmp_path)) as parent:
        child, address = parent.stdout.readline().split()
        with orphan(int(child)), pinion.Client(scheduler.address) as client:
            client.push({"x": ramp(4)})
            parent.kill()
            parent.wait()
            with pinion.Server(scheduler.address, data=str(tmp_path), listen=address, timeout=20):
                x = ramp(4, 0)
                client.pull({"x": x}, timeout=20)
                assert x.tolist() == [0, 1, 2, 3]


def test_a_child_keeps_its_own_descriptors() -> None:
    source = """
        import socket

        def sockets():
            paths = {fd: "/proc/self/fd/" + fd for fd in os.listdir("/proc/self/fd")}
            return {fd for fd, path in paths.items() if os.path.exists(path) and "socket:" in os.readlink(path)}

        inherited = sockets()
        with pinion.Scheduler() as scheduler, pinion.Server(scheduler.address):
            pinion.Client(scheduler.address).close()
            pairs = [socket.socketpair() for _ in range(200)]  # These take the numbers that the client had.
            with pinion.Client(scheduler.address) as client:
                if not os.fork():
                    assert sockets() == inherited | {str(end.fileno()) for pair in pairs for end in pair}
                    for near, _ in pairs:
                        near.send(b"x")
                    os._exit(0)
                assert os.wait()[1] == 0
                assert all(far.recv(1) == b"x" for _, far in pairs)
                client.push({"x": pinion.alloc(100_000)})
    """
    with started(script(FORK + source)) as process:
        assert finish(process) == ("", "")

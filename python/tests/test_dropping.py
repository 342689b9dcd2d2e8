"""Clients and handles that are dropped, and services that are."""

import copy
import gc
import os
import time
import weakref
from pathlib import Path

import numpy as np
import pytest

import pinion
from support import KVSERVER, finish, ramp, run, script, started


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def usage():
    """Give this process's descriptors, threads and resident MiB."""
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return np.array([len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), pages * os.sysconf("SC_PAGE_SIZE") >> 20])


def test_dropped_clients_are_closed(provider):
    def use(count):
        for i in range(count):
            client = pinion.Client(address, provider=provider)
            handle = client.start_push({"x": ramp(10_000)})
            if i % 3 == 0:
                handle.wait()
            elif i % 3 == 1:
                client.cycle = client, handle
        del client, handle
        gc.collect()

    with started([KVSERVER, "serve", "--listen", "127.0.0.1:0"]) as server:
        address = server.stdout.readline().strip()
        use(30)
        before = usage()
        for _ in range(10):
            use(30)
        eventually(lambda: (usage() - before <= [0, 8, 32]).all())
        total = ramp(10_000)
        pinion.Client(address).pull({"x": total})
    np.testing.assert_array_equal(total, ramp(10_000, 330))


@pytest.mark.parametrize("keep_handle", [True, False])
def test_a_started_call_keeps_its_worker_open(keep_handle):
    source = """
        import sys, pinion
        worker = pinion.Worker(sys.argv[1])
        worker.barrier()
        x = pinion.empty(3)
        x[:] = 1
        worker.push_pull({"x": x})
        try:
            worker.barrier()
        except pinion.PeerLeftError:
            print(*x)
    """
    with pinion.Scheduler(workers=2) as scheduler, pinion.Server(scheduler.address), started(script(source, scheduler.address)) as other:
        worker, x = pinion.Worker(scheduler.address), pinion.empty(3)
        x[:] = 2
        handle = worker.start_push_pull({"x": x})
        worker.barrier()
        del worker
        if keep_handle:
            handle.wait()
        else:
            del handle
        assert finish(other)[0] == "3.0 3.0 3.0\n"
    assert x.tolist() == [3, 3, 3]


def test_a_copy_keeps_its_client_open(start):
    address = start().address
    for duplicate in (copy.copy, copy.deepcopy):
        assert duplicate(pinion.Client(address)).stored() == []


@pytest.mark.parametrize("finished", [True, False])
def test_dropped_handles_release_their_tensors(start, finished):
    first, second = start(workers=2).workers
    tensors = {str(i): ramp(1000) for i in range(200)}
    alive = weakref.WeakValueDictionary(tensors)
    handles = [first.start_push_pull({key: tensors.pop(key)}) for key in list(tensors)]
    if not finished:
        handles.clear()
    assert len(alive) == 200
    second.push_pull({str(i): ramp(1000) for i in range(200)})
    if finished:
        eventually(lambda: all(handle.done() for handle in handles))
        handles.clear()
        assert not alive
    eventually(lambda: not alive)


def test_dropped_services_keep_running():
    source = """
        import gc, pinion
        address = pinion.Scheduler(servers=1).address
        pinion.Server(address)
        gc.collect()
        worker = pinion.Worker(address)
        worker.push({"x": pinion.alloc(3)})
        print(worker.stored()[0].key)
    """
    assert run(script(source)) == "x\n"


def test_a_program_ends_with_calls_under_way():
    source = """
        import sys, pinion
        worker = pinion.Worker(sys.argv[1])
        kept = worker.start_push_pull({"kept": pinion.alloc(3)})
        worker.start_push_pull({"dropped": pinion.alloc(3)})
        del worker
    """
    with (
        pinion.Scheduler(workers=2) as scheduler,
        pinion.Server(scheduler.address),
        started(script(source, scheduler.address)) as process,
        pinion.Worker(scheduler.address) as worker,
    ):
        assert finish(process)[1].count("handle was dropped") == 1
        with pytest.raises(pinion.PeerLeftError):
            worker.barrier()

"""Blocks of writes that happen wholly or not at all, and what is left after a server is lost."""

import contextlib
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import pinion
import pinion.nn
from support import KVSERVER, ramp, script, started

LARGE = 2_000_000  # Such a tensor lies on both servers.
TABLE, IDS = pinion.Table("t", 4), range(100)
BEFORE = {"large": {1}, "small": {1}, "old": {1}, "t": {1}}
AFTER = {"large": {3}, "small": {-1}, "new": {5}, "t": {3}}


def full(count, value):
    return np.full(count, value, np.float32)


def contents(client):
    """Give the distinct values of each tensor and table."""
    tensors = {info.key: np.empty(info.shape, info.dtype) for info in client.stored()}
    client.pull(tensors)
    tensors |= {table.key: client.pull_rows(table, IDS) for table in client.tables()}
    return {key: set(np.unique(tensor).tolist()) for key, tensor in tensors.items()}


def prepare(client):
    client.push({"large": full(LARGE, 1), "small": full(3, 1), "old": full(LARGE, 1)})
    client.push_rows(TABLE, IDS, full((100, 4), 1))


def write(client):
    """Turn BEFORE into AFTER, with every kind of write."""
    client.push({"large": full(LARGE, 1)})
    client.start_push({"large": full(LARGE, 1), "new": full(LARGE, 5)}).wait()
    client.step(pinion.SGD(1), {"small": full(3, 2)})
    embedding = pinion.nn.Embedding(client, TABLE, pinion.SGD(1))
    embedding(torch.arange(100)).sum().neg().backward()
    client.push_rows(TABLE, IDS, full((100, 4), 1))
    embedding.step()
    client.delete("old")


@pytest.fixture
def worker(start, provider):
    (worker,) = start(servers=2, provider=provider).workers
    prepare(worker)
    return worker


@pytest.fixture
def elsewhere():
    """Give a function that calls another on a thread of its own."""
    with ThreadPoolExecutor(1) as thread:
        yield lambda *call: thread.submit(*call).result(60)


def test_a_block_is_applied_at_its_end(worker, elsewhere):
    with worker.together(timeout=60):
        write(worker)
        assert elsewhere(contents, worker) == BEFORE
    assert contents(worker) == AFTER


def test_the_commit_waits_for_calls_that_were_only_started(worker):
    with worker.together():
        handle = worker.start_push({"large": full(LARGE, 1)})
        worker.start_push({"old": full(LARGE, 1)})
    assert contents(worker) == BEFORE | {"large": {2}, "old": {2}}
    handle.wait()


def test_reads_do_not_see_the_blocks_writes(worker):
    with worker.together():
        worker.push({"small": full(3, 1), "new": full(3, 1)})
        assert [info.key for info in worker.stored()] == ["large", "old", "small"]
        worker.pull({"old": full(LARGE, 0)})
        with pytest.raises(pinion.InvalidError):
            worker.pull({"small": full(3, 0)})
    assert contents(worker) == BEFORE | {"small": {2}, "new": {1}}


def test_an_exception_aborts(worker):
    with contextlib.suppress(KeyError), worker.together():
        write(worker)
        raise KeyError
    assert contents(worker) == BEFORE
    write(worker)
    assert contents(worker) == AFTER


FAILURES = {
    "mismatch": lambda client: client.push({"small": ramp(4)}),
    "started": lambda client: client.start_step(pinion.SGD(1), {"absent": ramp(4)}).wait(),
    "no tensor": lambda client: client.push({1: ramp(4)}),
    "wrong id": lambda client: client.push_rows(TABLE, [2**64], ramp(4)),
}


@pytest.mark.parametrize("failure", FAILURES.values(), ids=FAILURES)
def test_a_failed_write_fails_the_commit(worker, failure):
    def block():
        with worker.together():
            write(worker)
            with contextlib.suppress(pinion.Error, TypeError):  # Servers check a write against the store only at the commit.
                failure(worker)

    with pytest.raises(pinion.Error) as caught:
        block()
    assert not caught.value.partial
    assert contents(worker) == BEFORE


def test_other_threads_are_not_in_the_block(worker, elsewhere):
    def own_block():
        with worker.together():
            worker.push({"large": full(LARGE, 1)})

    with contextlib.suppress(KeyError), worker.together():
        write(worker)
        elsewhere(worker.push, {"small": full(3, 1)})
        elsewhere(own_block)
        raise KeyError
    assert contents(worker) == BEFORE | {"small": {2}, "large": {2}}


def test_a_nested_block_joins_the_outer(worker, elsewhere):
    with worker.together():
        with worker.together():
            write(worker)
        assert elsewhere(contents, worker) == BEFORE
    assert contents(worker) == AFTER


def test_an_exception_in_a_nested_block_aborts_both(worker):
    def block():
        with worker.together():
            with contextlib.suppress(KeyError), worker.together():
                raise KeyError("inner")
            write(worker)

    with pytest.raises(pinion.Error, match=r"nothing was committed.*inner"):
        block()
    assert contents(worker) == BEFORE


def test_blocks_need_an_open_client_and_a_possible_timeout(worker):
    with pytest.raises(pinion.InvalidError, match="timeout"), worker.together(timeout=-1):
        write(worker)
    assert contents(worker) == BEFORE
    worker.close()
    with pytest.raises(pinion.ClosedError), worker.together():
        pass


def test_rounds_barriers_and_checkpoints_work_in_a_block(start, tmp_path):
    (worker,) = start(servers=2, data=tmp_path).workers
    prepare(worker)
    value = ramp(LARGE)
    with worker.together():
        write(worker)
        worker.push_pull({"large": value}, timeout=60)
        worker.barrier(timeout=60)
        assert worker.checkpoint(timeout=60) > 0
    np.testing.assert_array_equal(value, ramp(LARGE))
    assert contents(worker) == AFTER


def test_a_process_that_is_killed_in_a_block_writes_nothing(start):
    source = f"""
        import os, sys, pinion
        client = pinion.Client(sys.argv[1])
        with client.together():
            client.push({{"large": pinion.alloc({LARGE}), "new": pinion.alloc(3)}}, set=True)
            client.push_rows(pinion.Table("t", 4), range(100), pinion.alloc((100, 4)), set=True)
            client.delete("old")
            os.kill(os.getpid(), 9)
    """
    job = start(servers=2)
    (worker,) = job.workers
    prepare(worker)
    with started(script(source, job.address)) as process:
        assert process.wait(60) == -signal.SIGKILL
    assert contents(worker) == BEFORE
    write(worker)
    assert contents(worker) == AFTER


@contextlib.contextmanager
def replaced_server(*flags):
    """Give a worker whose job has stored BEFORE, after one of its two servers was killed and replaced."""
    with pinion.Scheduler(servers=2) as scheduler, contextlib.ExitStack() as stack:
        command = [KVSERVER, "server", "--scheduler", scheduler.address, *flags, "--rank"]
        stack.enter_context(started([*command, "0"]))
        with started([*command, "1"]):
            worker = pinion.Worker(scheduler.address, timeout=60)
            prepare(worker)
        with started([*command, "1"]), worker:
            yield worker


def test_a_killed_server_with_data_loses_nothing(tmp_path):
    with replaced_server("--data", tmp_path) as worker:
        assert contents(worker) == BEFORE


def test_what_a_server_without_data_held_is_lost():
    with replaced_server() as worker:
        value, deadline = full(LARGE, 0), time.monotonic() + 60
        while True:  # Until the new server has joined, the old one is just gone.
            with pytest.raises((pinion.LostError, pinion.PeerLostError)) as caught:
                worker.pull({"large": value}, timeout=60)
            if isinstance(caught.value, pinion.LostError) or time.monotonic() > deadline:
                break
            time.sleep(0.01)
        for call in (worker.pull, worker.push):
            with pytest.raises(pinion.LostError, match="large") as caught:
                call({"large": value}, timeout=60)
            assert not caught.value.partial
        with pytest.raises(pinion.LostError):
            worker.pull_rows(TABLE, IDS, timeout=60)
        worker.push({"large": full(LARGE, 7), "small": full(3, 7)}, set=True)
        worker.delete("old", "t")
        assert contents(worker) == {"large": {7}, "small": {7}}

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pinion
from support import ramp


def test_store(start, provider):
    job = start(workers=2, servers=2, provider=provider)
    for worker in job.workers:
        worker.push({"w": ramp(300_000), "b": ramp(3)})
    with pinion.Client(job.address, provider=provider) as client:
        weights, bias = pinion.empty(300_000), np.empty(3, np.float32)
        client.start_push({"b": ramp(3, 7)}, set=True).wait()
        client.start_pull({"w": weights, "b": bias}).wait()
        assert client.stats()["providers"] == [provider]
    np.testing.assert_array_equal(weights, ramp(300_000, 2))
    np.testing.assert_array_equal(bias, ramp(3, 7))


def test_results_go_by_key(start, provider):
    job = start(workers=2, servers=2, provider=provider)
    outs = [{"b": np.empty(3, np.float32), "a": np.empty(200_000, np.float32)} for _ in job.workers]
    handles = [
        worker.start_push_pull({"a": ramp(200_000, 2 * worker.rank), "b": ramp(3, 4 * worker.rank)}, out, mean=True)
        for worker, out in zip(job.workers, outs, strict=True)
    ]
    for handle, out in zip(handles, outs, strict=True):
        handle.wait()
        assert handle.done()
        np.testing.assert_array_equal(out["a"], ramp(200_000))
        np.testing.assert_array_equal(out["b"], ramp(3, 2))
    for out in ({}, {"b": ramp(3)}, {"a": ramp(3), "b": ramp(3)}):
        with pytest.raises(pinion.InvalidError, match="out has"):
            job.workers[0].push_pull({"a": ramp(3)}, out)


def test_errors_carry_their_cause(start):
    job = start(workers=2)
    first, second = job.workers
    with pytest.raises(pinion.UnknownKeyError, match="absent"):
        first.pull({"absent": ramp(3)})
    first.push({"w": ramp(3)})
    with pytest.raises(pinion.MismatchError) as caught:
        first.push({"w": ramp(4)})
    error = pickle.loads(pickle.dumps(caught.value))
    assert '"w"' in error.cause
    assert str(error) == f"{error.cause}\n{error.remedy}"

    handle = first.start_push_pull({"x": pinion.empty(100_000)})
    assert not handle.done()
    with pytest.raises(pinion.InvalidError):
        handle.wait(-1)
    for _ in range(2):
        with pytest.raises(TimeoutError, match='on key "x"') as caught:
            handle.wait(0.01)
    assert caught.value.quarantined

    handle = first.start_push_pull({"y": ramp(3)})
    second.close()
    with pytest.raises(pinion.PeerLeftError, match="worker 1"):
        handle.wait()
    with pytest.raises(pinion.ClosedError):
        second.push({"w": ramp(3)})


def test_settings(start, monkeypatch):
    address = start().address
    with pytest.raises(pinion.InvalidError, match="PINION_SCHEDULER"):
        pinion.Client()
    with pytest.raises(pinion.InvalidError, match='no setting "pin-budgets"'):
        pinion.Client(address, pin_budgets=1)
    monkeypatch.setenv("PINION_SCHEDULER", address)
    with pinion.Client(provider=["tcp"], peer_timeout=20.5, pool_limit=1 << 30, rank=None) as client:
        assert client.stats()["providers"] == ["tcp"]
    monkeypatch.setenv("PINION_TOKEN", "another")
    with pytest.raises(pinion.RefusedError, match="token"):
        pinion.Client()


def test_a_dropped_call_that_fails_warns(worker):
    def drop():
        worker.start_pull({"absent": ramp(3)})
        worker.close()

    with pytest.warns(RuntimeWarning, match="handle was dropped"):
        drop()


def test_waiting_releases_the_gil(start):
    job = start(workers=4)

    def step(worker):
        value = np.ones(10_000, np.float32)
        for _ in range(5):
            worker.push_pull({"x": value}, timeout=60)
            worker.barrier(timeout=60)
        return value[-1]

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(step, job.workers)) == [4**5] * 4


def test_closing_ends_another_threads_wait(start):
    first, _ = start(workers=2).workers
    closer = threading.Timer(0.1, first.close)
    closer.start()
    with pytest.raises(pinion.ClosedError):
        first.push_pull({"x": ramp(3)})
    closer.join()

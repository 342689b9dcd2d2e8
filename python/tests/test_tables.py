import re
import sys

import numpy as np
import pytest
import torch

import pinion
import pinion.nn
from support import EXAMPLES, KVSERVER, ramp, run, started

DENSE = {
    "sgd": (pinion.SGD(0.1), lambda p: torch.optim.SGD(p, 0.1)),
    "momentum": (pinion.SGD(0.1, 0.9, 0.01), lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.01)),
    "adagrad": (pinion.Adagrad(0.1, 0.01), lambda p: torch.optim.Adagrad(p, 0.1, weight_decay=0.01)),
    "adam": (pinion.Adam(0.01), lambda p: torch.optim.Adam(p, 0.01)),
    "tuned adam": (pinion.Adam(0.01, (0.5, 0.9), 0.1, 0.02), lambda p: torch.optim.Adam(p, 0.01, (0.5, 0.9), 0.1, 0.02)),
}
SPARSE = {
    "sgd": DENSE["sgd"],
    "adagrad": (pinion.Adagrad(0.1), lambda p: torch.optim.Adagrad(p, 0.1)),
    "adam": (pinion.Adam(0.01), lambda p: torch.optim.SparseAdam(p, 0.01)),
    "tuned adam": (pinion.Adam(0.01, (0.5, 0.9), 0.1), lambda p: torch.optim.SparseAdam(p, 0.01, (0.5, 0.9), 0.1)),
}


@pytest.mark.parametrize(("ours", "theirs"), DENSE.values(), ids=DENSE)
def test_dense_keys_follow_pytorch(start, ours, theirs):
    (worker,) = start(servers=3).workers
    torch.manual_seed(0)
    weights = {"large": torch.randn(300, 1000, requires_grad=True), "small": torch.randn(5, requires_grad=True)}
    optimizer = theirs(weights.values())
    worker.push(weights, set=True)
    for _ in range(10):
        for weight in weights.values():
            weight.grad = torch.randn_like(weight) + 5
        worker.step(ours, {key: weight.grad for key, weight in weights.items()})
        optimizer.step()
    pulled = {key: torch.empty_like(weight) for key, weight in weights.items()}
    worker.pull(pulled)
    torch.testing.assert_close(pulled, weights)


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize(("ours", "theirs"), SPARSE.values(), ids=SPARSE)
def test_the_module_follows_pytorch(start, provider, ours, theirs):
    (worker,) = start(servers=3, provider=provider).workers
    torch.manual_seed(0)
    table, every = pinion.Table("t", 12, "normal", 0.5, seed=3), torch.arange(40)
    remote = pinion.nn.Embedding(worker, table, ours)
    local = torch.nn.Embedding.from_pretrained(worker.pull_rows(table, every).clone(), freeze=False, sparse=True)
    optimizer = theirs(local.parameters())
    for step in range(20):
        # Small batches leave some servers out, and large ones repeat ids.
        ids, scale = torch.randint(40, (2, 1 + step % 2 * 30)), torch.rand(12) + 1
        optimizer.zero_grad()
        for module in (remote, local):
            ((module(ids) * scale).sum() + module(ids[0]).mul_(2).sum()).backward()
        optimizer.step()
        remote.step()
    torch.testing.assert_close(remote(every), local.weight)


def test_rows_of_any_ids(worker):
    table = pinion.Table("t", 3, "uniform", 0.25, seed=2**64 - 1)
    first = worker.pull_rows(table, [-1, 7])
    assert worker.tables() == {}
    assert 0 < np.abs(first).max() < 0.25
    for ids in ([2**64 - 1, 7], np.array([-1, 7], np.int32), torch.tensor([-1, 7], dtype=torch.int16), np.array([-1, 0, 7])[::2]):
        np.testing.assert_array_equal(worker.pull_rows(table, ids), first)
    worker.start_push_rows(table, [7, 7], ramp((2, 3)), set=True).wait()
    worker.push_rows(table, [7, 7], np.ones((2, 3), np.float32))
    worker.start_step_rows(table, pinion.SGD(2), [7], ramp((1, 3))).wait()
    out = pinion.empty((1, 3))
    worker.start_pull_rows(table, range(7, 8), out).wait()
    assert out.tolist() == [[5, 4, 3]]
    assert worker.pull_rows(table, []).shape == (0, 3)
    assert worker.tables() == {table: 1}
    worker.delete("t", "absent")
    assert worker.tables() == {}


def test_wrong_rows_are_refused(worker):
    table = pinion.Table("t", 3)
    for ids, rows in (([1], ramp(4)), ([1, 2], ramp((3, 2))), ([1], np.zeros(3)), (ramp(2), ramp(3)), ([2**64], ramp(3))):
        with pytest.raises(pinion.InvalidError):
            worker.push_rows(table, ids, rows)
    with pytest.raises(pinion.InvalidError, match="learning rate"):
        worker.step_rows(table, pinion.SGD(float("nan")), [1], ramp(3))
    for place in range(15):
        for bad in (np.nan, -np.inf):
            gradients = np.full(15, np.finfo(np.float32).max)
            gradients[place] = bad
            with pytest.raises(pinion.InvalidError, match="not finite"):
                worker.step_rows(table, pinion.SGD(1), range(5), gradients)
    assert worker.tables() == {}
    worker.step_rows(table, pinion.Adam(), [1], ramp(3))
    with pytest.raises(pinion.MismatchError, match="optimiser adam"):
        worker.step_rows(table, pinion.Adagrad(), [1], ramp(3))
    with pytest.raises(pinion.MismatchError, match="rows of 3"):
        worker.pull_rows(pinion.Table("t", 4), [1])


def test_a_killed_server_without_a_log_goes_back_to_its_checkpoint(tmp_path):
    with pinion.Scheduler() as scheduler:
        command = [KVSERVER, "server", "--scheduler", scheduler.address, "--data", tmp_path, "--durability", "checkpoint"]
        with started(command):
            worker = pinion.Worker(scheduler.address, timeout=60)
            worker.push({"x": ramp(3)})
            assert worker.checkpoint() == 1
            worker.push({"x": ramp(3)})
        with pinion.Server(scheduler.address, data=tmp_path, durability="checkpoint", checkpoint_interval=0), worker:
            value = np.empty(3, np.float32)
            with pytest.raises(pinion.RollbackError) as caught:
                worker.pull({"x": value})
            assert caught.value.version == 1
            worker.pull({"x": value})
            assert worker.regroup() == [0]
            worker.push_pull({"x": value})
            assert value.tolist() == [0, 1, 2]


def test_the_recommender_learns_under_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    with started([KVSERVER, "serve", "--listen", "127.0.0.1:7070"]) as server:
        assert server.stdout.readline() == "127.0.0.1:7070\n", "the launcher's port is in use"
        report = run([*torchrun, "--nproc-per-node", "2", EXAMPLES / "recommender.py"], GLOO_SOCKET_IFNAME="lo")
    workers, right, rows = re.fullmatch(r"(\d) workers predict ([\d.]+)% of new clicks, with (\d+) rows\n", report).groups()
    assert (workers, rows) == ("2", "800")
    assert float(right) > 85

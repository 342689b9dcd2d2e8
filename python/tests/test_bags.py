import copy
import time

import numpy as np
import pytest
import torch

import pinion
import pinion.nn
from support import KVSERVER, run

TABLE, EVERY = pinion.Table("t", 24, "normal", 0.5, seed=3), torch.arange(300)


@pytest.mark.parametrize("padding", [None, 0])
@pytest.mark.parametrize(("mode", "weighted"), [("sum", None), ("sum", False), ("sum", True), ("mean", None), ("max", None)])
def test_bags_follow_pytorch(start, provider, mode, weighted, padding):
    (worker,) = start(servers=2, provider=provider).workers
    torch.manual_seed(0)
    remote = pinion.nn.EmbeddingBag(worker, TABLE, pinion.Adagrad(0.1, eps=0.1), mode, padding_idx=padding)
    local = torch.nn.EmbeddingBag.from_pretrained(worker.pull_rows(TABLE, EVERY), freeze=False, mode=mode, padding_idx=padding)
    optimizer = torch.optim.Adagrad(local.parameters(), 0.1, eps=0.1)
    cases = [
        (torch.randint(300, (7, 40)), None),
        (torch.randint(3, (200, 2), dtype=torch.int32), None),
        (torch.randint(300, (90,)), torch.tensor([0, 0, 1, 50, 50, 90])),
        (torch.tensor([0, 0, 5]), torch.tensor([0, 2])),
        (torch.zeros(0, dtype=torch.int64), torch.tensor([0, 0])),
    ]
    for ids, offsets in cases * 2:
        weights, results = None if weighted is None else torch.rand(ids.shape), []
        optimizer.zero_grad()
        for module in (remote, local):
            own = None if weights is None else weights.clone().requires_grad_(weighted)
            pooled = module(ids, offsets, own)
            (pooled * torch.linspace(-1, 2, pooled.numel()).view_as(pooled)).sum().backward()
            results.append((pooled, own.grad if weighted else 0))
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
        optimizer.step()
        remote.step()
    torch.testing.assert_close(worker.pull_rows(TABLE, EVERY), local.weight.detach(), atol=1e-4, rtol=1e-4)
    assert (0 in np.concatenate([ids for ids, _ in worker.scan_rows(TABLE)])) == (padding is None)


def test_other_forms_of_bags(worker):
    rows = worker.pull_rows(TABLE, EVERY)
    want = torch.stack([rows[:2].mean(0), rows[2]])
    bag = pinion.nn.EmbeddingBag(worker, TABLE, include_last_offset=True)
    torch.testing.assert_close(bag(EVERY[:3], torch.tensor([0, 2, 3])), want)
    torch.testing.assert_close(bag(torch.nested.nested_tensor([EVERY[:2], EVERY[2:3]], layout=torch.jagged)), want)
    assert copy.deepcopy(bag).bfloat16()(EVERY.view(-1, 3)).dtype == torch.bfloat16
    assert np.allclose(worker.pull_bags(TABLE, [0, 1, 2], [0, 2], weights=np.float32([0.5, 0.5, 1])), want)


def test_padding_is_zeros_and_is_not_trained(worker):
    remote = pinion.nn.Embedding(worker, TABLE, pinion.SGD(0.5), padding_idx=2)
    local = torch.nn.Embedding.from_pretrained(worker.pull_rows(TABLE, EVERY) * (EVERY != 2)[:, None], freeze=False, padding_idx=2)
    ids = torch.tensor([[2, 1], [1, 4]])
    for module in (remote, local):
        module(ids).exp().sum().backward()
    remote.step()
    torch.optim.SGD(local.parameters(), 0.5).step()
    torch.testing.assert_close(remote(ids), local(ids))
    assert worker.tables() == {TABLE: 2}


def test_bad_input_is_named_and_changes_nothing(worker):
    bag, ids = pinion.nn.EmbeddingBag(worker, TABLE, pinion.SGD(1)), EVERY[:4]
    worker.push_rows(TABLE, ids, torch.ones(4, 24), set=True)
    for text, call in {
        "offsets must rise": lambda: bag(ids, torch.tensor([0, 3, 2])),
        "from 0 to at most the 4": lambda: bag(ids, torch.tensor([0, 5])),
        "offset 2 is 2 after 3": lambda: worker.pull_bags(TABLE, ids, [0, 3, 2]),
        "offsets are float32": lambda: bag(ids, torch.zeros(1)),
        "1-D offsets": lambda: bag(ids),
        "in the mode mean": lambda: bag(ids, EVERY[:1], torch.ones(4)),
        "as their weights": lambda: worker.pull_bags(TABLE, ids, [0], weights=torch.ones(3)),
        "mode 'min'": lambda: pinion.nn.EmbeddingBag(worker, TABLE, mode="min"),
        "there are 4 ids": lambda: worker.step_rows(TABLE, pinion.FTRL(), ids, torch.ones(3, 24)),
        "gives 8 float32": lambda: worker.delete_rows(pinion.Table("t", 8), ids),
        "gives 24 bfloat16": lambda: worker.delete_rows(pinion.Table("t", 24, "normal", 0.5, 3, dtype=torch.bfloat16), ids),
        "rows of float64": lambda: pinion.Table("t", 1, dtype=np.float64),
        "max_rows=0": lambda: pinion.Table("t", 1, max_rows=0),
        "expire_after=nan": lambda: pinion.Table("t", 1, expire_after=float("nan")),
        "only for tables": lambda: worker.step(pinion.RowWiseAdagrad(), {"w": torch.ones(1)}),
        "learning rate above 0": lambda: worker.step_rows(TABLE, pinion.FTRL(0), ids, torch.ones(4, 24)),
        "named 'b'": lambda: pinion.nn.EmbeddingCollection({"a": bag})({"b": ids}),
    }.items():
        with pytest.raises((pinion.InvalidError, pinion.MismatchError), match=text):
            call()
    assert worker.pull_rows(TABLE, ids).eq(1).all()


def row_wise(weight, gradient, state):
    state["sum"] = state.get("sum", 0) + gradient.square().mean(1, keepdim=True)
    return weight - 0.1 * gradient / (state["sum"].sqrt() + 1e-10)


def ftrl(weight, gradient, state):
    z, n = state.get("z", 0), state.get("n", torch.zeros(()))
    state["z"], state["n"] = z, n = z + gradient - ((n + gradient**2).sqrt() - n.sqrt()) / 0.1 * weight, n + gradient**2
    return torch.where(z.abs() <= 1.5, 0, -(z - z.sign() * 1.5) / ((2 + n.sqrt()) / 0.1 + 0.3))


def adamw(weight, gradient, state):
    parameter = state.setdefault("parameter", weight.clone())
    parameter.grad = gradient
    state.setdefault("optimizer", torch.optim.AdamW([parameter], 0.1, eps=0.01, weight_decay=0.2)).step()
    return parameter


@pytest.mark.parametrize(
    ("ours", "formula"),
    [(pinion.RowWiseAdagrad(0.1), row_wise), (pinion.FTRL(0.1, 2, 1.5, 0.3), ftrl), (pinion.AdamW(0.1, eps=0.01, weight_decay=0.2), adamw)],
)
def test_optimisers_follow_their_formulas(start, ours, formula):
    (worker,) = start(servers=2).workers
    torch.manual_seed(0)
    weight, state = worker.pull_rows(TABLE, EVERY).double(), {}
    for gradient in torch.randn(8, 300, 24):
        worker.step_rows(TABLE, ours, EVERY, gradient)
        weight = formula(weight, gradient.double(), state)
    torch.testing.assert_close(worker.pull_rows(TABLE, EVERY), weight.float())


def test_a_prefetch_misses_at_most_one_step(worker):
    table = pinion.Table("t", 1)
    tables = pinion.nn.EmbeddingCollection(
        {"a": pinion.nn.Embedding(worker, table, pinion.SGD(1)), "b": pinion.nn.EmbeddingBag(worker, pinion.Table("b", 1), pinion.SGD(1))}
    )

    def inputs(count):
        return {"a": EVERY[:count], "b": (torch.zeros(count, dtype=torch.int64), EVERY[:1])}

    def step(count):
        found = tables(inputs(count))
        (found["a"][0] + found["b"][0]).backward()
        tables.step()
        return [found["a"][0].item(), found["b"][0].item()]

    tables.prefetch(inputs(2))
    tables.prefetch(inputs(4))
    assert [step(1), step(2), step(4), step(2)] == [[0, 0], [0, 0], [-2, -2], [-3, -3]]


def test_the_life_of_rows(start, tmp_path):
    job = start(servers=2)
    (worker,), one = job.workers, np.ones((1, 2), np.float32)
    table = pinion.Table("items", 2, dtype="bfloat16", max_rows=10**8, expire_after=86400, admit_after=3)
    for rows in (0, 0, 1):
        worker.step_rows(table, pinion.Adagrad(1), [-1], one)
        assert worker.tables() == {table: rows}
    assert repr(*worker.tables()) == repr(table).replace("86400", "86400.0")
    worker.push_rows(table, [-1], 0 * one, reset=True)
    worker.step_rows(table, pinion.Adagrad(1), [-1], one)
    (first,) = [batch for batch in worker.changed_rows(table) if len(batch.ids)]
    assert (first.reset, first.ids.tolist(), first.rows.tolist()) == (True, [-1], [[-1, -1]])

    *_, last = worker.changed_rows(table, "now")
    with worker.together():
        worker.delete_rows(table, [-1, 99])
        worker.push_rows(table, [5], one, set=True)
    changes = list(worker.changed_rows(table, last.cursor))
    assert [np.concatenate(part).tolist() for part in zip(*[(b.gone, b.ids) for b in changes], strict=True)] == [[-1], [5]]
    run([KVSERVER, "pull", "--scheduler", job.address, "--key", "items", "-o", tmp_path / "items.npz"])
    assert {key: value.tolist() for key, value in np.load(tmp_path / "items.npz").items()} == {"ids": [5], "values": [[1, 1]]}

    worker.delete_rows(pinion.Table("items", 2, dtype="bfloat16", expire_after=0.05), [])
    time.sleep(0.05)
    assert list(worker.scan_rows(table)) == []

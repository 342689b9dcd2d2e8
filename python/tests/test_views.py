"""Calls whose tensors are any views, of any type."""

import contextlib

import numpy as np
import pytest
import torch
from torch import nn

import pinion
from test_arrays import NUMPY_TYPES


def random_memory(random, dtype, size, make):
    memory = make(size, dtype)
    if memory.dtype.kind in "fc":
        memory[:] = random.integers(-200, 200, size) / 4 * (1 + 0.5j if memory.dtype.kind == "c" else 1)
    else:
        memory[:] = random.integers(0, 2, size) if dtype == "bool" else np.frombuffer(random.bytes(memory.nbytes), dtype)
    return memory


def random_view(random, size):
    """Give a function that takes one view of any memory."""
    start, stop = sorted(random.integers(0, size + 1, 2))
    step, rows = int(random.choice([2, 3, -1, -2])), int(random.integers(1, 5))
    return [
        lambda memory: memory,
        lambda memory: memory[start:stop],
        lambda memory: memory[start:stop][::step],
        lambda memory: memory[start:start],
        lambda memory: memory[start : start + 1].reshape(()) if start < size else memory[:0],
        lambda memory: memory[start:][: (stop - start) // rows * rows].reshape(rows, -1 if stop - start >= rows else 0).T,
        lambda memory: np.lib.stride_tricks.as_strided(memory[start:stop], (rows, stop - start), (0, memory.itemsize)),
    ][random.integers(7)]


def reduced(values, mean):
    dtype, count = values[0].dtype, len(values)
    if dtype.kind == "b":
        return np.logical_or.reduce(values)
    if dtype.kind in "iu" and mean:
        total = sum(value.astype(object) for value in values)
        return np.array(abs(total) // count * np.sign(total), dtype)
    total = np.add.reduce(values, dtype=np.float32 if dtype == np.float16 else dtype)  # The floats' sums are exact.
    parts = np.array(total).reshape(-1).view(total.real.dtype)
    return (parts / parts.dtype.type(count) if mean else parts).view(total.dtype).reshape(total.shape).astype(dtype)


def as_either(random, view):
    return torch.from_numpy(view) if random.random() < 0.5 and min(view.strides, default=0) >= 0 else view


@pytest.mark.parametrize("servers", [1, 2, 3])
def test_random_views_give_numpys_results(start, provider, servers):
    workers = start(workers=3, servers=servers, provider=provider).workers
    for seed in range(100 * servers, 100 * servers + 70):
        random = np.random.default_rng(seed)
        mean, apart, make = random.random() < 0.5, random.random() < 0.3, random.choice([np.empty, pinion.empty])
        kinds = [(NUMPY_TYPES[seed % len(NUMPY_TYPES)], int(random.choice([9, 3000, 40_000]))), (random.choice(NUMPY_TYPES), 500)]
        memories = [[random_memory(random, *kind, make) for kind in kinds] for _ in workers]
        views = {f"{seed} {i}": (which, random_view(random, kinds[which][1])) for i, which in enumerate(random.integers(0, 2, 5))}
        # Outputs that are apart lie one element further on, so that they overlap the inputs in part.
        source, target = (slice(None, -1), slice(1, None)) if apart else (slice(None), slice(None))
        if apart:
            memories = [[np.concatenate([each, each[:1]], out=make(len(each) + 1, each.dtype)) for each in own] for own in memories]
        expected = [[each.copy() for each in own] for own in memories]
        for which, view in views.values():
            result = reduced([view(own[which][source]) for own in memories], mean)
            for own in expected:
                view(own[which][target])[...] = result
        handles = []
        for worker, own in zip(workers, memories, strict=True):
            given = [{key: as_either(random, view(own[which][part])) for key, (which, view) in views.items()} for part in (source, target)]
            handles.append(worker.start_push_pull(given[0], dict(reversed(given[1].items())) if apart else None, mean=mean))
        for handle in handles:
            handle.wait(60)
        np.testing.assert_equal(memories, expected, f"seed {seed}")

        workers[0].push({key: as_either(random, view(memories[0][which][target])) for key, (which, view) in views.items()}, set=True)
        for which, view in views.values():
            view(memories[1][which][target])[...] = 0
        workers[1].pull({key: as_either(random, view(memories[1][which][target])) for key, (which, view) in views.items()})
        np.testing.assert_equal(memories[1], expected[1], f"seed {seed}")


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[::2]], ids=["contiguous", "strided"])
def test_outputs_that_no_one_result_fits_are_refused(start, view):
    memories = [np.full(100_000, rank + 1, np.float32) for rank in range(2)]
    with contextlib.ExitStack() as stack:
        for worker, x in zip(start(workers=2).workers, memories, strict=True):
            stack.enter_context(pytest.raises(pinion.InvalidError, match="share memory"))
            stack.callback(lambda handle: handle.wait(), worker.start_push_pull({"floats": view(x), "integers": view(x.view(np.int32))}))
    assert [set(x) for x in memories] == [{1}, {2}]


def network(seed):
    torch.manual_seed(seed)
    model = nn.ModuleDict(
        {"conv": nn.Conv2d(8, 300, 5), "norm": nn.BatchNorm2d(300), "tokens": nn.Embedding(4000, 64), "head": nn.Linear(64, 4000)}
    )
    model.head.weight = model.tokens.weight
    model.norm.num_batches_tracked += 2 * seed
    model.register_buffer("mask", torch.full((5, 5), torch.finfo(torch.float32).min).triu())
    model.register_buffer("causal", torch.ones(5, 5, dtype=torch.bool).tril())
    model.register_buffer("positions", torch.arange(7, dtype=torch.uint8).expand(3, -1))
    model.register_buffer("rotations", torch.randn(3, 4, dtype=torch.complex128).conj().T)
    return model.to(memory_format=torch.channels_last)


def test_a_state_dict_is_pushed_pulled_and_averaged(start, provider):
    workers, models = start(workers=2, servers=2, provider=provider).workers, [network(1), network(2)]
    first, second = (network(seed).state_dict() for seed in (1, 2))
    expected = {
        key: value if torch.equal(value, second[key]) else ((value + second[key]) / 2).to(value.dtype) for key, value in first.items()
    }
    for handle in [worker.start_push_pull(model.state_dict(), mean=True) for worker, model in zip(workers, models, strict=True)]:
        handle.wait()
    workers[0].push(models[0].state_dict(), set=True)
    workers[1].pull((fresh := network(3)).state_dict())
    for model in (*models, fresh):
        torch.testing.assert_close(dict(model.state_dict()), expected, rtol=0, atol=0)
        assert model.conv.weight.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("name", ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu"])
@pytest.mark.parametrize("mean", [False, True])
def test_every_pair_of_8_bit_floats(start, name, mean):
    dtype, codes = getattr(torch, f"float8_{name}"), torch.arange(256, dtype=torch.uint8)
    tensors = [each.contiguous().view(dtype) for each in torch.meshgrid(codes, codes, indexing="ij")]
    expected = ((tensors[0].double() + tensors[1].double()) / (2 if mean else 1)).float().to(dtype)
    for handle in [worker.start_push_pull({"x": x}, mean=mean) for worker, x in zip(start(workers=2).workers, tensors, strict=True)]:
        handle.wait()
    torch.testing.assert_close(tensors[0].float(), expected.float(), rtol=0, atol=0, equal_nan=True)

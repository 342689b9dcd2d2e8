"""Each call of torch.distributed, beside Gloo's."""

import itertools
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.device_mesh import init_device_mesh

from ranks import init, initialized, on_ranks, rank, same_as_gloo, size

EXACT = {"rtol": 0, "atol": 0}


def values(shape, dtype=torch.float32, salt=0):
    """Small whole numbers, whose sums and products are exact in any order."""
    generator = torch.Generator().manual_seed(1000 * salt + rank())
    drawn = torch.randint(0, 2 if dtype is torch.bool else 5, shape, generator=generator)
    return (drawn * (1 + 2j) if dtype.is_complex else drawn).to(dtype)


def each_collective(make, shape, later):
    """Give what each collective fills. With later, all are under way at once."""
    salts, works, n, root = itertools.count(), [], size(), size() - 1

    def new(shape=shape):
        return make(shape, next(salts))

    def call(function, output, *arguments, **keywords):
        works.append(function(output, *arguments, async_op=later, **keywords))
        return output

    def several():
        return [new() for _ in range(n)]

    whole = (n * (shape[0] if shape else 1), *shape[1:])
    gathered, scattered = several(), several()
    works.append(dist.gather(new(), gathered if rank() == root else None, root, async_op=later))
    results = {
        "gather": gathered,
        "all_reduce": call(dist.all_reduce, new()),
        "reduce": [call(dist.reduce, new(), root)][: rank() == root],
        "broadcast": call(dist.broadcast, new(), 1),
        "all_gather": call(dist.all_gather, several(), new()),
        "scatter": call(dist.scatter, new(), scattered if rank() == root else None, root),
        "reduce_scatter": call(dist.reduce_scatter, new(), several()),
        "all_to_all": call(dist.all_to_all, several(), several()),
    }
    if shape:
        results["all_gather_into_tensor"] = call(dist.all_gather_into_tensor, new(whole), new())
        results["reduce_scatter_tensor"] = call(dist.reduce_scatter_tensor, new(), new(whole))
        results["all_to_all_single"] = call(dist.all_to_all_single, new(whole), new(whole))
    for work in reversed(works):
        assert work.wait() if later else work is None
    return results


@on_ranks(3)
def test_each_collective_at_each_size(provider):
    def everything():
        shapes = [(), (1,), (5, 3), (300_001,)]
        return [each_collective(lambda s, salt: values(s, salt=salt), shape, later) for shape in shapes for later in (False, True)]

    same_as_gloo(everything, **EXACT)
    with initialized("pinion"):
        each_collective(lambda shape, _: torch.empty(shape), (0, 2), False)
        assert provider in dist.group.WORLD.stats()["providers"]


@on_ranks(3)
def test_each_operation_on_each_type():
    def everything():
        floats, whole = [torch.float16, torch.bfloat16, torch.float32, torch.float64], [torch.int8, torch.uint8, torch.int32, torch.int64]
        cases = [
            *itertools.product([*floats, *whole, torch.bool], [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]),
            *itertools.product([*whole, torch.bool], [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]),
            *itertools.product([torch.complex64, torch.complex128], [ReduceOp.SUM]),
            *itertools.product([*floats, torch.complex64], [ReduceOp.AVG]),
        ]
        results = {}
        for dtype, op in cases:
            results[f"{dtype} {op}"] = values((67,), dtype)
            dist.all_reduce(results[f"{dtype} {op}"], op)
        return results

    same_as_gloo(everything)


@on_ranks(3)
def test_odd_tensors_give_what_plain_ones_do():
    def strided(shape, salt):
        return torch.zeros(*shape[:-1], 2 * shape[-1])[..., ::2].copy_(values(shape, salt=salt))

    kinds = {
        "strided": strided,
        "transposed": lambda shape, salt: values(shape, salt=salt).t().contiguous().t(),
        "parameter": lambda shape, salt: torch.nn.Parameter(values(shape, salt=salt)),
        "inference": torch.inference_mode()(strided),
        "complex": lambda shape, salt: values(shape, salt=salt).to(torch.complex64),
        "int16": lambda shape, salt: values(shape, torch.int16, salt),
    }
    with initialized("gloo"):
        wanted = each_collective(lambda shape, salt: values(shape, salt=salt), (4, 3), False)
    init()
    for (name, make), later in itertools.product(kinds.items(), (False, True)):
        torch.testing.assert_close(each_collective(make, (4, 3), later), wanted, check_dtype=False, msg=f"{name} {later}", **EXACT)

    leaf = torch.ones(3, requires_grad=True)
    saved = leaf.exp()
    dist.all_reduce(saved)
    saved.sum().backward()  # As with Gloo, autograd knows nothing of the change.
    torch.testing.assert_close(leaf.grad, 3 * leaf.exp())

    unwaited = strided((4, 3), 1)
    work = dist.all_reduce(unwaited, async_op=True)
    dist.barrier()
    torch.testing.assert_close(unwaited, work.result()[0])
    torch.testing.assert_close(unwaited, functional.all_reduce(values((4, 3), salt=1), "sum", dist.group.WORLD).wait())


@on_ranks(2)
def test_sharded_and_meta_tensors_and_options():
    def everything():
        sharded = sharded_tensor.ones(ChunkShardingSpec(0, ["rank:1/cpu"]), 4, 2)  # Rank 0 has no shard.
        whole = torch.zeros(4, 2)
        sharded.gather(0, None if rank() else whole)
        assert sharded.to(torch.float64).device == whole.device
        dist.all_reduce(torch.ones(3, device="meta"))
        return whole, dist.group.WORLD._get_backend(whole.device).options._timeout.total_seconds()

    same_as_gloo(everything, **EXACT)


@on_ranks(3)
def test_unequal_parts_and_objects():
    def everything():
        sent, taken = [(rank() + 2 * peer) % 4 for peer in range(3)], [(peer + 2 * rank()) % 4 for peer in range(3)]
        rows = torch.zeros(sum(taken), 2)
        dist.all_to_all_single(rows, values((sum(sent), 2)), taken, sent)
        mine = {"rank": [rank()] * (1 + 500 * rank())}
        everyone, at_root, shared, own, passed = [None] * 3, [0] * 3, [mine, rank()], [None], [mine]
        dist.all_gather_object(everyone, mine)
        dist.gather_object(mine, at_root if rank() == 1 else None, 1)
        dist.broadcast_object_list(shared, 2)
        dist.scatter_object_list(own, everyone[::-1], 0)
        if rank() < 2:
            (dist.recv_object_list if rank() else dist.send_object_list)(passed, 1 - rank())
        return rows, everyone, at_root, shared, own, passed

    same_as_gloo(everything, **EXACT)


@on_ranks(3)
def test_coalesced_and_sparse():
    def everything(later):
        def some(salt, times=1):
            return [values((times * length, 2), salt=salt + length) for length in (1, 4, 300)]

        summed, gathered = some(0), [some(1) for _ in range(3)]
        futures = [dist.all_reduce_coalesced(summed, async_op=later), dist.all_gather_coalesced(gathered, some(2), async_op=later)]
        if later:
            torch.futures.wait_all(futures)
        managed = {dist.all_reduce: [some(3)], dist.all_gather_into_tensor: [some(4, 3), some(5)]}
        managed[dist.reduce_scatter_tensor] = [some(6), some(7, 3)]
        for function, lists in managed.items():
            with dist._coalescing_manager(async_ops=later) as manager:
                for tensors in zip(*lists, strict=True):
                    function(*tensors)
            manager.wait()
        ids = values((2, 9 * rank()), torch.int64)  # They repeat, and rank 0 has none.
        sparse = [torch.sparse_coo_tensor(ids[:k], values((9 * rank(), 2)), (*(5, 6)[:k], 2), check_invariants=True) for k in (1, 2)]
        between = values((3,))
        for work in [dist.all_reduce(tensor, async_op=later) for tensor in (sparse[0], between, sparse[1])][::-1]:
            assert not later or work.wait()
        return summed, gathered, list(managed.values()), sparse, between

    for later in (False, True):
        same_as_gloo(everything, later, **EXACT)

    init()
    tensor = torch.tensor([rank()])
    with dist._coalescing_manager(device=tensor.device):
        dist.broadcast(tensor, 2, async_op=True)
    assert tensor.item() == 2


@on_ranks(3)
def test_sends_and_receives(provider):
    def everything():
        after, before = (rank() + 1) % 3, (rank() - 1) % 3
        small, large, batched = torch.zeros(3), torch.zeros(400_000), torch.zeros(2, 2)
        works = [dist.isend(values(tensor.shape), after, tag=tag) for tag, tensor in enumerate((small, large))]
        assert dist.recv(large, before, tag=1) == dist.recv(small, tag=0) == before
        works += dist.batch_isend_irecv([dist.P2POp(dist.irecv, batched, after), dist.P2POp(dist.isend, values((2, 2)), before)])
        for work in works:
            work.wait()
        return small, large, batched

    same_as_gloo(everything, **EXACT)


@on_ranks(2)
def test_futures_and_the_short_forms():
    def everything():
        group, parts = dist.group.WORLD, [torch.zeros(2), torch.zeros(2)]
        works = [
            dist.all_reduce(values((2,)), async_op=True),
            dist.all_gather([torch.zeros(2), torch.zeros(2)], values((2,)), async_op=True),
            dist.all_gather_into_tensor(torch.zeros(4), values((2,)), async_op=True),
            dist.all_to_all_single(torch.zeros(4), values((4,)), async_op=True),
            dist.barrier(async_op=True),
            group.allreduce(values((9,)), ReduceOp.MAX),
            group.allreduce([values((9,))], op=ReduceOp.MIN),
            group.broadcast(values((9,)), 1),
            group.allgather(parts, values((2,))),
            group.scatter(torch.zeros(2), [] if rank() else [values((2,)), values((2,), salt=1)], 0),
            group.barrier(),
        ]
        return [work.get_future().wait() for work in works]

    same_as_gloo(everything, **EXACT)


@on_ranks(1)
def test_the_profiler_shows_collectives():
    init()
    with torch.autograd.profiler.profile() as profile:
        dist.all_reduce(torch.ones(1))
    assert "pinion:allreduce" in [event.name for event in profile.function_events]


@on_ranks(2)
def test_a_future_completes_with_nobody_waiting():
    init()
    first, second, called = torch.ones(3), torch.ones(3), threading.Event()
    if rank():
        dist.recv(torch.zeros(1), 0)
        for tensor in (first, second, first):
            dist.all_reduce(tensor)
        return

    def callback(future):
        following.wait()  # A callback may wait for a later call, and make one of its own.
        dist.all_reduce(future.value()[0], async_op=True).get_future().wait()
        called.set()

    work = dist.all_reduce(first, async_op=True)
    following = dist.all_reduce(second, async_op=True).get_future()
    work.get_future().add_done_callback(callback)
    used = time.process_time()
    with pytest.raises(RuntimeError, match=r"not finished in 0\.5 s"):
        work.wait(timedelta(seconds=0.5))
    assert time.process_time() - used < 0.15
    assert not work.is_completed()
    dist.send(torch.zeros(1), 1)
    assert called.wait(30)
    assert work.wait()
    assert work.is_completed()
    assert work.exception() is None
    assert (first.tolist(), second.tolist()) == ([4] * 3, [2] * 3)


@on_ranks(4)
def test_groups_and_meshes():
    def everything(backend=None):
        groups = [dist.new_group(ranks, backend=backend) for ranks in ([0, 1, 2, 3], [0, 1, 2, 3], [1, 3], [0, 2])]
        groups.append(dist.new_group([rank() // 2 * 2, rank() // 2 * 2 + 1], backend=backend, use_local_synchronization=True))
        groups = [group for group in groups if group != dist.GroupMember.NON_GROUP_MEMBER]
        tensors = [values((5,), salt=i) for i in range(len(groups))]
        order = range(len(groups))[:: 1 if rank() % 2 else -1]  # Groups are independent.
        for work in [dist.all_reduce(tensors[i], group=groups[i], async_op=True) for i in order]:
            work.wait()
        dist.destroy_process_group(groups[0])
        dist.broadcast(tensors[0], 3, groups[1])
        return tensors

    def on_a_mesh():
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("rows", "columns"))
        results = [
            functional.all_reduce(values((4,)), "avg", mesh["rows"]),
            functional.all_gather_tensor(values((4, 2)), 1, mesh["columns"]),
            functional.reduce_scatter_tensor(values((4,)), "sum", 0, mesh["rows"]),
            functional.all_to_all_single(values((4,)), None, None, mesh["columns"]),
            functional.broadcast(values((4,)), 1, mesh["rows"]),
            *functional.all_reduce_coalesced([values((4,)), values((2,))], "max", mesh["rows"]),
        ]
        dist.all_reduce(results[0])  # It has not been waited for.
        return [result + 0 for result in results]

    same_as_gloo(on_a_mesh, **EXACT)
    wanted = same_as_gloo(everything, **EXACT)
    with initialized("gloo"):
        torch.testing.assert_close(everything("pinion"), wanted)
    with initialized("pinion"):
        torch.testing.assert_close(everything("gloo"), wanted)

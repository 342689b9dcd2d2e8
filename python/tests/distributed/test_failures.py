import gc
import os
import pickle
import signal
import threading
import time
import warnings
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import monitored_barrier
from torch.nn.parallel import DistributedDataParallel

import pinion
from ranks import init, on_ranks, rank

SHORT = timedelta(seconds=0.3)


def in_store(key):
    """Wait for both ranks, without the group."""
    store = dist.group.WORLD.get_group_store()
    store.set(f"{key} {rank()}", "")
    store.wait([f"{key} {1 - rank()}"])


@on_ranks(3)
def test_calls_that_differ_fail_everywhere_and_change_nothing(provider):
    init()
    odd, tensor = rank() == 2, torch.ones(6)
    cases = [
        (lambda: dist.broadcast(tensor, 0) if odd else dist.all_reduce(tensor), ["broadcast", "all-reduce"]),
        (lambda: dist.all_reduce(tensor[:5] if odd else tensor), ["5", "6"]),
        (lambda: dist.all_reduce(tensor.int() if odd else tensor, async_op=True).wait(), ["int32", "float32"]),
        (lambda: dist.all_reduce(tensor, dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM), ["max", "sum"]),
        (lambda: dist.all_reduce(torch.ones(4 + odd).to_sparse()), ["[4]", "[5]"]),
        (lambda: dist.all_gather_into_tensor(torch.zeros(17 if odd else 18), tensor), ["17"] * odd),
        (lambda: dist.all_to_all_single(torch.zeros(6), tensor, [2, 2, 2], [2, 2, 2 + odd]), ["[2, 2, 3]"] * odd),
    ]
    for call, words in cases:
        with pytest.raises(dist.DistBackendError) as caught:
            call()
        error = pickle.loads(pickle.dumps(caught.value))
        assert isinstance(error, pinion.MismatchError | pinion.InvalidError)
        assert isinstance(error, RuntimeError)
        assert all(word in str(error) for word in words), error
    work = dist.all_reduce(tensor[: 5 + odd], async_op=True)
    with pytest.raises(RuntimeError, match="MismatchError"):
        work.get_future().wait()
    assert isinstance(work.exception(), pinion.MismatchError)
    with pytest.raises(pinion.InvalidError, match="PREMUL_SUM"):
        dist.all_reduce(tensor, dist._make_nccl_premul_sum(2.0))
    dist.all_reduce(tensor)
    assert tensor.tolist() == [3] * 6


@on_ranks(2)
def test_a_failed_future_lets_go_of_its_tensor():
    init()
    tensor = torch.ones(2 + rank())
    work, held = dist.all_reduce(tensor, async_op=True), weakref.ref(tensor)
    for waited in (work.get_future(), work):
        with pytest.raises(RuntimeError, match="float32"):
            waited.wait()
    del tensor, work, waited
    deadline = time.monotonic() + 10
    while held() is not None:
        assert time.monotonic() < deadline
        time.sleep(0.01)
        gc.collect()


@on_ranks(3, killed=1)
def test_a_killed_rank_is_named_in_the_backward_pass(provider):
    init()
    model = DistributedDataParallel(torch.nn.Linear(4, 4))
    loss = model(torch.ones(4)).sum()
    dist.barrier()
    if rank() == 1:
        time.sleep(0.3)
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError, match="rank 1"):
        loss.backward()
    with pytest.raises(pinion.PeerLostError, match="rank 1"):
        dist.barrier()


@on_ranks(2)
def test_timeouts_name_the_rank_that_is_missing():
    init()
    calls = [
        (SHORT, lambda group: dist.all_reduce(torch.ones(1), group=group)),
        (SHORT, lambda group: dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future().wait()),
        (SHORT, lambda group: dist.recv(torch.ones(1), 1, group)),
        (None, lambda group: dist.irecv(torch.ones(1), 1, group).wait(SHORT)),
        (None, lambda group: group.allreduce(torch.ones(1), timeout=SHORT).wait()),
        (None, lambda group: monitored_barrier(group, SHORT)),
    ]
    for timeout, call in calls:
        group = dist.new_group(timeout=timeout)
        if rank() == 0:
            with pytest.raises(RuntimeError, match="rank 1"):
                call(group)
    dist.monitored_barrier()  # The default group is not affected.
    assert dist.get_backend() == dist.distributed_c10d.get_backend() == "pinion"
    with pytest.raises((pinion.TimeoutError, pinion.AbandonedError)):
        dist.barrier(group)


@pytest.mark.parametrize("absent", [0, 1])
@on_ranks(2)
def test_a_rank_that_never_joins(absent):
    if rank() != absent:
        with pytest.raises(pinion.TimeoutError, match=f"rank {absent}"):
            init(timeout=SHORT)


@pytest.mark.parametrize("later", [False, True])
@on_ranks(2)
def test_ctrl_c_ends_a_wait_and_the_job_can_start_again(later):
    init()
    if rank() == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            dist.barrier(async_op=later).wait()
    in_store("interrupted")
    with pytest.raises(RuntimeError, match="rank 0"):
        [dist.barrier() for _ in range(2)]  # Rank 0 had come to the first, so rank 1 may pass that before it hears more.
    dist.destroy_process_group()
    init()
    dist.barrier()


@on_ranks(2)
def test_destroying_lets_started_calls_finish():
    init()
    group, tensors = dist.group.WORLD, [torch.ones(300_000), torch.ones(3)]
    time.sleep(0.3 * rank())
    work = dist.all_reduce(tensors[0], async_op=True)
    future = dist.all_reduce(tensors[1], async_op=True).get_future()
    unanswered = dist.irecv(torch.ones(1), 1 - rank())
    dist.destroy_process_group()
    work.wait()
    future.wait()
    assert all(tensor.eq(2).all() for tensor in tensors)
    with pytest.raises((pinion.ClosedError, pinion.PeerLeftError)):
        unanswered.wait()
    with pytest.raises(pinion.ClosedError):
        group.barrier()


@on_ranks(1)
def test_a_group_cannot_be_shared_with_another_backend():
    with warnings.catch_warnings(action="error"):
        init("cpu:pinion")
    with pytest.warns(RuntimeWarning, match="every device of the group 'cpu:pinion,cuda:nccl'"):
        dist.new_group(backend="cpu:pinion,cuda:nccl")


@on_ranks(2)
def test_a_data_loader_may_fork():
    init()
    total = torch.zeros(1)
    for batch in torch.utils.data.DataLoader(torch.arange(4.0), num_workers=1, multiprocessing_context="fork"):
        total += dist.all_reduce(batch, async_op=True).get_future().wait()[0]
    assert total.item() == 12

import os

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import pinion
import pinion.nn
from ranks import init, on_ranks, rank


@pytest.fixture
def address(start):
    return start(servers=2).address


@pytest.mark.parametrize("backend", ["pinion", "gloo"])
@on_ranks(3)
def test_a_synchronous_step_is_that_of_one_process_on_the_whole_batch(address, backend):
    init(backend)
    os.environ["PINION_TOKEN"] = "test"
    client, every = pinion.Client(address), torch.arange(50)

    def model(key, sync):
        torch.manual_seed(0)
        bag = pinion.nn.EmbeddingBag(client, pinion.Table(key, 5, "normal"), pinion.Adam(0.1, eps=1e-3), sync=sync)
        return torch.nn.Sequential(bag, torch.nn.Linear(5, 1))

    shared, whole = model("shared", True), model(f"whole {rank()}", False)
    parallel = DistributedDataParallel(shared)
    for ids in torch.randint(50, (10, 12, 3)):
        parallel(ids[rank() :: 3]).square().mean().backward()
        whole(ids).square().mean().backward()
        for each in (shared, whole):
            each[0].step()
            torch.optim.SGD(each.parameters(), 0.1).step()
            each.zero_grad()
    bag, before = shared[0], client.pull_rows(whole[0].table, every)
    torch.testing.assert_close(client.pull_rows(bag.table, every), before, atol=1e-4, rtol=1e-4)

    bag.optimizer, before = pinion.SGD(3), client.pull_rows(bag.table, every)
    if rank() == 2:  # The others have no gradient.
        bag(every[:1, None]).sum().backward()
    bag.step()
    torch.testing.assert_close(client.pull_rows(bag.table, every), before - (every == 0)[:, None].float())

    dist.barrier()
    bag.optimizer = pinion.Adagrad()
    bag(every[:1, None]).sum().backward()
    with pytest.raises(pinion.MismatchError, match="optimiser adam"):
        bag.step(save={"step": 1})
    assert pinion.nn.load(client, "step") is None

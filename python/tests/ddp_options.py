"""One rank of test_ddp.py's comparison. It trains under each option with Gloo and with the hook, and prints the options that agree."""

import contextlib
import sys
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import pinion
import pinion.ddp
import pinion.nn

OPTIONS = {
    "plain": {},
    "one bucket": {"bucket_cap_mb": 25},
    "bucket views": {"gradient_as_bucket_view": True},
    "static graph": {"static_graph": True},
    "unused": {"find_unused_parameters": True},
    "unused, static graph": {"static_graph": True},
    "unused, skipped": {"find_unused_parameters": True, "skip_all_reduce_unused_params": True},
    "no buffers": {"broadcast_buffers": False},
    "sparse": {},
    "sparse, no_sync": {},
    "no_sync": {},
    "checkpointed": {},
    "join": {},
    "join, dividing by those that train": {},
}


class Network(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name = name
        self.first, self.items = nn.Linear(64, 64), nn.Embedding(50, 64, sparse="sparse" in name)
        self.middle, self.last = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Tanh()), nn.Linear(64, 50)
        if "sparse" not in name:
            self.last.weight = self.items.weight

    def forward(self, ids):
        x = self.items(ids) if "unused" in self.name else self.first(self.items(ids))
        return self.last(checkpoint(self.middle, x, use_reentrant=True) if self.name == "checkpointed" else self.middle(x))


def train(name, worker):
    rank = dist.get_rank()
    torch.manual_seed(0)
    model = DistributedDataParallel(Network(name), **{"bucket_cap_mb": 0.001, **OPTIONS[name]})
    if worker:
        model.register_comm_hook(pinion.ddp.State(worker, name, timeout=60), pinion.ddp.hook)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    torch.manual_seed(rank + 1)
    with model.join(divide_by_initial_world_size=name == "join") if "join" in name else contextlib.nullcontext():
        for step in range(4 + 2 * rank * ("join" in name)):
            ids, local = torch.randint(50, (8 + rank,)), "no_sync" in name and step % 2 == 0
            with model.no_sync() if local else contextlib.nullcontext():
                nn.functional.cross_entropy(model(ids), ids).backward()
            if not local:
                optimizer.step()
                optimizer.zero_grad()
    return dict(model.named_parameters())


def clipping_keeps_the_ranks_alike(worker):
    torch.manual_seed(0)
    items = pinion.nn.Embedding(worker, pinion.Table(f"items {rank}", 4), pinion.SGD(1))
    model = DistributedDataParallel(nn.Sequential(items, nn.Linear(4, 1)))
    model.register_comm_hook(pinion.ddp.State(worker), pinion.ddp.hook)
    (model(torch.tensor([1])).sum() * (rank + 1) * 100).backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1)
    items.step()
    torch.testing.assert_close(worker.pull_rows(items.table, torch.tensor([1])), -model.module[1].weight * (rank + 1) * 100 / norm)
    norms = [None] * dist.get_world_size()
    dist.all_gather_object(norms, norm.item())
    assert len(set(norms)) == 1


def a_sharded_model_accumulates(worker):
    items = pinion.nn.Embedding(worker, pinion.Table(f"sharded {rank}", 4), pinion.SGD(1))
    model = fully_shard(nn.Sequential(items, nn.Linear(4, 2)))
    for _ in range(3):
        model(torch.tensor([1])).sum().backward()
    items.step()
    torch.testing.assert_close(worker.pull_rows(items.table, torch.tensor([1]))[0], -3 * model[1].weight.full_tensor().sum(0))


if __name__ == "__main__":
    rank, ranks = int(sys.argv[3]), int(sys.argv[4])
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", sys.argv[2], rank=rank, world_size=ranks)
    with pinion.Worker(sys.argv[1], rank=rank) as worker:
        for name in OPTIONS:
            torch.testing.assert_close(train(name, worker), train(name, None), msg=lambda text, name=name: f"{name}: {text}")
            print(name)
        clipping_keeps_the_ranks_alike(worker)
        a_sharded_model_accumulates(worker)
    dist.destroy_process_group()

"""Trains a DLRM with 26 sparse features whose tables live on the servers, and compares it with one on torch.nn.EmbeddingBag.

    kvserver serve --listen 127.0.0.1:7070 --data dlrm &
    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 dlrm.py

Each step commits the tables together with the dense weights. So kill anything at any time: started again, the job goes on where it was.
The clicks are made up, from ids that follow Zipf's law.
"""

import argparse
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import pinion
import pinion.nn

FEATURES, NUMBERS, IDS, BAG, WIDTH, BATCH, RATE = 26, 13, 2000, 3, 16, 256, 0.05
TABLES = [pinion.Table(f"feature {i}", WIDTH, "normal", 0.05, seed=i) for i in range(FEATURES)]
EFFECTS = torch.randn(FEATURES, IDS, generator=torch.Generator().manual_seed(0))
Batch = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def clicks(step: int, count: int = BATCH) -> Batch:
    random = torch.Generator().manual_seed(step)
    ids = torch.multinomial(torch.arange(1.0, IDS + 1) ** -1.1, FEATURES * count * BAG, True, generator=random).view(FEATURES, count, BAG)
    numbers = torch.randn(count, NUMBERS, generator=random)
    appeal = EFFECTS.gather(1, ids.flatten(1)).view_as(ids).sum((0, 2)) / 3 + numbers[:, 0]
    return numbers, ids, (appeal - appeal.mean()).sigmoid().bernoulli(generator=random)


class DLRM(nn.Module):
    def __init__(self, bags: nn.ModuleDict) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.bags = bags
        self.bottom = nn.Sequential(nn.Linear(NUMBERS, 32), nn.Tanh(), nn.Linear(32, WIDTH))
        self.top = nn.Sequential(nn.Linear(WIDTH + (FEATURES + 1) ** 2, 32), nn.Tanh(), nn.Linear(32, 1))

    def forward(self, numbers: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        inputs = dict(zip(self.bags, ids, strict=True))
        if isinstance(self.bags, pinion.nn.EmbeddingCollection):
            pooled = list(self.bags(inputs).values())
        else:
            pooled = [self.bags[name](given) for name, given in inputs.items()]
        vectors = torch.stack([self.bottom(numbers), *pooled], 1)
        logits: torch.Tensor = self.top(torch.cat([vectors[:, 0], (vectors @ vectors.mT).flatten(1)], 1))
        return logits[:, 0]


def loss(model: Callable[..., torch.Tensor], batch: Batch, share: slice = slice(None)) -> torch.Tensor:
    numbers, ids, clicked = batch
    return nn.functional.binary_cross_entropy_with_logits(model(numbers[share], ids[:, share]), clicked[share])


def train(client: pinion.Client, steps: int) -> DLRM:
    rule = pinion.Adagrad(RATE, eps=1e-4)
    bags = pinion.nn.EmbeddingCollection({t.key: pinion.nn.EmbeddingBag(client, t, rule, "sum", sync=True) for t in TABLES})
    model = DLRM(bags)
    optimizer = torch.optim.Adagrad(model.parameters(), RATE, eps=1e-4)
    state: dict[str, Any] = pinion.nn.load(client, "trainer") or {"step": 0}
    if state["step"]:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
    if dist.get_rank() == 0:
        print(f"starting after step {state['step']}", flush=True)
    parallel = DistributedDataParallel(model)
    for step in range(state["step"] + 1, steps + 1):
        optimizer.zero_grad()
        torch.autograd.backward(loss(parallel, clicks(step), slice(dist.get_rank(), None, dist.get_world_size())))
        optimizer.step()
        bags.step(save={"trainer": {"step": step, "model": model.state_dict(), "optimizer": optimizer.state_dict()}})
    return model


def train_alone(client: pinion.Client, steps: int) -> DLRM:
    """The same in one process, from the same first values, which a table that has never been written gives."""
    first = {t.key: client.pull_rows(pinion.Table("unwritten", WIDTH, t.init, t.scale, t.seed), torch.arange(IDS)) for t in TABLES}
    model = DLRM(nn.ModuleDict({key: nn.EmbeddingBag(IDS, WIDTH, mode="sum", _weight=rows) for key, rows in first.items()}))
    optimizer = torch.optim.Adagrad(model.parameters(), RATE, eps=1e-4)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        torch.autograd.backward(loss(model, clicks(step)))
        optimizer.step()
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    dist.init_process_group("pinion")
    with pinion.Client() as connection:
        trained = train(connection, options.steps)
        if dist.get_rank() == 0:
            unseen, peer = clicks(0, 5000), train_alone(connection, options.steps)
            with torch.no_grad():
                print(f"the loss is {loss(trained, unseen):.4f}, and {loss(peer, unseen):.4f} on torch.nn.EmbeddingBag")
    dist.destroy_process_group()

"""Trains a convolutional network on scikit-learn's digits with DistributedDataParallel, and Pinion for the gradients.

    python digits.py [--workers 2] [--epochs 10] [--backend pinion | gloo] [--save FILE]

It starts the workers, a scheduler and a server on this host. Gloo still carries DistributedDataParallel's own set-up.
"""

import argparse
import contextlib
import tempfile
from pathlib import Path

import torch
import torch.distributed
from sklearn.datasets import load_digits
from torch import nn
from torch.multiprocessing.spawn import spawn
from torch.nn.parallel import DistributedDataParallel

import pinion
import pinion.ddp

BATCH = 32
HELD_OUT = 297


def network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 128),
        nn.ReLU(),
        nn.Linear(128, 10),
    )


def fit(model: nn.Module, rank: int, options: argparse.Namespace) -> None:
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    labels = torch.tensor(digits.target)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    share = (len(images) - HELD_OUT) // options.workers
    for epoch in range(options.epochs):
        order = HELD_OUT + torch.randperm(len(images) - HELD_OUT)  # Every worker has the same seed.
        for batch in torch.split(order[rank * share : (rank + 1) * share], BATCH):
            optimiser.zero_grad()
            torch.autograd.backward(nn.functional.cross_entropy(model(images[batch]), labels[batch]))
            optimiser.step()
        with torch.no_grad():
            accuracy = (model(images[:HELD_OUT]).argmax(1) == labels[:HELD_OUT]).float().mean()
        if rank == 0:
            print(f"epoch {epoch + 1}: {accuracy:.1%} of the held-out digits are right", flush=True)


def train(rank: int, options: argparse.Namespace, rendezvous: str, scheduler: str | None) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    torch.distributed.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=options.workers)
    model = DistributedDataParallel(network(), bucket_cap_mb=0.1)  # Small buckets suit a small model.
    with contextlib.ExitStack() as stack:
        if scheduler:
            worker = stack.enter_context(pinion.Worker(scheduler, rank=rank))
            model.register_comm_hook(pinion.ddp.State(worker), pinion.ddp.hook)
        fit(model, rank, options)
        if scheduler and rank == 0:
            stats = worker.stats()
            print(f"gradients went over {', '.join(stats['providers'])}")
    if options.save and rank == 0:
        torch.save(model.module.state_dict(), options.save)
    torch.distributed.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description="Train on scikit-learn's digits.")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--backend", choices=("pinion", "gloo"), default="pinion")
    parser.add_argument("--save", type=Path, help="where to write the weights")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        rendezvous = Path(stack.enter_context(tempfile.TemporaryDirectory()), "rendezvous").as_uri()
        address = None
        if options.backend == "pinion":
            address = stack.enter_context(pinion.Scheduler(workers=options.workers)).address
            stack.enter_context(pinion.Server(address))
        spawn(train, (options, rendezvous, address), options.workers)  # type: ignore[no-untyped-call]


if __name__ == "__main__":
    main()

"""Trains with DistributedDataParallel, and goes on when a worker is lost and started again.

    kvserver serve --listen 127.0.0.1:7070 --workers 2 &
    python elastic.py --scheduler 127.0.0.1:7070 --rank 0 --folder /tmp/meeting &
    python elastic.py --scheduler 127.0.0.1:7070 --rank 1 --folder /tmp/meeting

The folder is where PyTorch's process groups meet, so all workers must share it. A lost server needs none of this.
"""

import argparse
import secrets
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import pinion
import pinion.ddp


def meet(worker: pinion.Worker, network: nn.Module, optimizer: torch.optim.Optimizer, step: int, folder: Path) -> int:
    """Start a process group of the workers that are there, and give all the state of the one that has got furthest."""
    steps, name = torch.zeros(worker.workers, dtype=torch.int64), torch.tensor(secrets.randbits(48))
    steps[worker.rank] = step + 1
    worker.push_pull({"steps": steps, "name": name})
    ranks = steps.nonzero().flatten().tolist()
    dist.init_process_group("gloo", (folder / str(int(name))).as_uri(), rank=ranks.index(worker.rank), world_size=len(ranks))
    state: list[Any] = [network.state_dict(), optimizer.state_dict()]
    dist.broadcast_object_list(state, ranks.index(int(steps.argmax())))
    network.load_state_dict(state[0])
    optimizer.load_state_dict(state[1])
    return int(steps.max()) - 1


def train(worker: pinion.Worker, steps: int, folder: Path) -> nn.Module:
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(64, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 1))
    optimizer = torch.optim.SGD(network.parameters(), lr=0.001, momentum=0.9)
    step, model = 0, None
    while True:
        try:
            step = meet(worker, network, optimizer, step, folder)
            model = DistributedDataParallel(network, bucket_cap_mb=1)
            model.register_comm_hook(pinion.ddp.State(worker), pinion.ddp.hook)
            while step < steps:
                inputs = torch.randn(32, 64, generator=torch.Generator().manual_seed(step * worker.workers + worker.rank))
                optimizer.zero_grad()
                torch.autograd.backward(nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True)))
                optimizer.step()
                step += 1
                print(f"step {step}", flush=True)
            return network
        except (pinion.PeerError, pinion.RegroupingError, pinion.AbandonedError, RuntimeError) as error:  # The last is Gloo's.
            if isinstance(error, RuntimeError) and "gloo" not in str(error).lower():
                raise
            print(f"regrouping: {error}", flush=True)
        finally:
            model = None  # A model whose backward pass has failed cannot be used again.
            if dist.is_initialized():
                dist.destroy_process_group()
        worker.regroup()  # It waits until the lost worker has been started again.


def main() -> None:
    parser = argparse.ArgumentParser(description="Train through the loss of a worker.")
    parser.add_argument("--scheduler", required=True)
    parser.add_argument("--rank", type=int, required=True)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    with pinion.Worker(options.scheduler, rank=options.rank) as worker:
        network = train(worker, options.steps, options.folder.resolve())
    torch.save(network.state_dict(), options.folder / f"weights{options.rank}.pt")


if __name__ == "__main__":
    main()

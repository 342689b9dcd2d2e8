"""Times the backend of torch.distributed beside Gloo on this host, in turns. "make compare-torch" runs it.

python distributed.py [allreduce] [others] [steps] [crowded] [--turns 9] [--seconds 0.1]
"""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.multiprocessing.spawn import start_processes
from torch.nn.parallel import DistributedDataParallel
from turns import summary

FORK = multiprocessing.get_context("forkserver")
SIZES = {"4 KiB": 4 << 10, "1 MiB": 1 << 20, "64 MiB": 64 << 20}
PROVIDERS = ("shm", "tcp")
WORDS, WIDTH, BATCH = 4096, 256, (2, 16)

Step: TypeAlias = Callable[[], object]
Case: TypeAlias = Callable[[dist.ProcessGroup], Step]


def collective(name: str, size: int, group: dist.ProcessGroup) -> Step:
    """The size is that of the larger side. A first call checks the result, and then zeros keep sums finite."""
    ranks, own = group.size(), group.rank() + 1.0
    whole, other, part = (torch.full((length,), own) for length in (size // 4, size // 4, size // 4 // ranks))
    total = ranks * (ranks + 1) / 2
    calls: dict[str, tuple[Step, torch.Tensor, float]] = {
        "all-reduce": (partial(dist.all_reduce, whole, group=group), whole, total),
        "all-gather": (partial(dist.all_gather_into_tensor, whole, part, group), whole, total / ranks),
        "reduce-scatter": (partial(dist.reduce_scatter_tensor, part, whole, group=group), part, total),
        "broadcast": (partial(dist.broadcast, whole, 0, group), whole, 1),
        "all-to-all": (partial(dist.all_to_all_single, other, whole, group=group), other, total / ranks),
    }
    step, result, mean = calls[name]
    step()
    if result.double().mean().item() != mean:
        raise RuntimeError(f"the {name} is wrong")
    whole.zero_()
    return step


def training(sharded: bool, group: dist.ProcessGroup) -> Step:
    """A whole step with AdamW of a transformer of 9.2 million parameters."""
    layers = [nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True) for _ in range(9)]
    model: Any = nn.Sequential(nn.Embedding(WORDS, WIDTH), *layers, nn.Linear(WIDTH, WORDS))
    if sharded:
        mesh = DeviceMesh.from_group(group, "cpu")
        for module in (*layers, model):
            fully_shard(module, mesh=mesh)
    else:
        model = DistributedDataParallel(model, process_group=group)
    optimizer, words = torch.optim.AdamW(model.parameters(), 1e-5, fused=True), torch.randint(WORDS, BATCH)

    def step() -> None:
        torch.autograd.backward(nn.functional.cross_entropy(model(words).flatten(0, 1), words.flatten()))
        optimizer.step()
        optimizer.zero_grad()

    return step


def mean_us(step: Step, count: int) -> float:
    """Give the time of the slowest rank. It is a mean, since a rank that runs ahead has calls that cost it nothing."""
    dist.barrier()
    step()
    start = time.perf_counter()
    for _ in range(count):
        step()
    seconds = torch.tensor(time.perf_counter() - start)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item() / count * 1e6


def run_rank(rank: int, ranks: int, rendezvous: str, cases: dict[str, Case], options: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", PINION_LISTEN="127.0.0.1:0")
    dist.init_process_group("gloo", rendezvous, rank=rank, world_size=ranks)
    groups = [dist.new_group()]
    for provider in PROVIDERS:
        os.environ["PINION_PROVIDER"] = provider
        groups.append(dist.new_group(backend="pinion"))
    for name, case in cases.items():
        steps = [case(group) for group in groups]
        counts = [max(2, int(options.seconds * 1e6 / mean_us(step, 3))) for step in steps]
        gloo, *own = zip(*(list(map(mean_us, steps, counts)) for _ in range(options.turns)), strict=True)
        row = f"  {name:36}{statistics.median(gloo):10.0f}"
        for times in own:
            ratios = [theirs / ours for theirs, ours in zip(gloo, times, strict=True)]
            row += f"{statistics.median(times):12.1f}{summary(ratios)}"
        if rank == 0:
            print(row, flush=True)
    dist.destroy_process_group()


def run(ranks: int, cases: dict[str, Case], options: argparse.Namespace, note: str = "") -> None:
    columns = "".join(f"{provider:>8}, µs{'times as fast':>24}" for provider in PROVIDERS)
    print(f"{f'{ranks} ranks{note}':38}  Gloo, µs{columns}", flush=True)
    cases = {name: case for name, case in cases.items() if options.only in name}
    with tempfile.TemporaryDirectory() as folder:
        arguments = (ranks, Path(folder, "store").as_uri(), cases, options)
        start_processes(run_rank, arguments, ranks, start_method="forkserver")  # type: ignore[no-untyped-call]


@contextlib.contextmanager
def busy_neighbours() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for _ in os.sched_getaffinity(0):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
        yield


def collectives(*names: str) -> dict[str, Case]:
    return {f"{name}, {label}": partial(collective, name, size) for name in names for label, size in SIZES.items()}


def main() -> None:
    parts = ["allreduce", "others", "steps", "crowded"]
    parser = argparse.ArgumentParser(description="Time the backend of torch.distributed beside Gloo.")
    parser.add_argument("parts", nargs="*", choices=parts)
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--seconds", type=float, default=0.1, help="how long a turn is")
    parser.add_argument("--only", default="", help="a text that the names of the rows must hold")
    options = parser.parse_args()
    parts = options.parts or parts
    FORK.set_forkserver_preload(["__main__", "torch._dynamo"])
    steps: dict[str, Case] = {"DDP step": partial(training, False), "FSDP2 step": partial(training, True)}
    if "allreduce" in parts:
        run(2, collectives("all-reduce"), options)
    if "steps" in parts:
        run(2, steps, options)
    for ranks in (2, 4, 8) if "others" in parts else ():
        run(ranks, collectives("all-gather", "reduce-scatter", "broadcast", "all-to-all"), options)
    if "crowded" in parts:
        run(2 * len(os.sched_getaffinity(0)), collectives("all-reduce") | steps, options)
        with busy_neighbours():
            run(2, collectives("all-reduce") | steps, options, ", a busy loop on each core")


if __name__ == "__main__":
    main()

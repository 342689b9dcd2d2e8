"""Times a model from the start of its publish until two readers have it, beside files and Gloo. "make compare-versions" runs it.

python versions.py [--size 1024] [--turns 7] [--folder /dev/shm]
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch.multiprocessing.spawn import start_processes
from turns import summary

import pinion

RANKS, TENSORS, WARM_UPS = 3, 300, 3
Way = Callable[[], int]  # It gives the bytes that this rank has received.


def ways(rank: int, address: str, model: dict[str, torch.Tensor], path: Path) -> dict[str, Way]:
    size, last = sum(tensor.nbytes for tensor in model.values()), 0

    def files() -> int:
        if rank == 0:
            save_file(model, path)
        dist.barrier()
        if rank > 0:
            for key, tensor in load_file(path).items():
                model[key].copy_(tensor)
        return size

    def gloo() -> int:
        for work in [dist.broadcast(tensor, 0, async_op=True) for tensor in model.values()]:
            work.wait()
        return size

    def through(client: pinion.Client) -> int:
        nonlocal last
        version = last = client.fetch("model", model, after=last) if rank else client.publish("model", model)
        return version.moved_bytes

    shm, tcp = (partial(through, pinion.Client(address, provider=provider)) for provider in ("shm", "tcp"))
    return {"safetensors": files, "Gloo": gloo, "shm": shm, "tcp": tcp, "tcp, 2% changed": tcp}


def change(model: dict[str, torch.Tensor], step: int, little: bool) -> None:
    random = torch.Generator().manual_seed(step)
    for tensor in model.values():
        bits = tensor.view(torch.int16)
        if little:
            bits[torch.randint(len(bits), [len(bits) // 50], generator=random)] += 1
        else:
            bits += 1


def run_rank(rank: int, address: str, folder: str, options: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", Path(folder, "store").as_uri(), rank=rank, world_size=RANKS)
    model = {f"w{i}": torch.randn((options.size << 19) // TENSORS).bfloat16() for i in range(TENSORS)}
    path = Path(folder, "model.safetensors")
    all_ways = ways(rank, address, model, path)
    results: dict[str, list[tuple[float, float, float]]] = {name: [] for name in all_ways}
    for turn in range(WARM_UPS + options.turns):
        for name, way in all_ways.items():
            if rank == 0:
                change(model, turn, "%" in name)
                path.unlink(missing_ok=True)
            dist.barrier()
            began = time.monotonic()
            received = way()
            ended = time.monotonic()
            dist.barrier()
            facts: list[tuple[float, float, int, int]] = [(0, 0, 0, 0)] * RANKS
            dist.all_gather_object(facts, (began, ended, received, sum(int(t.view(torch.int16)[::97].sum()) for t in model.values())))
            if len({fact[3] for fact in facts}) > 1:
                raise RuntimeError(f"a reader has other values after {name}")
            if turn >= WARM_UPS:
                results[name].append((max(fact[1] for fact in facts) - facts[0][0], facts[0][1] - facts[0][0], facts[1][2]))
    if rank == 0:
        show(results)
    dist.destroy_process_group()


def show(results: dict[str, list[tuple[float, float, float]]]) -> None:
    print(f"{'':18}{'ms':>6}{'publisher':>11}{'MiB received':>14}{'times as fast as safetensors':>30}{'as Gloo':>24}")
    for name, turns in results.items():
        whole, held, received = map(statistics.median, zip(*turns, strict=True))
        row = f"{name:18}{1000 * whole:6.0f}{1000 * held:11.0f}{received / 2**20:14.1f}      "
        for peer in ("safetensors", "Gloo"):
            ratios = [theirs[0] / ours[0] for theirs, ours in zip(results[peer], turns, strict=True)]
            row += summary(ratios)
        print(row)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time versions beside safetensors files and Gloo's broadcast.")
    parser.add_argument("--size", type=int, default=1024, help="of the model, in MiB; the run needs 9 times as much memory")
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--folder", default="/dev/shm", help="a tmpfs for the files")
    options = parser.parse_args()
    command = [sys.executable, "-m", "pinion", "serve", "--listen", "127.0.0.1:0", "--log-level", "error"]
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        stack.callback(server.terminate)
        assert server.stdout
        arguments = server.stdout.readline().strip(), stack.enter_context(tempfile.TemporaryDirectory(dir=options.folder)), options
        start_processes(run_rank, arguments, RANKS)  # type: ignore[no-untyped-call]


if __name__ == "__main__":
    main()

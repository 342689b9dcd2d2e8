"""Times a table's look-up, backward pass and step beside torch.nn.EmbeddingBag in one process. "make compare-tables" runs it.

python tables.py [--rows 10000000] [--turns 15]
"""

import argparse
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable

import torch
from turns import summary

import pinion
import pinion.nn

WIDTH, BATCH, STEPS, FILL = 64, 4096, 20, 1 << 17


def compare(client: pinion.Client, rows: int, turns: int) -> None:
    table = pinion.Table("items", WIDTH, max_rows=rows)
    ours = pinion.nn.EmbeddingBag(client, table, pinion.Adagrad(), "sum")
    for first in range(0, rows, FILL):
        ids = torch.arange(first, min(first + FILL, rows))
        client.step_rows(table, pinion.Adagrad(), ids, torch.ones(len(ids), WIDTH))
    theirs = torch.nn.EmbeddingBag(rows, WIDTH, mode="sum", sparse=True, _weight=torch.ones(rows, WIDTH))
    optimizer = torch.optim.Adagrad(theirs.parameters())

    def seconds(module: torch.nn.Module, step: Callable[[], object], bag: int) -> float:
        batches, gradient = torch.randint(rows, (STEPS, BATCH // bag, bag)), torch.randn(BATCH // bag, WIDTH)
        began = time.perf_counter()
        for ids in batches:
            module.zero_grad()
            module(ids).backward(gradient)
            step()
        return (time.perf_counter() - began) / STEPS

    print(f"{'ids in a bag':14}{'Pinion, µs':>12}{'PyTorch, µs':>13}   times as fast")
    for bag in (1, 16):
        times = [(seconds(ours, ours.step, bag), seconds(theirs, optimizer.step, bag)) for _ in range(1 + turns)][1:]
        ratios, (mine, peer) = [b / a for a, b in times], map(statistics.median, zip(*times, strict=True))
        print(f"{bag:<14}{1e6 * mine:12.0f}{1e6 * peer:13.0f}{summary(ratios)}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Time a step of a table beside torch.nn.EmbeddingBag with Adagrad.")
    parser.add_argument("--rows", type=int, default=10_000_000, help="the run needs 1.1 kB of memory for each")
    parser.add_argument("--turns", type=int, default=15)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "Sparse invariant checks")
    torch.set_num_threads(1)
    command = [sys.executable, "-m", "pinion", "serve", "--listen", "127.0.0.1:0", "--log-level", "error"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            with pinion.Client(server.stdout.readline().strip(), provider="shm") as client:
                compare(client, options.rows, options.turns)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()

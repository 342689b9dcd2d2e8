"""Times Gloo's all_reduce of float32 values by two processes.

python allreduce.py BYTES COUNT        prints the mean and the median, in µs
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist


def measure(rank: int, rendezvous: Path, length: int, count: int) -> list[float]:
    dist.init_process_group("gloo", init_method=rendezvous.as_uri(), rank=rank, world_size=2)
    # Zeros keep the sums finite, and a last call checks them.
    tensor = torch.zeros(length)
    times = []
    for _ in range(count + count // 10 + 2):
        start = time.perf_counter_ns()
        dist.all_reduce(tensor)
        times.append((time.perf_counter_ns() - start) / 1000)
    dist.all_reduce(tensor.fill_(rank + 1))
    dist.destroy_process_group()
    if not (tensor == 3).all():
        raise RuntimeError("the sum is wrong")
    return times[-count:]


def main() -> None:
    rendezvous = Path(tempfile.mkdtemp(dir=Path(__file__).parent), "rendezvous")
    child = os.fork()
    times = measure(int(child == 0), rendezvous, int(sys.argv[1]) // 4, int(sys.argv[2]))
    if child:
        os.waitpid(child, 0)
        print(statistics.mean(times), statistics.median(times))


if __name__ == "__main__":
    main()

"""Times Python beside Go and Gloo on this host, in turns. "make compare-python" runs it.

python speed.py BIN [--rounds 15] [--seconds 0.1] [--only exchange | pushpull]
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from turns import summary

import fserver_lib
import pinion

SPAWN = multiprocessing.get_context("spawn")
EXCHANGE_LENGTH = 8192
SIZES = {"32 KiB": 32 << 10, "1 MiB": 1 << 20, "64 MiB": 64 << 20}
KINDS: dict[str, Callable[[int], Any]] = {
    "NumPy, pool": pinion.empty,
    "PyTorch, pool": lambda length: pinion.empty(length, torch.float32),
    "NumPy, ordinary": lambda length: np.empty(length, np.float32),
    "PyTorch, ordinary": torch.empty,
}


def median_us(step: Callable[[], object], count: int) -> float:
    clock = time.perf_counter_ns
    times = []
    for _ in range(count):
        start = clock()
        step()
        times.append(clock() - start)
    return statistics.median(times) / 1000


def count_for(step: Callable[[], object], seconds: float) -> int:
    median_us(step, 3)
    return max(3, int(seconds * 1e6 / median_us(step, 5)))


@contextlib.contextmanager
def running(target: Callable[..., None], *arguments: object) -> Iterator[None]:
    process = SPAWN.Process(target=target, args=arguments, daemon=True)
    process.start()
    yield
    process.join()
    if process.exitcode:
        raise RuntimeError(f"{target.__name__} failed")


def echo(scheduler: str) -> None:
    with pinion.Responder(scheduler, provider="shm") as server, contextlib.suppress(pinion.PeerLeftError):
        while True:
            for request in server.next_batch():
                request.respond(request.tensors[:1])


def fserver_echo(port: str) -> None:
    os.environ.update(DMLC_ROLE="server", DMLC_PS_ROOT_URI="127.0.0.1", DMLC_PS_ROOT_PORT=port, STEPMESH_BACKEND="CPU")
    fserver_lib.init()
    while True:
        ((handler, tensors, keys),) = fserver_lib.get_batch()
        fserver_lib.respond(tensors[:1], handler)
        if len(keys) == 1:
            return fserver_lib.stop()


def fserver_step(send: list[Any], receive: list[Any]) -> None:
    fserver_lib.wait(fserver_lib.push_pull(send, range(len(send)), receive, [0]))


def go_exchange(options: argparse.Namespace, memory: str) -> float:
    command = [options.bin / "bench", "exchange", "--size", "32k", "--provider", "shm", "--memory", memory, "--json"]
    result = json.loads(subprocess.check_output([*command, "--duration", f"{options.seconds}s"]))
    return float(result["p50_us"])


def python_exchange(kind: str, call: Callable[[list[Any], list[Any]], object], seconds: float) -> float:
    *send, receive = tensors = [KINDS[kind](EXCHANGE_LENGTH) for _ in range(4)]
    for i, tensor in enumerate(tensors):
        tensor[:] = i + 1
    step = partial(call, send, [receive])
    result = median_us(step, count_for(step, seconds))
    if not (receive == 1).all():
        raise RuntimeError("the reply is wrong")
    return result


def exchanges(options: argparse.Namespace) -> None:
    times: dict[str, list[float]] = defaultdict(list)
    with contextlib.ExitStack() as stack:
        scheduler, other = (stack.enter_context(pinion.Scheduler()).address for _ in range(2))
        port = other.rpartition(":")[2]
        stack.enter_context(running(echo, scheduler))
        stack.enter_context(running(fserver_echo, port))
        worker = stack.enter_context(pinion.Worker(scheduler, provider="shm"))
        os.environ.update(DMLC_ROLE="worker", DMLC_PS_ROOT_URI="127.0.0.1", DMLC_PS_ROOT_PORT=port)
        fserver_lib.init()
        for _ in range(options.rounds):
            times["Go, pool"].append(go_exchange(options, "pool"))
            times["Go, ordinary"].append(go_exchange(options, "heap"))
            for kind in KINDS:
                times[kind].append(python_exchange(kind, worker.exchange, options.seconds))
            times["fserver_lib, pool"].append(python_exchange("PyTorch, pool", fserver_step, options.seconds))
            times["fserver_lib, ordinary"].append(python_exchange("PyTorch, ordinary", fserver_step, options.seconds))
        fserver_step([torch.zeros(1)], [torch.zeros(1)])
        fserver_lib.stop()
    print("An exchange of three 32 KiB tensors over shm, both ends in one language: median µs, and µs more than Go")
    for name, values in times.items():
        go = times[f"Go, {name.partition(', ')[2]}"]
        print(f"  {name:22}{summary(values):32}{summary([a - b for a, b in zip(values, go, strict=True)])}")


def timed_sum(call: Callable[[torch.Tensor], object], tensor: torch.Tensor, seconds: float) -> float:
    """Time an all-reduce in place. Zeros keep the sums finite, and a last call checks them."""
    step = partial(call, tensor.zero_())
    count = torch.tensor(count_for(step, seconds))
    dist.broadcast(count, 0)
    result = median_us(step, int(count))
    call(tensor.fill_(dist.get_rank() + 1))
    if not (tensor == 3).all():
        raise RuntimeError("the sum is wrong")
    return result


def push_pull(worker: pinion.Worker, tensor: torch.Tensor) -> None:
    worker.push_pull({"gradient": tensor})


def reduce_as(rank: int, options: argparse.Namespace, rendezvous: str, schedulers: dict[str, str]) -> None:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=2)
    workers = {provider: pinion.Worker(address, provider=provider) for provider, address in schedulers.items()}
    for label, size in SIZES.items():
        tensors = {"pool": pinion.empty(size // 4, torch.float32), "ordinary": torch.empty(size // 4)}
        times: dict[str, list[float]] = defaultdict(list)
        for _ in range(options.rounds):
            times["Gloo"].append(timed_sum(dist.all_reduce, tensors["ordinary"], options.seconds))
            for provider, worker in workers.items():
                for memory, tensor in tensors.items():
                    times[f"{provider}, {memory}"].append(timed_sum(partial(push_pull, worker), tensor, options.seconds))
        for name, values in times.items() if rank == 0 else ():
            ratios = [gloo / value for gloo, value in zip(times["Gloo"], values, strict=True)]
            print(f"  {label:8}{name:15}{summary(values):40}{summary(ratios)}", flush=True)
    for worker in workers.values():
        worker.close()
    dist.destroy_process_group()


def push_pulls(options: argparse.Namespace) -> None:
    print("Push-pull by 2 workers and 1 server, beside Gloo's all_reduce: median µs, and times as fast as Gloo", flush=True)
    with contextlib.ExitStack() as stack:
        rendezvous = Path(stack.enter_context(tempfile.TemporaryDirectory()), "rendezvous").as_uri()
        schedulers = {provider: stack.enter_context(pinion.Scheduler(workers=2)).address for provider in ("shm", "tcp")}
        for provider, address in schedulers.items():
            server = subprocess.Popen(
                [options.bin / "kvserver", "server", "--scheduler", address, "--provider", provider, "--log-level", "warn"],
                stdout=subprocess.DEVNULL,
            )
            stack.enter_context(server)
            stack.callback(server.terminate)
        for rank in range(2):
            stack.enter_context(running(reduce_as, rank, options, rendezvous, schedulers))


def main() -> None:
    parser = argparse.ArgumentParser(description="Time Python beside Go and Gloo.")
    parser.add_argument("bin", type=Path, help="the folder of bench and kvserver")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--seconds", type=float, default=0.1)
    parser.add_argument("--only", choices=("exchange", "pushpull"))
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.only != "pushpull":
        exchanges(options)
    if options.only != "exchange":
        push_pulls(options)


if __name__ == "__main__":
    main()

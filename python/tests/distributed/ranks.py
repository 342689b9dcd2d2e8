"""Runs a test's body in each rank of a new job. The ranks are forked from one process that has imported PyTorch, since that is slow."""

import contextlib
import faulthandler
import functools
import importlib
import itertools
import multiprocessing
import os
import signal
import tempfile
import time
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist

FORK = multiprocessing.get_context("forkserver")
HEAVY = ["fsdp", "tensor.parallel", "pipelining", "checkpoint.state_dict"]
FORK.set_forkserver_preload(["pytest", "torch._dynamo", *(f"torch.distributed.{name}" for name in HEAVY)])
MINUTE = timedelta(minutes=1)
PATIENCE = 100  # seconds for a whole test

_stores = itertools.count()


def rank():
    return int(os.environ["RANK"])


def size():
    return int(os.environ["WORLD_SIZE"])


def init(backend="pinion", timeout=MINUTE):
    dist.init_process_group(backend, f"file://{os.environ['STORES']}/{next(_stores)}", timeout, size(), rank())


@contextlib.contextmanager
def initialized(backend):
    init(backend)
    yield
    dist.barrier()
    dist.destroy_process_group()


def same_as_gloo(function, *arguments, **tolerances):
    """Run a function that knows nothing of backends under each, and compare what it gives."""
    results = []
    for backend in ("pinion", "gloo"):
        with initialized(backend):
            torch.manual_seed(0)
            results.append(function(*arguments))
    torch.testing.assert_close(*results, **tolerances, msg=lambda text: f"{arguments}: {text}")
    return results[0]


def _run(module, name, arguments, variables):
    os.environ.pop("PINION_TOKEN", None)
    os.environ.update({name: str(value) for name, value in variables.items()}, GLOO_SOCKET_IFNAME="lo")
    if "provider" in arguments:
        os.environ["PINION_PROVIDER"] = arguments["provider"]
    warnings.simplefilter("ignore", FutureWarning)
    torch.set_num_threads(1)
    faulthandler.dump_traceback_later(PATIENCE - 1)
    getattr(importlib.import_module(module), name).__wrapped__(**arguments)
    if dist.is_initialized():
        dist.destroy_process_group()


def on_ranks(count, killed=None):
    def decorate(body):
        @functools.wraps(body)
        def test(**arguments):
            with tempfile.TemporaryDirectory() as folder:
                job = {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "STORES": folder}
                places = [{**job, "RANK": i, "LOCAL_RANK": i} for i in range(count)]
                processes = [FORK.Process(target=_run, args=(body.__module__, body.__name__, arguments, place)) for place in places]
                wanted = [-signal.SIGKILL if i == killed else 0 for i in range(count)]
                for process in processes:
                    process.start()
                deadline = time.monotonic() + PATIENCE
                while time.monotonic() < deadline:
                    codes = [process.exitcode for process in processes]
                    if None not in codes or any(code not in (None, good) for code, good in zip(codes, wanted, strict=True)):
                        break
                    time.sleep(0.02)
                for process in processes:
                    process.kill()
                    process.join()
                assert codes == wanted

        return test

    return decorate

"""StepMesh's calls, on this process's one place in a job."""

import importlib.util
import os
import sys
import time
from collections.abc import Sequence
from typing import Any, TypeVar

import pinion
from pinion._arrays import Array

from . import _variables
from ._attention import Attention, named
from ._ffn import FFN, Batch

_Side = TypeVar("_Side", Attention, FFN)

_node: pinion.Scheduler | pinion.Worker | pinion.Responder | None = None
_side: Attention | FFN | None = None


def _joined() -> pinion.Scheduler | pinion.Worker | pinion.Responder:
    if _node is None:
        raise pinion.ClosedError("this process is in no job", "call init() first")
    return _node


def _as(side: type[_Side]) -> _Side:
    if isinstance(_side, side):
        return _side
    _joined()
    raise pinion.InvalidError(f"this call is for a process with DMLC_ROLE={'server' if side is FFN else 'worker'}")


def _select_gpu(gpu: int | None) -> int | None:
    if gpu is None or not importlib.util.find_spec("torch"):
        return None
    import torch

    if not torch.cuda.is_available():
        return None
    torch.cuda.set_device(gpu)
    return gpu


def _responder(scheduler: str, settings: dict[str, Any]) -> pinion.Responder:
    """Listen on DMLC_PORT if that can be had, and otherwise on any port. The servers of a host are often all given the same."""
    try:
        return pinion.Responder(scheduler, **settings)
    except pinion.Error as error:
        at = settings.get("listen")
        if at is None or not error.cause.startswith((f"listen on {at}:", f"listen tcp {at}:")):
            raise
    elsewhere: dict[str, Any] = {**settings, "listen": ":0"}
    return pinion.Responder(scheduler, **elsewhere)


def init() -> None:
    """Join the job that the DMLC_ and STEPMESH_ variables describe, and wait for all its processes."""
    global _node, _side
    if _node is not None:
        raise pinion.InvalidError("this process is already in a job", "call stop() first")
    launch = _variables.read(os.environ)
    if launch.unneeded:
        sys.stderr.write(f"fserver_lib: the {launch.role} ignores {', '.join(map(repr, launch.unneeded))}, which Pinion does not need\n")
    settings: dict[str, Any] = {"gpu": _select_gpu(launch.gpu), **launch.settings}
    try:
        if launch.role == "scheduler":
            _node = pinion.Scheduler(launch.address, **settings)
            _node.await_start()
            return
        if launch.role == "worker":
            _node = pinion.Worker(launch.address, **settings)
            _side = Attention(_node)
        else:
            _node = _responder(launch.address, settings)
            _side = FFN(_node, settings["gpu"])
        _node.barrier(both_roles=True)
    except BaseException:
        _leave()
        raise


def _leave() -> None:
    global _node, _side
    node, _node = _node, None
    if node is not None:
        node.close()
    _side = None


def stop() -> None:
    """Wait until every process has called this, and leave the job."""
    node = _joined()
    try:
        if isinstance(node, pinion.Scheduler):
            node.await_end()
        else:
            node.barrier(both_roles=True)
    finally:
        _leave()


def barrier(include_server: bool, include_client: bool, instance_barrier: bool = True) -> None:
    """Wait for all processes of the roles named, or without `instance_barrier` for those of this group."""
    node = _joined()
    if isinstance(node, pinion.Scheduler):
        return
    if include_client if isinstance(node, pinion.Worker) else include_server:
        node.barrier(both_roles=include_server and include_client, own_group=not instance_barrier)


def push_pull(
    push_tensors: Sequence[Array],
    push_keys: Sequence[int],
    pull_tensors: Sequence[Array],
    pull_keys: Sequence[int],
    need_event: bool = True,
) -> int:
    """Start to send tensors to every server, and to fill an equal share of `pull_tensors` from each. Give a handler.

    With `need_event`, tensors on a GPU wait for the current stream.
    """
    return _as(Attention).start(named(push_tensors, push_keys, "push"), named(pull_tensors, pull_keys, "pull"), need_event)


def wait(handler: int, timeout_ms: float = 10000) -> None:
    """Wait until the pull tensors are filled. If the time runs out, cancel the exchange and raise `pinion.TimeoutError`."""
    _as(Attention).wait(handler, timeout_ms / 1000)


def get_all_handlers(handler: int) -> list[int]:
    """Give a handler for each tensor that an exchange pushes to and pulls from one server."""
    return _as(Attention).handlers(handler)


def fetch_trace(handler: int) -> list[int]:
    """Give the eight times of a `pinion.Trace` for the server that answered last, or zeros before `wait`."""
    return _as(Attention).trace(handler)


def get_nanosecond() -> int:
    """Read the clock of the traces."""
    return time.monotonic_ns()


def get_batch() -> Batch:
    """Wait for each worker's next request, and give (handler, tensors, keys) for each, in rank order."""
    side = _as(FFN)
    return side.take_batch(side.prepare_batch()())


def respond(tensors: Sequence[Array], handler: int, need_event: bool = True) -> None:
    """Answer one request. With `need_event`, tensors on a GPU wait for the current stream."""
    _as(FFN).respond(tensors, handler, need_event)


def respond_vec(ret_buffer: Array, tensors_vec: Sequence[Array], handler_vec: Sequence[int]) -> None:
    """Answer each request with the first rows of `ret_buffer`, as many as its tensor in `tensors_vec` has."""
    if len(tensors_vec) != len(handler_vec):
        raise pinion.InvalidError(f"there are {len(tensors_vec)} tensors and {len(handler_vec)} handlers", "give a tensor for each handler")
    for tensor, handler in zip(tensors_vec, handler_vec, strict=True):
        respond([ret_buffer[: tensor.shape[0]]], handler)


def register_recv_buffer(tensor: Array, worker_ranks: Sequence[int], push_keys: Sequence[int]) -> None:
    """Cut a tensor into equal pieces, and have the nth worker's nth key land in the nth."""
    _as(FFN).receive_into(tensor, worker_ranks, push_keys)

"""A communication hook that makes DistributedDataParallel average its gradients through Pinion.

model.register_comm_hook(pinion.ddp.State(worker), pinion.ddp.hook)
"""

import contextlib
import gc
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed import GradBucket  # type: ignore[attr-defined]
from torch.nn.parallel import DistributedDataParallel

from ._client import Worker
from ._errors import Error, InvalidError
from ._handle import Handle
from ._sparse import reduce_sparse

__all__ = ["State", "hook"]


class State:
    """The hook's state for one model. Models that share a worker need different names.

    `timeout` limits each wait for the other workers in a backward pass.
    """

    def __init__(self, worker: Worker, name: str = "ddp", *, timeout: float | None = None) -> None:
        self._worker = worker
        self._name = name
        self._timeout = timeout
        self._pending: list[tuple[Handle, torch.futures.Future[torch.Tensor], torch.Tensor, float]] = []
        self._model: weakref.ref[Any] | None = None
        self._workers = 0
        self._met = -1  # the worker's generation in which they were counted

    def _sum(self, key: str, tensor: torch.Tensor, *, mean: bool = False) -> torch.Tensor:
        self._worker.push_pull({f"{self._name} {key}": tensor}, mean=mean, timeout=self._timeout)
        return tensor

    def _meet(self) -> None:
        """Find the model, of which a hook is told nothing, and check that its process group has the workers that average."""
        models = (each for each in gc.get_objects() if issubclass(type(each), DistributedDataParallel))
        model = next((each for each in models if any(state is self for _, state in getattr(each, "_comm_hooks", ()))), None)
        workers = int(self._sum("workers", torch.ones(1, dtype=torch.int64, device="cpu")))
        if model and model.process_group.size() != workers:
            raise InvalidError(
                f"the model's process group has {model.process_group.size()} ranks, and {workers} workers would average its gradients",
                "give each process group a job, or a group, of its own",
            )
        self._model, self._workers, self._met = model and weakref.ref(model), workers, self._worker._regroupings

    def _factor(self, training: bool) -> float:
        """Give what turns a mean over all workers into the one that the model asks for. In `join`, some may only add zeros."""
        model = self._model and self._model()
        if not model or getattr(model, "_divide_by_initial_world_size", True) or not model._join_config.enable:
            return 1
        return self._workers / int(self._sum("training", torch.tensor([int(training)], device="cpu")))

    def _average_sparse(self, gradient: torch.Tensor) -> torch.Tensor:
        gradient, rank = gradient.coalesce(), self._worker.rank
        counts = torch.zeros(self._worker.workers, dtype=torch.int64, device="cpu")
        counts[rank] = len(gradient.values())
        self._sum("counts", counts)
        return reduce_sparse(
            gradient, rank, counts.tolist(), lambda own: self._sum("indices", own), lambda own: self._sum("values", own, mean=True)
        )

    @contextlib.contextmanager
    def _cancelling(self) -> Iterator[None]:
        """Nothing may write into the buckets after the backward pass has raised."""
        try:
            yield
        except BaseException:
            while self._pending:
                with contextlib.suppress(Error):
                    self._pending.pop()[0].wait(0)
            raise

    def _finish(self) -> None:
        with self._cancelling():
            while self._pending:
                self._pending[0][0].wait(self._timeout)
                _, future, result, factor = self._pending.pop(0)
                future.set_result(result if factor == 1 else result.mul_(factor))


# DistributedDataParallel checks the names and annotations of this function.
def hook(state: State, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Start to average a bucket while the backward pass goes on. The end of the pass waits for all."""
    gradients = bucket.buffer()
    future: torch.futures.Future[torch.Tensor] = torch.futures.Future(devices=[gradients.device] if gradients.is_cuda else None)
    training = torch._C._current_graph_task_id() >= 0  # Otherwise this worker has run out of inputs, in `join`.
    with state._cancelling():
        if state._met != state._worker._regroupings:
            state._meet()
        factor = state._factor(training)
        if gradients.is_sparse:
            future.set_result(state._average_sparse(gradients) * factor)
        else:
            handle = state._worker.start_push_pull({f"{state._name} {bucket.index()}": gradients}, mean=True)
            state._pending.append((handle, future, gradients, factor))
    if bucket.is_last() or not training:
        state._finish()
    else:  # The last bucket may be skipped. This runs before the callback in which the model waits for the futures.
        torch.autograd.Variable._execution_engine.queue_callback(state._finish)
    return future

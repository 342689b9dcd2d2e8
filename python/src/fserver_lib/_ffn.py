"""The server's side: batches, and responses by number."""

import importlib.util
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import pinion
from pinion import _arrays, _native
from pinion._arrays import Array

Batch: TypeAlias = list[tuple[int, list[Array], list[int]]]

_KEPT_BYTES = 1 << 20
"""A batch of up to this size is kept until the next has been handled, since freeing it sooner would delay that one's reply."""


def _readers(requests: list[pinion.Request]) -> list[Any]:
    """Give events behind the kernels that may still read these requests' tensors, which the workers' next pushes overwrite."""
    gpus = {tensor.gpu for request in requests for tensor in request.tensors if tensor.gpu is not None}
    return [sys.modules["torch"].cuda.current_stream(gpu).record_event() for gpu in gpus]


class FFN:
    def __init__(self, responder: pinion.Responder, gpu: int | None) -> None:
        self._responder = responder
        self._reuses_gpu_memory = gpu is not None
        if self._reuses_gpu_memory:
            responder.fix_addresses()
        self._last: tuple[list[pinion.Request], Batch] = [], []
        self._kept: Batch = []
        self._requests: dict[int, pinion.Request] = {}
        self._unasked: list[int] = []  # the last batch's requests that want no reply
        self._handlers = itertools.count()
        self._convert = _arrays.to_torch if importlib.util.find_spec("torch") else _arrays.to_numpy

    def prepare_batch(self) -> Callable[[], list[pinion.Request]]:
        """Give the wait for the next batch, which any thread may run. The current stream belongs to this one."""
        ended = [request for handler in self._unasked if (request := self._requests.pop(handler, None))]
        self._unasked.clear()
        small = sum([tensor.nbytes for request in self._last[0] for tensor in request.tensors]) <= _KEPT_BYTES
        self._kept, self._last = self._last[1] if small else [], ([], [])
        readers = _readers(ended)

        def wait() -> list[pinion.Request]:
            for event in readers:
                event.synchronize()
            for request in ended:
                request.respond()
            requests = self._responder.next_batch()
            for request in requests:
                if request.error:
                    for other in requests:
                        other.refuse(request.error)
                    raise request.error
            return requests

        return wait

    def take_batch(self, requests: list[pinion.Request]) -> Batch:
        """Lend the requests' tensors to the current stream."""
        batch: Batch = []
        for request in requests:
            handler = next(self._handlers)
            self._requests[handler] = request
            if not request._wanted:
                self._unasked.append(handler)
            batch.append((handler, list(map(self._convert, request.tensors)), list(map(int, request.keys))))
        self._last = requests, batch
        return batch

    def respond(self, tensors: Sequence[Array], handler: int, wait_for_stream: bool) -> None:
        request = self._requests.get(handler)
        if request is None:
            raise pinion.InvalidError(f"{handler} is not the handler of an open request", "respond once to each that get_batch gives")
        on_gpu = [getattr(tensor, "is_cuda", False) for tensor in tensors]
        if self._reuses_gpu_memory and wait_for_stream and not any(on_gpu):
            for event in _readers([request]):
                event.synchronize()
        # A caller may change host memory as soon as this returns. Waiting for a GPU would hold the caller up.
        answer = request.start_respond if all(on_gpu) else request.respond
        answer(tensors, after=None if wait_for_stream else False)
        del self._requests[handler]

    def receive_into(self, tensor: Array, workers: Sequence[int], keys: Sequence[int]) -> None:
        if len(workers) != len(keys) or not keys:
            raise pinion.InvalidError(f"there are {len(workers)} ranks and {len(keys)} keys", "give a key for each rank")
        for piece, (worker, key) in enumerate(zip(workers, keys, strict=True)):
            memory = _native.view("tensor", tensor, piece, len(keys))
            self._reuses_gpu_memory |= memory.gpu is not None
            self._responder.receive_into(worker, str(int(key)), memory)

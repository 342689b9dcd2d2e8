"""Holding a GPU stream until an exchange or a batch has come."""

from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread
from typing import TypeVar

import pinion
from pinion._arrays import Array

from . import _calls, _flags
from ._ffn import FFN, Batch

_T = TypeVar("_T")


class SimpleNotify:
    """Waits on a thread, while the current stream is held. With no GPU there is no stream to hold."""

    def __init__(self) -> None:
        self._count = 1
        self._flag: Array = None
        self._mapped: Array = None
        self._wait: Future[None] | None = None
        self._batch: Future[list[pinion.Request]] | None = None

    def init(self) -> None:
        import torch

        if torch.cuda.is_available():
            self._flag = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=True)
            self._mapped = _flags.map_pinned_tensor(self._flag, torch.cuda.current_device())

    def block_now_stream(self) -> None:
        """Hold the current stream until the next wait has ended."""
        if self._mapped is not None:
            _flags.wait_flag(self._mapped, self._mapped.new_full((1,), self._count))

    def _hold_during(self, work: Callable[[], _T]) -> Future[_T]:
        future: Future[_T] = Future()

        def run() -> None:
            try:
                try:
                    result = work()
                finally:  # A stream that stayed held would hang its GPU.
                    if self._flag is not None:
                        self._flag.fill_(self._count)
                    self._count += 1
                future.set_result(result)
            except Exception as error:
                future.set_exception(error)

        self.block_now_stream()
        Thread(target=run, daemon=True).start()
        return future

    def stream_wait_event(self, handler: int) -> None:
        """Hold the current stream until an exchange has finished."""
        self.wait_event_done()
        self._wait = self._hold_during(lambda: _calls.wait(handler))

    def wait_event_done(self) -> None:
        """Wait for that exchange, or raise its error."""
        future, self._wait = self._wait, None
        if future:
            future.result()

    def block_now_stream_and_get_batch(self) -> None:
        """Hold the current stream until the next batch has come."""
        if self._batch:
            raise pinion.InvalidError("the last batch has not been taken", "call get_future_batch_data first")
        self._batch = self._hold_during(_calls._as(FFN).prepare_batch())

    def get_future_batch_data(self) -> Batch:
        """Give that batch."""
        future, self._batch = self._batch, None
        if not future:
            raise pinion.InvalidError("no batch was asked for", "call block_now_stream_and_get_batch first")
        return _calls._as(FFN).take_batch(future.result())

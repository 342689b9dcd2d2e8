"""The worker's side: exchanges, numbered as StepMesh numbers its requests."""

import bisect
import functools
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import pinion
from pinion._arrays import Array

_REMEMBERED = 4096
"""How many finished exchanges keep their traces. Older ones count as waited for."""


@dataclass(slots=True)
class _Exchange:
    first: int
    count: int
    handle: pinion.Handle
    waited: bool = False


@functools.lru_cache(1024)
def _names(*keys: int) -> list[str]:
    return [str(int(key)) for key in keys]


def named(tensors: Sequence[Array], keys: Sequence[int], what: str) -> list[tuple[str, Array]]:
    if len(tensors) != len(keys):
        raise pinion.InvalidError(f"there are {len(tensors)} {what} tensors and {len(keys)} {what} keys", "give a key for each tensor")
    return list(zip(_names(*keys), tensors))  # noqa: B905 (The lengths are equal, and the keyword takes time.)


class Attention:
    def __init__(self, worker: pinion.Worker) -> None:
        self._worker = worker
        self._lock = threading.Lock()
        self._exchanges: deque[_Exchange] = deque()
        self._next = 0

    def start(self, push: list[tuple[str, Array]], pull: list[tuple[str, Array]], need_event: bool) -> int:
        with self._lock:
            # A caller that never waits still hears of a failure, and its tensors are let go.
            while len(self._exchanges) >= _REMEMBERED and self._exchanges[0].handle.done():
                if not (oldest := self._exchanges.popleft()).waited:
                    oldest.handle.wait()
            handle = self._worker.start_exchange(push, pull, loose=True, trace=True, after=None if need_event else False)
            exchange = _Exchange(self._next, len(push) + len(pull) // self._worker.servers, handle)
            self._exchanges.append(exchange)
            self._next += exchange.count
            return exchange.first

    def _find(self, handler: int) -> _Exchange | None:
        with self._lock:
            if not 0 <= handler < self._next:
                raise pinion.InvalidError(f"{handler} is not a handler that push_pull has given")
            if handler >= self._exchanges[-1].first:
                return self._exchanges[-1]
            at = bisect.bisect_right(self._exchanges, handler, key=lambda exchange: exchange.first)
            return self._exchanges[at - 1] if at else None

    def _recall(self, handler: int) -> _Exchange:
        if (exchange := self._find(handler)) is None:
            raise pinion.InvalidError(f"handler {handler} is forgotten: only the last {_REMEMBERED} exchanges are kept")
        return exchange

    def wait(self, handler: int, timeout: float) -> None:
        if exchange := self._find(handler):
            exchange.waited = True
            exchange.handle.wait(timeout)

    def handlers(self, handler: int) -> list[int]:
        exchange = self._recall(handler)
        return list(range(exchange.first, exchange.first + exchange.count))

    def trace(self, handler: int) -> list[int]:
        traces = self._recall(handler).handle.traces
        if not traces:
            return [0] * len(pinion.Trace._fields)
        last = max(traces, key=lambda trace: trace.received)
        return list(last)

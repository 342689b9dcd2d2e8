"""What a process group gives for a call."""

import copy
import struct
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

from .. import _native
from .._errors import Error, InvalidError, TimeoutError
from ._compile import uncompiled
from ._errors import backend_error
from ._threads import Lane

Result: TypeAlias = list[Any] | Callable[[], list[Any]]
"""The tensors that a call has filled, or what lists them."""


def _unwrap(future: torch.futures.Future[Any]) -> Any:
    """No future may hold an exception that is raised: its traceback would close a cycle that the collector cannot see."""
    value = future.value()
    if isinstance(value, Exception):
        raise copy.copy(value)
    return value


@uncompiled
class Finished(dist.Work):
    """A call that has succeeded."""

    _result: Result

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def exception(self) -> Exception | None:
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Any]:
        return self._result() if callable(self._result) else self._result

    def get_future(self) -> torch.futures.Future[Any]:
        future: torch.futures.Future[Any] = torch.futures.Future()
        future.set_result(self.result())
        return future


@uncompiled
class Started(Finished):
    """Calls that are under way. The first thread to wait ends them. Once they are watched, that is a thread of the lane.

    `finish` runs when they have succeeded. Sends and receives end in any order, so they have no lane.
    """

    _error: Exception | None = None
    _ended = False
    _report: bytes | None = None
    _watched: threading.Event | None = None  # set once the future's callbacks have run
    _announcer = 0  # the thread that runs those

    def __init__(
        self, flights: Sequence[object], result: Result, timeout: float, lane: Lane | None, finish: Callable[[], object] | None = None
    ) -> None:
        super().__init__()
        self._flights, self._result, self._timeout, self._lane, self._finish = flights, result, timeout, lane, finish
        self._ending, self._watching = threading.Lock(), threading.Lock()

    def _end(self, timeout: float | None = None) -> None:
        with self._ending:
            if self._ended:
                return
            try:
                for flight in self._flights:
                    self._note(self._wait_for, flight, timeout or self._timeout)
                if self._finish and not self._error:
                    self._note(self._finish)
            except BaseException as interruption:
                self._error = backend_error(Error(f"the call was cancelled by {type(interruption).__name__}"))
                raise
            finally:
                self._flights, self._finish, self._ended = (), None, True

    def _wait_for(self, flight: object, timeout: float) -> None:
        self._report = _native.wait(flight, timeout)

    def _note(self, step: Callable[..., object], *arguments: object) -> None:
        """Keep the first error. The calls after a failed one must still end, so that none writes to its tensors later."""
        try:
            step(*arguments)
        except Error as error:
            self._error = self._error or backend_error(error)
        except Exception as error:
            self._error = self._error or error

    def _poll(self) -> bool:
        if not self._ended and not self._finish and not self._ending.locked() and all(map(_native.poll, self._flights)):
            self._end()
        return self._ended

    def _announce(self) -> None:
        assert self._watched
        self._announcer = threading.get_ident()
        self._promise.set_result(copy.copy(self._error) if self._error else self.result())
        self._watched.set()

    def watch(self) -> threading.Event:
        """Have the calls end, and their timeout count, with nobody waiting."""
        with self._watching:
            if not self._watched:
                self._promise: torch.futures.Future[Any] = torch.futures.Future()
                # To C++, an exception that Python has set is a value like any other. One that a callback raises is a failure.
                self._future = self._promise.then(_unwrap)
                ended, self._watched = self._poll(), threading.Event()
                if ended:
                    self._announce()
                else:
                    (Lane() if self._lane is None else self._lane).add(self._end, self._announce)
            return self._watched

    def get_future(self) -> torch.futures.Future[Any]:
        self.watch()
        return self._future

    def wait(self, timeout: timedelta | None = None) -> bool:
        """With a timeout that passes, a send or a receive is cancelled, and a collective goes on."""
        seconds = timeout.total_seconds() if timeout and timeout.days >= 0 else None
        if not self._watched and (seconds is None or self._lane is None):
            self._end(seconds)
        elif self._announcer != threading.get_ident() and not self.watch().wait(seconds):
            raise backend_error(TimeoutError(f"the call has not finished in {seconds:g} s", "it goes on until the group's timeout"))
        if self._error:
            raise self._error
        return True

    def is_completed(self) -> bool:
        if self._lane is None and not self._watched:
            return self._poll()
        return self.watch().is_set()

    def exception(self) -> Exception | None:
        return self._error

    def _source_rank(self) -> int:
        if self._report is None:
            raise backend_error(InvalidError("only a receive that has succeeded has a source", "wait for it first"))
        return int(struct.unpack_from("i", self._report)[0])

    source_rank = _source_rank

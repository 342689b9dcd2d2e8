"""Calls that have been started."""

import struct
from typing import NamedTuple

from . import _native
from ._errors import Error


class Trace(NamedTuple):
    """When an exchange passed each point, in nanoseconds as `time.monotonic_ns` gives them.

    `arrived` to `replied` are on the clock of the server's host.
    """

    started: int
    sent: int
    arrived: int
    landed: int
    responded: int
    replied: int
    received: int
    finished: int


def unpack(traces: bytes | None) -> list[Trace]:
    return [Trace(*times) for times in struct.iter_unpack("8q", traces)] if traces else []


class Handle:
    """A call that is under way. Leave its tensors alone until `wait` has returned.

    If the handle is dropped, the call goes on and keeps its tensors until it has finished, and a failure is a warning.
    """

    __slots__ = ("_error", "_flight", "_traces")

    def __init__(self, flight: object) -> None:
        self._flight = flight
        self._error: Error | None = None
        self._traces: bytes | None = None

    def wait(self, timeout: float | None = None) -> None:
        """Wait until the call has finished, or raise its error. A timeout or Ctrl-C cancels the call."""
        if self._flight is not None:
            try:
                self._traces = _native.wait(self._flight, timeout)
            except Error as error:
                if _native.spent(self._flight):
                    self._flight, self._error = None, error
                raise
            self._flight = self._error = None
        elif self._error is not None:
            raise self._error

    def done(self) -> bool:
        """Say whether `wait` would return at once."""
        return self._flight is None or _native.poll(self._flight)

    @property
    def traces(self) -> list[Trace]:
        """One for each server, once an exchange with `trace=True` has been waited for."""
        return unpack(self._traces)

"""What every role shares: settings, opening and closing."""

import atexit
import contextlib
import json
import os
import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar, NoReturn, Self, TypeAlias, TypedDict

from . import _native
from ._errors import Error, InvalidError

Setting: TypeAlias = str | int | float | os.PathLike[str] | Sequence[str] | None


class Stats(TypedDict):
    """The providers in use, and the counts of the pool and the transport."""

    providers: list[str]
    pool_bytes_in_use: int
    gpu_bytes_in_use: int
    pinned_bytes: int
    pinned_peak_bytes: int
    gpu_pinned_bytes: int
    gpu_path: str
    registrations: int
    direct_bytes: int
    streamed_bytes: int
    gpu_shared_bytes: int
    gpu_staged_bytes: int


def _encode(settings: Mapping[str, Setting]) -> Iterator[bytes]:
    for name, value in settings.items():
        if value is None:
            continue
        if isinstance(value, bool):
            text = "on" if value else "off"
        elif isinstance(value, int | float):
            text = f"{value:f}s" if name.endswith(("_timeout", "_interval")) and value else str(value)
        elif isinstance(value, list | tuple):
            text = ",".join(map(str, value))
        else:
            text = str(value)
        if "\0" in text:
            raise InvalidError(f"the setting {name} has a NUL in it")
        yield os.fsencode(f"{name.replace('_', '-')}={text}")


# The open nodes, oldest first. Those that must stay open without a reference from the user have one here.
_open: dict[int, "Node | None"] = {}
os.register_at_fork(after_in_child=_open.clear)


_CLOSED = 2**64 - 1  # No node has this number.


def _close(number: int) -> None:
    node = _open.pop(number, False)  # A responder's memory must last until it has closed.
    if node is not False:
        _native.close(number)


# At the program's end, other processes have so many seconds to join the rounds and exchanges that it has started.
_PATIENCE = 10


def _patience_at_exit() -> float:
    return 0 if hasattr(sys, "last_value") else _PATIENCE  # That is set if an exception has ended the program.


def _settle_all() -> None:
    _native.settle(None, _patience_at_exit())


@atexit.register
def _close_all() -> None:
    try:
        _settle_all()
    finally:
        for number in reversed(list(_open)):
            _close(number)
            _native.reap()


def _close_dropped(number: int) -> None:
    with contextlib.suppress(Error):
        _close(number)


class Lease:
    """Closes a node when it is collected. The node's object refers to it, and so does each call that was started on it.

    Calls cannot refer to that object itself, because the collector would not see a cycle through them.
    """

    def __init__(self, number: int) -> None:
        weakref.finalize(self, _close_dropped, number).atexit = False  # type: ignore[misc]


class Node:
    """A process's place in a job. It is closed when the program ends, if not before."""

    _ROLE: ClassVar[int]
    _KEPT: ClassVar[bool] = False  # It stays open when it is dropped.

    def __init__(self, scheduler: str | None = None, *, timeout: float | None = None, **settings: Setting) -> None:
        """Join the job whose scheduler is at HOST:PORT.

        Settings are named as the flags of kvserver, such as `rank=1` or `pin_budget="8MiB"`.
        The PINION_ variables and the launcher supply the rest.
        """
        self._adopt(_native.open(self._ROLE, tuple(_encode({"scheduler": scheduler, **settings})), timeout))

    def _adopt(self, opened: tuple[int, int, int, int, str]) -> None:
        self._node, self._rank, self._workers, self._servers, self._address = opened
        if not _open and (processes := sys.modules.get("multiprocessing")) and processes.parent_process():
            processes.util.Finalize(None, _settle_all, exitpriority=0)  # Such a process may end with no atexit.
        _open[self._node] = self if self._KEPT else None
        self._lease, self._is_copy = Lease(self._node), False

    def close(self) -> None:
        """Leave the job, once the writes that were started have finished. Other calls fail. Closing again does nothing."""
        if self._is_copy:
            self._node, self._lease = _CLOSED, Lease(_CLOSED)
            return
        try:
            _native.settle(self._lease, 0)
        finally:
            _close(self._node)
            _native.reap()

    def stats(self) -> Stats:
        stats: Stats = json.loads(_native.stats(self._node))
        return stats

    def __copy__(self) -> Self:
        """A copy shares the original's place in the job, and keeps it open. Closing it closes nothing else."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), _is_copy=True)
        return copy

    def __deepcopy__(self, _: object) -> Self:
        return self.__copy__()

    def __reduce_ex__(self, _: object) -> NoReturn:
        raise InvalidError(
            f"a {type(self).__name__} cannot be pickled, because it stands for this process's place in a job",
            "save a model's state_dict() and not the model, and make a client in each process that needs one",
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Member(Node):
    """A node with a rank."""

    @property
    def rank(self) -> int:
        """This process's place among those of its role and group, from 0."""
        return self._rank

    @property
    def workers(self) -> int:
        return self._workers

    @property
    def servers(self) -> int:
        return self._servers

    def barrier(self, *, both_roles: bool = False, own_group: bool = False, timeout: float | None = None) -> None:
        """Wait for all processes of this role, or of both. A call that is cancelled still counts."""
        _native.barrier(self._node, timeout, bool(both_roles) | bool(own_group) << 1)

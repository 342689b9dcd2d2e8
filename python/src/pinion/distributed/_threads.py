"""The threads that wait for calls on behalf of futures, and run their callbacks. An idle one sleeps."""

import atexit
import collections
import os
import queue
import threading
import time
from collections.abc import Callable
from typing import TypeAlias

from .. import _node

_Task: TypeAlias = Callable[[], None]

_tasks: queue.SimpleQueue[_Task] = queue.SimpleQueue()
_idle: list[None] = []  # an item for each thread that will take a task
_unfinished: set[_Task] = set()
os.register_at_fork(after_in_child=_unfinished.clear)


def _serve() -> None:
    while True:
        task = _tasks.get()
        try:
            task()
        finally:
            _unfinished.discard(task)
        del task  # It holds tensors.
        _idle.append(None)


def soon(task: _Task) -> None:
    """Run a task on a thread that has nothing else to do, since any task may wait for any other."""
    try:
        _idle.pop()
    except IndexError:
        threading.Thread(target=_serve, name="pinion futures", daemon=True).start()
    _unfinished.add(task)
    _tasks.put(task)


class Lane:
    """Waits for a group's collectives in turn, as they finish in that order. Callbacks do not hold up the next."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queue: collections.deque[tuple[_Task, _Task]] = collections.deque()

    def add(self, wait: _Task, then: _Task) -> None:
        with self._lock:
            self._queue.append((wait, then))
            first = len(self._queue) == 1
        if first:
            self._start()

    def _start(self) -> None:
        wait, then = self._queue[0]

        def run() -> None:
            wait()
            with self._lock:
                self._queue.popleft()
                more = bool(self._queue)
            if more:
                self._start()
            then()

        soon(run)

    def __len__(self) -> int:
        return len(self._queue)


def drain(tasks: Lane | set[_Task], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while tasks and time.monotonic() < deadline:
        time.sleep(0.001)


@atexit.register
def _finish() -> None:
    """A thread that is inside PyTorch when the interpreter ends would abort the process. Closing the groups ends every wait."""
    try:
        drain(_unfinished, _node._patience_at_exit())
    finally:
        if _unfinished:
            _node._close_all()
            drain(_unfinished, _node._PATIENCE)

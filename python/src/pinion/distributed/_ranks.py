"""A group of the library, and how its ranks find each other through PyTorch's store.

The store may hold the keys of an earlier group of the same name: one that was destroyed, or whose processes were restarted.
So each other rank takes a ticket from a counter, and rank 0 writes its invitation beside the count that it has last read.
An invitation whose count has reached a rank's ticket was written after that rank came, so it is not stale.
"""

import array
import os
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Self

from torch._C._distributed_c10d import Store

from .. import _native
from .._errors import TimeoutError
from .._node import Node, Setting, _encode

# pinion_collective_kind
ALL_REDUCE, REDUCE, REDUCE_SCATTER, ALL_GATHER, GATHER, SCATTER, BROADCAST, ALL_TO_ALL, BARRIER, SEND, RECEIVE = range(1, 12)

_TICKETS, _INVITATION = "pinion/tickets", "pinion/invitation"


class Ranks(Node):
    """One rank's end of a group."""

    _ROLE = 6

    def __init__(self, opened: tuple[int, int, int, int, str]) -> None:
        self._adopt(opened)

    def sub(self, ranks: Sequence[int]) -> Self:
        return type(self)(_native.subgroup(self._node, array.array("i", ranks).tobytes()))


def _pauses() -> Iterator[float]:
    """A quick start stays quick, and a long wait of many ranks spares the store."""
    pause = 0.001
    while True:
        yield pause
        pause = min(1.5 * pause, 0.1)


def _offer(store: Store, invitation: str, started: threading.Event) -> None:
    answered = 0
    for pause in _pauses():
        if (tickets := store.add(_TICKETS, 0)) != answered:
            store.set(_INVITATION, f"{tickets} {invitation}")
            answered = tickets
        if started.wait(pause):
            return


def _await_invitation(store: Store, timeout: float) -> str:
    ticket, deadline, pauses = store.add(_TICKETS, 1), time.monotonic() + timeout, _pauses()
    while time.monotonic() < deadline:
        if store.check([_INVITATION]):
            tickets, _, invitation = store.get(_INVITATION).decode().partition(" ")
            if int(tickets) >= ticket:
                return invitation
        time.sleep(next(pauses))
    raise TimeoutError(f"rank 0 has not come to the group in {timeout:g} s", "start it with the same store, or raise the group's timeout")


def _invite(ranks: Ranks, store: Store, timeout: float) -> None:
    started = threading.Event()
    offering = threading.Thread(target=_offer, args=(store, ranks._address, started), name="pinion invitation")
    offering.start()
    try:
        _native.await_start(ranks._node, timeout)
    finally:
        started.set()
        offering.join()
    store.set(_INVITATION, "0")  # It held the token.


def join(store: Store, rank: int, size: int, timeout: float) -> Ranks:
    """Wait until all ranks have called this with the same store."""
    on_one_host = size == 1 or os.environ.get("LOCAL_WORLD_SIZE", "") == os.environ.get("WORLD_SIZE")
    defaults: dict[str, Setting] = {"join_timeout": timeout, "listen": "127.0.0.1:0" if on_one_host else None}
    settings = {name: value for name, value in defaults.items() if not os.environ.get(f"PINION_{name.upper()}")}
    invitation = _await_invitation(store, timeout) if rank else ""
    ranks = Ranks(_native.open(Ranks._ROLE, tuple(_encode({"rank": rank, "workers": size, **settings})), timeout, invitation))
    try:
        if rank == 0:
            _invite(ranks, store, timeout)
        # Nobody may take a ticket for the next group of this name while rank 0 still answers for this one.
        _native.collective(ranks._node, BARRIER, 0, 0, 0, (), (), None, timeout, False)
    except BaseException:
        ranks.close()
        raise
    return ranks

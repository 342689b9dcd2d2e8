"""Reading rows or their sums for a forward pass, perhaps ahead of it."""

from collections import deque
from typing import Any, NamedTuple

import torch

from ._arrays import Array
from ._client import Client
from ._errors import InvalidError
from ._handle import Handle
from ._table import Table, as_ids, rows_for

_AHEAD = 4  # So many batches may have been started and not used.


class Wanted(NamedTuple):
    """The ids of a lookup, and for sums their bags. All are flat copies on the host."""

    ids: torch.Tensor
    offsets: torch.Tensor | None = None
    weights: torch.Tensor | None = None

    def same(self, other: "Wanted") -> bool:
        return all(a is b or (a is not None and b is not None and torch.equal(a, b)) for a, b in zip(self, other, strict=True))


def flat(ids: torch.Tensor, what: str = "ids") -> torch.Tensor:
    if torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
        raise InvalidError("a module of pinion.nn cannot be traced: the trace would keep these rows for all ids", "trace the other modules")
    copy: torch.Tensor = as_ids(ids).to("cpu", copy=True, memory_format=torch.contiguous_format)
    if copy.dtype not in (torch.int64, torch.uint64):
        raise InvalidError(f"the {what} are {str(copy.dtype).removeprefix('torch.')}", "give 64-bit integers")
    return copy.view(-1).view(torch.int64)


class _Started(NamedTuple):
    wanted: Wanted
    table: Table
    step: int
    handle: Handle
    rows: torch.Tensor


class Lookups:
    """Those that a module has started. One is used only if it has missed at most one of the module's steps."""

    def __init__(self) -> None:
        self.steps = 0
        self._started: deque[_Started] = deque(maxlen=_AHEAD)

    def __reduce__(self) -> tuple[type["Lookups"], tuple[()]]:
        return Lookups, ()

    def _find(self, table: Table, wanted: Wanted) -> int | None:
        while self._started and self._started[0].step < self.steps - 1:
            self._started.popleft()
        return next((i for i, each in enumerate(self._started) if each.table == table and each.wanted.same(wanted)), None)

    def start(self, client: Client, table: Table, wanted: Wanted) -> None:
        if self._find(table, wanted) is not None:
            return
        rows: torch.Tensor = rows_for(wanted.ids if wanted.offsets is None else wanted.offsets, table.width)
        if wanted.offsets is None:
            handle = client.start_pull_rows(table, wanted.ids, rows)
        else:
            handle = client.start_pull_bags(table, wanted.ids, wanted.offsets, rows, wanted.weights)
        self._started.append(_Started(wanted, table, self.steps, handle, rows))

    def take(self, client: Client, table: Table, wanted: Wanted) -> Array:
        if (place := self._find(table, wanted)) is not None:
            started = self._started[place]
            del self._started[place]
            started.handle.wait()
            return started.rows
        if wanted.offsets is None:
            return client.pull_rows(table, wanted.ids)
        return client.pull_bags(table, wanted.ids, wanted.offsets, weights=wanted.weights)


class Lookup(torch.autograd.Function):
    """Gives what is wanted in float32 on the host. The rows of a padding id are zeros, and have no gradient."""

    @staticmethod
    def forward(context: Any, proxy: torch.Tensor, module: Any, wanted: Wanted, padding: int | None) -> torch.Tensor:
        rows: torch.Tensor = module._lookups.take(module.client, module.table, wanted)
        kept = None if padding is None else wanted.ids != padding
        context.lookup = proxy, module._gradient, wanted, kept
        return rows if kept is None else rows.masked_fill_(~kept[:, None], 0)

    @staticmethod
    def backward(context: Any, rows: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        proxy, gradient, (ids, offsets, weights), kept = context.lookup
        if offsets is not None:
            rows = rows.index_select(0, torch.repeat_interleave(torch.diff(offsets, append=offsets.new_tensor([len(ids)]))))
        if weights is not None:
            rows = rows * weights[:, None]
        if kept is not None:
            ids, rows = ids[kept], rows[kept]
        return gradient.arrive(proxy, ids, rows), None, None, None

"""The calling side: clients and workers."""

import json
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

from . import _native
from ._arrays import After, Array
from ._handle import Handle, Trace, unpack
from ._node import Member, Node
from ._table import INITS, Optimizer, Table, as_ids, rows_for

Named: TypeAlias = Mapping[str, Array] | Iterable[tuple[str, Array]]
"""Tensors with their keys."""

Tensors: TypeAlias = Named | Iterable[Array]
"""The same, or bare tensors, whose keys are then "0", "1" and so on."""


class Info(NamedTuple):
    """A tensor's key, type and shape."""

    key: str
    dtype: str
    shape: tuple[int, ...]


class Client(Node):
    """A client, which pushes and pulls and takes no worker's rank.

    Each call has a form that starts it and gives a `Handle`. `timeout` is in seconds, and cancels the call.
    """

    _ROLE = 2

    def push(self, tensors: Named, *, set: bool = False, after: After = None, timeout: float | None = None) -> None:
        """Add tensors to the store, or with `set` replace the stored values."""
        _native.push(self._node, bool(set), tensors, after, timeout, False)

    def start_push(self, tensors: Named, *, set: bool = False, after: After = None) -> Handle:
        return Handle(_native.push(self._node, bool(set), tensors, after, None, True))

    def pull(self, tensors: Named, *, after: After = None, timeout: float | None = None) -> None:
        """Fill tensors from the store."""
        _native.pull(self._node, tensors, after, timeout, False)

    def start_pull(self, tensors: Named, *, after: After = None) -> Handle:
        return Handle(_native.pull(self._node, tensors, after, None, True))

    def step(self, optimizer: Optimizer, gradients: Named, *, after: After = None, timeout: float | None = None) -> None:
        """Have the servers apply gradients to stored keys of float32."""
        _native.step(self._node, optimizer._rule(), gradients, after, timeout, False)

    def start_step(self, optimizer: Optimizer, gradients: Named, *, after: After = None) -> Handle:
        return Handle(_native.step(self._node, optimizer._rule(), gradients, after, None, True))

    def pull_rows(self, table: Table, ids: Array, out: Array = None, *, timeout: float | None = None) -> Array:
        """Give a row for each id, in `out` or else in a new array: PyTorch's if the ids are, and otherwise NumPy's."""
        ids = as_ids(ids)
        out = rows_for(ids, table.width) if out is None else out
        _native.rows(self._node, table._fields(), None, ids, out, timeout, False)
        return out

    def start_pull_rows(self, table: Table, ids: Array, out: Array) -> Handle:
        return Handle(_native.rows(self._node, table._fields(), None, as_ids(ids), out, None, True))

    def push_rows(self, table: Table, ids: Array, rows: Array, *, set: bool = False, timeout: float | None = None) -> None:
        """Add to rows, or with `set` replace them. Of an id that is repeated, the rows are summed, or the last is set."""
        _native.rows(self._node, table._fields(), bool(set), as_ids(ids), rows, timeout, False)

    def start_push_rows(self, table: Table, ids: Array, rows: Array, *, set: bool = False) -> Handle:
        return Handle(_native.rows(self._node, table._fields(), bool(set), as_ids(ids), rows, None, True))

    def step_rows(self, table: Table, optimizer: Optimizer, ids: Array, gradients: Array, *, timeout: float | None = None) -> None:
        """Have the servers apply gradients to rows. Those of a repeated id are summed, and applied once."""
        _native.rows(self._node, table._fields(), optimizer._rule(), as_ids(ids), gradients, timeout, False)

    def start_step_rows(self, table: Table, optimizer: Optimizer, ids: Array, gradients: Array) -> Handle:
        return Handle(_native.rows(self._node, table._fields(), optimizer._rule(), as_ids(ids), gradients, None, True))

    def tables(self, *, timeout: float | None = None) -> dict[Table, int]:
        """Give each stored table, and how many rows it has."""
        listed = json.loads(_native.tables(self._node, timeout))
        return {Table(t["key"], t["width"], INITS[t["init"]], t["scale"], t["seed"]): t["rows"] for t in listed}

    def delete(self, *keys: str, timeout: float | None = None) -> None:
        """Remove tensors and tables, with their optimisers' state. A key that is not stored is no error."""
        _native.delete(self._node, [(key, b"") for key in keys], timeout)

    def checkpoint(self, *, timeout: float | None = None) -> int:
        """Have the servers write a checkpoint, and give its version. It holds every write that had finished."""
        return _native.checkpoint(self._node, timeout)

    def stored(self, *, timeout: float | None = None) -> list[Info]:
        """List the stored tensors."""
        listed = json.loads(_native.stored(self._node, timeout))
        return [Info(entry["key"], _native.DTYPES[entry["dtype"]][0], tuple(entry["shape"])) for entry in listed]


class Worker(Client, Member):
    """One of a job's workers. Making it waits for the servers and the other workers."""

    _ROLE = 1

    def regroup(self, *, timeout: float | None = None) -> list[int]:
        """Start a new generation of workers, with those that joined and without those that left, and give its ranks.

        Every worker calls it at the same point: after a `PeerError` or a `RegroupingError`, or between steps.
        """
        return memoryview(_native.regroup(self._node, timeout, self._workers)).cast("i").tolist()

    def push_pull(
        self, tensors: Named, out: Named | None = None, *, mean: bool = False, after: After = None, timeout: float | None = None
    ) -> None:
        """Sum or average each key over all workers: in place, or into the tensor of `out` with that key."""
        _native.push_pull(self._node, bool(mean), tensors, out, after, timeout, False)

    def start_push_pull(self, tensors: Named, out: Named | None = None, *, mean: bool = False, after: After = None) -> Handle:
        return Handle(_native.push_pull(self._node, bool(mean), tensors, out, after, None, True))

    def exchange(
        self,
        send: Tensors,
        receive: Tensors = (),
        *,
        loose: bool = False,
        trace: bool = False,
        after: After = None,
        timeout: float | None = None,
    ) -> list[Trace]:
        """Send tensors to the code on every `Responder`, and take its replies.

        `receive` is cut into equal runs, the first for server 0. With `loose`, a reply may be shorter
        than its tensor, or of another type. With `trace`, the result has a trace for each server.
        """
        return unpack(_native.exchange(self._node, send, receive, bool(loose), self._servers if trace else 0, after, timeout, False))

    def start_exchange(
        self, send: Tensors, receive: Tensors = (), *, loose: bool = False, trace: bool = False, after: After = None
    ) -> Handle:
        return Handle(_native.exchange(self._node, send, receive, bool(loose), self._servers if trace else 0, after, None, True))

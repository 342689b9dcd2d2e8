"""The calling side: clients and workers."""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from threading import get_ident
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeAlias, TypeVar

from . import _native, _versions
from ._arrays import After, Array
from ._errors import Error
from ._handle import Handle, Trace, unpack
from ._node import Lease, Member, Node, Setting
from ._table import Optimizer, RowBatch, Table, _Rule, as_ids, listed, rows_for
from ._versions import Version

Named: TypeAlias = Mapping[str, Array] | Iterable[tuple[str, Array]]
"""Tensors with their keys."""

Tensors: TypeAlias = Named | Iterable[Array]
"""The same, or bare tensors, whose keys are then "0", "1" and so on."""


class Info(NamedTuple):
    """A tensor's key, type and shape."""

    key: str
    dtype: str
    shape: tuple[int, ...]


@dataclass(slots=True)
class _Transaction:
    node: int
    failure: str = ""  # the first exception that a write raised, or that left an inner block

    def fail(self, error: BaseException) -> None:
        self.failure = self.failure or f"{type(error).__name__}: {error}"


_P = ParamSpec("_P")
_T = TypeVar("_T")


def _write_rows(node: int, table: Table, how: int | _Rule, ids: Array, rows: Array, timeout: float | None, later: Lease | bool) -> object:
    return _native.rows(node, table._fields(), how, as_ids(ids), rows, timeout, later)


def _set_mode(set: bool, reset: bool) -> int:
    return 2 if reset else int(bool(set))


def _bags(ids: Array, offsets: Array, weights: Array) -> dict[str, Array]:
    return {"ids": as_ids(ids), "offsets": as_ids(offsets)} | ({} if weights is None else {"weights": weights})


class Client(Node):
    """A client, which pushes and pulls and takes no worker's rank.

    Each call has a form that starts it and gives a `Handle`. `timeout` is in seconds, and cancels the call.
    A call that writes happens wholly or not at all, and `together` does the same for several.
    A client that is dropped is closed, once the calls that it has started have ended.
    """

    _ROLE = 2

    def __init__(self, scheduler: str | None = None, *, timeout: float | None = None, **settings: Setting) -> None:
        self._transactions: dict[int, _Transaction] = {}  # by thread
        super().__init__(scheduler, timeout=timeout, **settings)

    @contextlib.contextmanager
    def together(self, *, timeout: float | None = None) -> Iterator[None]:
        """Make the writes that this thread makes on this client in a `with` block one commit, at the block's end.

        Nothing is applied if an exception leaves the block, or if one of the writes fails. Reads in the block
        do not see its writes, and a pull of a key that it has written is an `InvalidError`.
        A nested block joins the outer one. `timeout` is for the commit, and only the outermost block's counts.
        """
        thread = get_ident()
        if transaction := self._transactions.get(thread):
            try:
                yield
            except BaseException as error:
                transaction.fail(error)
                raise
            return
        transaction = _Transaction(_native.begin(self._node))
        try:
            self._transactions[thread] = transaction
            yield
            if transaction.failure:
                raise Error(f"nothing was committed, because of an error inside the block: {transaction.failure}")
            _native.commit(transaction.node, timeout)
        except BaseException:
            with contextlib.suppress(Error):  # A commit that failed has ended the transaction already.
                _native.close(transaction.node)
            raise
        finally:
            self._transactions.pop(thread, None)

    def _in_transaction(self) -> bool:
        return get_ident() in self._transactions

    def _reader(self) -> int:
        """Give the node for this thread's reads of the store."""
        transaction = self._transactions and self._transactions.get(get_ident())
        return transaction.node if transaction else self._node

    def _write(self, call: Callable[Concatenate[int, _P], _T], /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        """Make a call that writes. In a transaction, even arguments that never reach the library fail the commit."""
        transaction = self._transactions and self._transactions.get(get_ident())
        if not transaction:
            return call(self._node, *args, **kwargs)
        try:
            return call(transaction.node, *args, **kwargs)
        except BaseException as error:
            transaction.fail(error)
            raise

    def push(self, tensors: Named, *, set: bool = False, after: After = None, timeout: float | None = None) -> None:
        """Add tensors to the store, or with `set` replace the stored values."""
        self._write(_native.push, bool(set), tensors, after, timeout, False)

    def start_push(self, tensors: Named, *, set: bool = False, after: After = None) -> Handle:
        return Handle(self._write(_native.push, bool(set), tensors, after, None, self._lease))

    def pull(self, tensors: Named, *, after: After = None, timeout: float | None = None) -> None:
        """Fill tensors from the store."""
        _native.pull(self._reader(), tensors, after, timeout, False)

    def start_pull(self, tensors: Named, *, after: After = None) -> Handle:
        return Handle(_native.pull(self._reader(), tensors, after, None, self._lease))

    def step(self, optimizer: Optimizer, gradients: Named, *, after: After = None, timeout: float | None = None) -> None:
        """Have the servers apply gradients to stored keys of float32."""
        self._write(_native.step, optimizer._rule(), gradients, after, timeout, False)

    def start_step(self, optimizer: Optimizer, gradients: Named, *, after: After = None) -> Handle:
        return Handle(self._write(_native.step, optimizer._rule(), gradients, after, None, self._lease))

    def pull_rows(self, table: Table, ids: Array, out: Array = None, *, timeout: float | None = None) -> Array:
        """Give a row for each id, in `out` or else in a new array: PyTorch's if the ids are, and otherwise NumPy's.

        A row that was never written has its first value, and is not stored by this.
        """
        ids = as_ids(ids)
        out = rows_for(ids, table.width) if out is None else out
        _native.rows(self._reader(), table._fields(), None, ids, out, timeout, False)
        return out

    def start_pull_rows(self, table: Table, ids: Array, out: Array) -> Handle:
        return Handle(_native.rows(self._reader(), table._fields(), None, as_ids(ids), out, None, self._lease))

    def pull_bags(
        self, table: Table, ids: Array, offsets: Array, out: Array = None, weights: Array = None, *, timeout: float | None = None
    ) -> Array:
        """Give the weighted sum of the rows of each run of ids. `offsets` says where each starts."""
        lists = _bags(ids, offsets, weights)
        out = rows_for(lists["offsets"], table.width) if out is None else out
        _native.bags(self._reader(), table._fields(), lists, out, timeout, False)
        return out

    def start_pull_bags(self, table: Table, ids: Array, offsets: Array, out: Array, weights: Array = None) -> Handle:
        return Handle(_native.bags(self._reader(), table._fields(), _bags(ids, offsets, weights), out, None, self._lease))

    def push_rows(
        self, table: Table, ids: Array, rows: Array, *, set: bool = False, reset: bool = False, timeout: float | None = None
    ) -> None:
        """Add to rows, or with `set` replace them. `reset` replaces them and also clears their optimiser's state.

        Of an id that is repeated, the rows are summed, or the last is set.
        """
        self._write(_write_rows, table, _set_mode(set, reset), ids, rows, timeout, False)

    def start_push_rows(self, table: Table, ids: Array, rows: Array, *, set: bool = False, reset: bool = False) -> Handle:
        return Handle(self._write(_write_rows, table, _set_mode(set, reset), ids, rows, None, self._lease))

    def step_rows(self, table: Table, optimizer: Optimizer, ids: Array, gradients: Array, *, timeout: float | None = None) -> None:
        """Have the servers apply gradients to rows. Those of a repeated id are summed, and applied once."""
        self._write(_write_rows, table, optimizer._rule(), ids, gradients, timeout, False)

    def start_step_rows(self, table: Table, optimizer: Optimizer, ids: Array, gradients: Array) -> Handle:
        return Handle(self._write(_write_rows, table, optimizer._rule(), ids, gradients, None, self._lease))

    def delete_rows(self, table: Table, ids: Array, *, timeout: float | None = None) -> None:
        """Remove rows, with their optimiser's state. An id that has none is no error."""
        self._write(lambda node: _native.delete_rows(node, table._fields(), as_ids(ids), timeout))

    def changed_rows(self, table: Table, since: str | None = None, *, timeout: float | None = None) -> Iterator[RowBatch]:
        """Give the rows that have changed or gone since a cursor, in one batch or more. `timeout` is for each.

        Without a cursor those are all rows, and since "now" there are none.
        """
        import numpy

        cursor, done = since or "", 0
        while not done:
            reset, gone, ids, rows, cursor, done = _native.next_rows(self._node, table._fields(), cursor, timeout)
            values = numpy.frombuffer(rows, numpy.float32).reshape(-1, table.width)
            yield RowBatch(bool(reset), numpy.frombuffer(gone, numpy.int64), numpy.frombuffer(ids, numpy.int64), values, cursor)

    def scan_rows(self, table: Table, *, timeout: float | None = None) -> Iterator[tuple[Array, Array]]:
        """Give all ids with their rows, each once, in batches of NumPy arrays. Writes may go on meanwhile."""
        for number, batch in enumerate(self.changed_rows(table, timeout=timeout)):
            if batch.reset and number:
                raise Error(f"table {table.key!r} was replaced or rolled back during the scan", "scan it again")
            if len(batch.ids):
                yield batch.ids, batch.rows

    def tables(self, *, timeout: float | None = None) -> dict[Table, int]:
        """Give each stored table, and how many rows it has."""
        return {listed(t): t["rows"] for t in json.loads(_native.tables(self._reader(), timeout))}

    def delete(self, *keys: str, timeout: float | None = None) -> None:
        """Remove tensors and tables, with their optimisers' state. A key that is not stored is no error."""
        self._write(_native.delete, [(key, b"") for key in keys], timeout)

    def publish(
        self,
        name: str,
        tensors: Named,
        *,
        metadata: Mapping[str, Any] | None = None,
        keep: int = 2,
        rank: int = 0,
        ranks: int = 1,
        tag: object = None,
        join_timeout: float = 0,
        after: After = None,
        timeout: float | None = None,
    ) -> Version:
        """Store tensors as the next version of a name, and keep the last `keep`. The values of `metadata` are whatever JSON holds.

        Several `ranks` may publish one version, each with its own tensors or `Slice`s. They give the same `tag`, such as the step,
        and wait for each other for `join_timeout`, or else for the client's.
        """
        how = name, _versions.encode(metadata or {}), keep or -1, rank, ranks or -1, "" if tag is None else str(tag), join_timeout
        return self._write(_versions.publish, how, tensors, after, timeout)

    def fetch(
        self,
        name: str,
        tensors: Named | None = None,
        *,
        after: int | None = None,
        version: int | None = None,
        subset: bool = False,
        timeout: float | None = None,
    ) -> Version:
        """Fill tensors or `Slice`s from the newest version, from `version`, or from the newest once there is one later than `after`.

        They must have its keys, unless `subset` is set. Without any, the result's `tensors` has new ones: PyTorch's if that
        has been imported, and otherwise NumPy's. An error's `touched` says whether the tensors may have changed.
        """
        want = _versions.want(name, version, after, subset)
        if tensors is None:
            return _versions.fetch_new(self._node, want, timeout)
        return _versions.fetch(self._node, want, tensors, timeout)

    def versions(self, *, timeout: float | None = None) -> list[Version]:
        """List the versions that are kept, by name and then by number, without their metadata."""
        return [_versions.described(each) for each in json.loads(_native.versions(self._node, timeout))]

    def unpublish(self, name: str, *, timeout: float | None = None) -> None:
        """Remove every version of a name. If it is used again, its numbers go on from the last."""
        self._write(_native.unpublish, name, timeout)

    def checkpoint(self, *, timeout: float | None = None) -> int:
        """Have the servers write a checkpoint, and give its version. It holds every write that had finished."""
        return _native.checkpoint(self._node, timeout)

    def stored(self, *, timeout: float | None = None) -> list[Info]:
        """List the stored tensors."""
        entries = json.loads(_native.stored(self._reader(), timeout))
        return [Info(entry["key"], _native.DTYPES[entry["dtype"]][0], tuple(entry["shape"])) for entry in entries]


class Worker(Client, Member):
    """One of a job's workers. Making it waits for the servers and the other workers."""

    _ROLE = 1
    _regroupings = 0

    def regroup(self, *, timeout: float | None = None) -> list[int]:
        """Start a new generation of workers, with those that joined and without those that left, and give its ranks.

        Every worker calls it at the same point: after a `PeerError` or a `RegroupingError`, or between steps.
        """
        self._regroupings += 1
        return memoryview(_native.regroup(self._node, timeout, self._workers)).cast("i").tolist()

    def push_pull(
        self, tensors: Named, out: Named | None = None, *, mean: bool = False, after: After = None, timeout: float | None = None
    ) -> None:
        """Sum or average each key over all workers: in place, or into the tensor of `out` with that key."""
        _native.push_pull(self._node, bool(mean), tensors, out, after, timeout, False)

    def start_push_pull(self, tensors: Named, out: Named | None = None, *, mean: bool = False, after: After = None) -> Handle:
        return Handle(_native.push_pull(self._node, bool(mean), tensors, out, after, None, self._lease))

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
        return Handle(_native.exchange(self._node, send, receive, bool(loose), self._servers if trace else 0, after, None, self._lease))

"""The process group: each of PyTorch's calls as calls of the library.

Sizes and types are not checked here. The library compares them across the ranks, so that every rank gets the error.
"""

import collections
import contextlib
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Self, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from .. import _native
from .._errors import Error, InvalidError, MismatchError
from .._node import _PATIENCE, Stats
from .._sparse import reduce_sparse
from ._compile import uncompiled
from ._errors import backend_error
from ._forms import with_short_forms
from ._gloo import adapt, name_for, warn_if_mixed
from ._ranks import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    BARRIER,
    BROADCAST,
    GATHER,
    RECEIVE,
    REDUCE,
    REDUCE_SCATTER,
    SCATTER,
    SEND,
    Ranks,
    join,
)
from ._threads import Lane, drain
from ._work import Finished, Result, Started

_Tensors: TypeAlias = Sequence[Tensor]
_Sides: TypeAlias = tuple[_Tensors | None, _Tensors]  # what a call reads, or None to work in place; and what it fills

_SUM, _LAST_OP = 0, 7  # ReduceOp numbers its operations as pinion_op does.
_ANY_SOURCE = -1


def _op(opts: Any) -> int:
    op: int = opts.reduceOp.op.value
    if op > _LAST_OP:
        raise backend_error(InvalidError(f"Pinion has no ReduceOp.{opts.reduceOp.op.name}", "scale the tensor, and use SUM"))
    return op


def _flat(lists: Sequence[_Tensors]) -> list[Tensor]:
    return [tensor for tensors in lists for tensor in tensors]


def _parts(whole: Tensor, count: int) -> list[Tensor]:
    return list(whole.chunk(count)) if whole.dim() else [whole]


def _pairs(inputs: _Tensors, outputs: _Tensors) -> list[_Sides]:
    if len(inputs) != len(outputs):
        raise backend_error(InvalidError(f"a coalesced call has {len(inputs)} inputs and {len(outputs)} outputs", "give one for each"))
    return [((source,), (destination,)) for source, destination in zip(inputs, outputs, strict=True)]


@uncompiled
class ProcessGroup(dist.ProcessGroup):
    """What `init_process_group("pinion")` and `new_group` make. Use it through the functions of torch.distributed."""

    supports_splitting = supports_coalescing = supports_shrinking = supports_time_estimate = False

    def __init__(self, ranks: Ranks, store: c10d.Store, name: str, timeout: timedelta) -> None:
        super().__init__(ranks._rank, ranks._workers)  # type: ignore[call-arg, arg-type]
        self._ranks, self._name, self._timeout, self._lane = ranks, name, timeout.total_seconds(), Lane()
        self._store: c10d.Store | None = store
        self._sparse_ranks: Ranks | None = None
        self._batch: list[Started] | None = None  # what has been started since _start_coalescing
        # DDP's join() gives C++ the work of a count and drops it, and waiting there for a dropped work would never end.
        self._counts: collections.deque[dist.Work] = collections.deque(maxlen=8)

    def stats(self) -> Stats:
        """Give the providers in use, and the counts of the pool and the transport."""
        return self._ranks.stats()

    def _seconds(self, opts: Any) -> float:
        timeout: timedelta = opts.timeout
        return self._timeout if timeout.days < 0 else timeout.total_seconds() or self._timeout

    def _call(
        self,
        kind: int,
        calls: Sequence[_Sides],
        result: Result,
        opts: Any,
        op: int = 0,
        root: int = 0,
        finish: Callable[[], object] | None = None,
    ) -> dist.Work:
        """Make collectives of one kind, or start them if the options say so. `finish` runs when all have succeeded."""
        ranks, timeout = self._ranks, self._seconds(opts)
        try:
            if opts.asyncOp:
                flights = [_native.collective(ranks._node, kind, op, root, 0, *sides, None, None, ranks._lease) for sides in calls]
                work = self._started(flights, result, timeout, self._lane, finish)
                # Results that must be copied into place have to arrive even if nobody waits.
                if finish or not all(tensor.is_contiguous() for _, outputs in calls for tensor in outputs):
                    work.watch()
                return work
            for inputs, outputs in calls:
                _native.collective(ranks._node, kind, op, root, 0, inputs, outputs, None, timeout, False)
        except Error as error:
            # A call on meta tensors does nothing.
            if not any(tensor.is_meta for inputs, outputs in calls for tensor in (*(inputs or ()), *outputs)):
                raise backend_error(error) from None
        if finish:
            finish()
        finished = Finished()
        finished._result = result
        return finished

    def _started(self, *arguments: Any) -> Started:
        work = Started(*arguments)
        if self._batch is not None:
            self._batch.append(work)
        return work

    def _transfer(self, kind: int, tensors: list[Tensor], peer: int, tag: int) -> dist.Work:
        sides: _Sides = (tensors, ()) if kind == SEND else ((), tensors)
        try:
            flight = _native.collective(self._ranks._node, kind, 0, peer, tag, *sides, None, None, self._ranks._lease)
        except Error as error:
            raise backend_error(error) from None
        return self._started([flight], tensors, self._timeout, None)

    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> dist.Work:
        return self._transfer(SEND, tensors, dstRank, tag)

    def recv(self, tensors: list[Tensor], srcRank: int, tag: int) -> dist.Work:
        return self._transfer(RECEIVE, tensors, srcRank, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> dist.Work:
        return self._transfer(RECEIVE, tensors, _ANY_SOURCE, tag)

    @with_short_forms(c10d.AllreduceOptions, (1,), "op")
    def allreduce(self, tensors: list[Tensor], opts: Any) -> dist.Work:
        if len(tensors) == 1 and tensors[0].is_sparse:
            return self._allreduce_sparse(tensors[0], opts)
        work = self._call(ALL_REDUCE, ((None, tensors),), tensors, opts, _op(opts))
        if type(work) is Started and tensors[0].numel() == 1:
            self._counts.append(work)
        return work

    def _allreduce_sparse(self, tensor: Tensor, opts: Any) -> dist.Work:
        """The ranks first gather each other's counts and shapes. What follows needs those, so it runs later, on a group of its own."""
        if _op(opts) != _SUM:
            raise backend_error(InvalidError(f"sparse tensors cannot be reduced by {opts.reduceOp.op.name}", "use SUM"))
        if not self._sparse_ranks:
            self._sparse_ranks = self._ranks.sub(range(self.size()))
        own, node, timeout = tensor.detach().coalesce(), self._sparse_ranks._node, self._seconds(opts)
        header = torch.tensor([len(own.values()), own.sparse_dim(), *own.shape], device="cpu")
        headers = header.new_empty(self.size(), len(header))

        def add(dense: Tensor) -> None:
            _native.collective(node, ALL_REDUCE, _SUM, 0, 0, None, (dense,), None, timeout, False)

        def finish() -> None:
            rows = headers.tolist()
            for rank, (_, dimensions, *shape) in enumerate(rows):
                if [dimensions, *shape] != rows[0][1:]:
                    raise MismatchError(
                        f"rank 0 reduces a sparse tensor of the shape {rows[0][2:]} with {rows[0][1]} sparse dimensions, "
                        f"and rank {rank} one of {shape} with {dimensions}",
                        "give the same shape on every rank",
                    )
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                tensor.copy_(reduce_sparse(own, self.rank(), [row[0] for row in rows], add, add))

        in_lane = c10d.AllgatherOptions()
        in_lane.timeout = opts.timeout
        work = self._call(ALL_GATHER, (((header,), (headers,)),), [tensor], in_lane, finish=finish)
        if not opts.asyncOp:
            work.wait()
        return work

    @with_short_forms(c10d.AllreduceCoalescedOptions, (1,))
    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any) -> dist.Work:
        if len(tensors) < 2 or len({(tensor.dtype, tensor.device) for tensor in tensors}) > 1:
            return self._call(ALL_REDUCE, [(None, (tensor,)) for tensor in tensors], tensors, opts, _op(opts))
        flat = torch.cat([tensor.detach().reshape(-1) for tensor in tensors])

        def finish() -> None:
            with torch.inference_mode():
                for tensor, part in zip(tensors, flat.split_with_sizes([tensor.numel() for tensor in tensors]), strict=True):
                    tensor.data.copy_(part.view_as(tensor))

        return self._call(ALL_REDUCE, ((None, (flat,)),), tensors, opts, _op(opts), finish=finish)

    @with_short_forms(c10d.ReduceOptions, (1,), "root", "op")
    def reduce(self, tensors: list[Tensor], opts: Any) -> dist.Work:
        root = opts.rootRank
        return self._call(REDUCE, ((None, tensors) if root == self._ranks._rank else (tensors, ()),), tensors, opts, _op(opts), root)

    @with_short_forms(c10d.BroadcastOptions, (1,), "root")
    def broadcast(self, tensors: list[Tensor], opts: Any) -> dist.Work:
        return self._call(BROADCAST, (((), tensors),), tensors, opts, 0, opts.rootRank)

    @with_short_forms(c10d.AllgatherOptions, (2, 1))
    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> dist.Work:
        parts = _flat(outputs)
        return self._call(ALL_GATHER, ((inputs, parts),), parts, opts)

    @with_short_forms(c10d.AllgatherOptions, (0, 0))
    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> dist.Work:
        return self._call(ALL_GATHER, (((tensor,), (output,)),), lambda: _parts(output, self.size()), opts)

    @with_short_forms(c10d.AllgatherOptions, (2, 1))
    def allgather_coalesced(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> dist.Work:
        """The outputs are a list for each rank."""
        if any(len(tensors) != len(inputs) for tensors in outputs):
            raise backend_error(InvalidError(f"a rank's list of outputs lacks one for each of the {len(inputs)} inputs"))
        return self._call(ALL_GATHER, [((tensor,), [each[i] for each in outputs]) for i, tensor in enumerate(inputs)], outputs, opts)

    @with_short_forms(c10d.AllgatherOptions, (1, 1))
    def all_gather_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any) -> dist.Work:
        return self._call(ALL_GATHER, _pairs(inputs, outputs), outputs, opts)

    @with_short_forms(c10d.GatherOptions, (2, 1), "root")
    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> dist.Work:
        parts = _flat(outputs)
        return self._call(GATHER, ((inputs, parts),), parts, opts, 0, opts.rootRank)

    @with_short_forms(c10d.GatherOptions, (0, 0), "root")
    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> dist.Work:
        outputs = [output] if opts.rootRank == self._ranks._rank else []
        return self._call(GATHER, (((tensor,), outputs),), outputs, opts, 0, opts.rootRank)

    @with_short_forms(c10d.ScatterOptions, (1, 2), "root")
    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> dist.Work:
        return self._call(SCATTER, ((_flat(inputs), outputs),), outputs, opts, 0, opts.rootRank)

    @with_short_forms(c10d.ReduceScatterOptions, (1, 2), "op")
    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> dist.Work:
        return self._call(REDUCE_SCATTER, ((_flat(inputs), outputs),), outputs, opts, _op(opts))

    @with_short_forms(c10d.ReduceScatterOptions, (0, 0), "op")
    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any) -> dist.Work:
        outputs = [output]
        return self._call(REDUCE_SCATTER, (((tensor,), outputs),), outputs, opts, _op(opts))

    @with_short_forms(c10d.ReduceScatterOptions, (1, 1))
    def reduce_scatter_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any) -> dist.Work:
        return self._call(REDUCE_SCATTER, _pairs(inputs, outputs), outputs, opts, _op(opts))

    @with_short_forms(c10d.AllToAllOptions, (1, 1))
    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any) -> dist.Work:
        return self._call(ALL_TO_ALL, ((inputs, outputs),), outputs, opts)

    @with_short_forms(c10d.AllToAllOptions, (0, 0, 0, 0))
    def all_to_all_single(self, output: Tensor, tensor: Tensor, output_rows: list[int], input_rows: list[int], opts: Any) -> dist.Work:
        for whole, rows in (tensor, input_rows), (output, output_rows):
            if rows and (len(rows) != self.size() or min(rows) < 0 or (sum(rows),) != whole.shape[:1]):
                with contextlib.suppress(Error):  # A call with no tensors gives the other ranks an error too.
                    self._call(ALL_TO_ALL, (((), ()),), [], opts)
                cause = f"a tensor of the shape {list(whole.shape)} cannot be split into {list(rows)} rows for {self.size()} ranks"
                raise backend_error(InvalidError(cause, "give a size for each rank, and let them add up to the first dimension"))
        inputs = tensor.detach().split_with_sizes(input_rows) if input_rows else (tensor,)
        outputs = output.detach().split_with_sizes(output_rows) if output_rows else (output,)
        return self._call(ALL_TO_ALL, ((inputs, outputs),), [output], opts)

    @with_short_forms(c10d.BarrierOptions, ())
    def barrier(self, opts: Any) -> dist.Work:
        """When it has passed, every earlier collective has its results in place."""
        if not self._lane:
            return self._call(BARRIER, (((), ()),), [], opts)
        in_lane = c10d.BarrierOptions()
        in_lane.timeout = opts.timeout
        work = self._call(BARRIER, (((), ()),), [], in_lane, finish=lambda: None)
        if not opts.asyncOp:
            work.wait()
        return work

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        """The error of any barrier names the ranks that have not come."""
        self.barrier(timeout).wait()

    # The names of earlier releases, and the name by which C++ looks for one method.
    _allgather_base, allgather_into_tensor_coalesced = all_gather_single, all_gather_single_coalesced
    _reduce_scatter_base, reduce_scatter_tensor_coalesced = reduce_scatter_single, reduce_scatter_single_coalesced
    alltoall_base, gather_into_tensor, recvAnysource = all_to_all_single, gather_single, recv_anysource

    def _start_coalescing(self, device: torch.device) -> None:
        self._batch = []

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        batch, self._batch = self._batch or [], None
        return Started((), [], self._timeout, None, lambda: [work.wait() for work in batch])

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout.total_seconds()

    def shutdown(self) -> None:
        """Close the group, once the other ranks have had some time to join the calls that this one has started."""
        try:
            _native.settle(self._ranks._lease, min(self._timeout, _PATIENCE))
            drain(self._lane, min(self._timeout, _PATIENCE))
        finally:
            self.abort()

    def abort(self) -> None:
        """Close the group at once. Calls that have not finished fail."""
        self._store = None  # A file store removes its file when the last user has let go.
        if self._sparse_ranks:
            self._sparse_ranks.close()
        self._ranks.close()

    # PyTorch keeps the rest in a group's backends, and this group is its own.

    def _get_backend(self, device: torch.device) -> Self:  # type: ignore[override]
        return self

    get_backend = _get_backend

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    @property
    def options(self) -> Any:
        return c10d.Backend.Options("pinion", timedelta(seconds=self._timeout))

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), *([torch.device("cuda")] if torch.cuda.is_available() else [])]

    def get_group_store(self) -> Any:
        return self._store

    def getBackendName(self) -> str:
        return "pinion"

    def _get_backend_name(self) -> str:
        return name_for(sys._getframe(1).f_globals.get("__name__", ""))

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name


def create(options: Any) -> ProcessGroup:
    """Make the group that PyTorch asks for. Under a default group of Pinion's, it shares that one's connections and pinned memory."""
    adapt()
    warn_if_mixed()
    world, members = dist.group.WORLD, options.global_ranks_in_group
    try:
        if members and isinstance(world, ProcessGroup):
            ranks = world._ranks.sub(members)
        else:
            ranks = join(options.store, options.group_rank, options.group_size, options.timeout.total_seconds())
    except Error as error:
        raise backend_error(error) from None
    return ProcessGroup(ranks, options.store, options.group_id, options.timeout)

"""Versions as the storage of torch.distributed.checkpoint."""

import dataclasses
import io
import os
import uuid
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch.distributed.checkpoint import metadata as meta
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, SavePlan, SavePlanner
from torch.distributed.checkpoint.storage import StorageReader, StorageWriter, WriteResult
from torch.futures import Future

from .. import _versions
from .._client import Client
from .._errors import Error, InvalidError
from .._versions import FILES, Opened, Slice, Version

_T = TypeVar("_T")

_PICKLED = ".pt"  # What is no tensor is stored as a file with this ending.
_MEET = 30  # seconds for the other ranks, with which a rank has just made its plan


def _done(value: _T) -> Future[_T]:
    future: Future[_T] = Future()
    future.set_result(value)
    return future


class _Storage:
    version: Version | None = None
    """The one that was last saved or loaded."""

    def __init__(self, client: Client, name: str, timeout: float | None) -> None:
        self._client, self._name, self._timeout = client, name, timeout

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        """A checkpoint's id takes the place of the name."""
        self._name = os.fspath(checkpoint_id or self._name)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False


class Writer(_Storage, StorageWriter):
    """Publishes a checkpoint as the next version of a name. The arguments are those of `Client.publish`."""

    def __init__(
        self, client: Client, name: str, *, metadata: Mapping[str, Any] | None = None, keep: int = 2, timeout: float | None = None
    ) -> None:
        super().__init__(client, name, timeout)
        self._metadata, self._keep = dict(metadata or {}), keep

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise InvalidError("the ranks cannot agree on a version with use_collectives=False", "leave that out")

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        tag = uuid.uuid4().hex
        return [dataclasses.replace(plan, storage_data=(rank, len(plans), tag)) for rank, plan in enumerate(plans)]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        tensors: list[tuple[str, object]] = []
        results = []
        for item in plan.items:
            data = planner.resolve_data(item)
            if isinstance(data, io.BytesIO):
                tensors.append((FILES + item.index.fqn + _PICKLED, data.getbuffer()))
                results.append(WriteResult(item.index, data.getbuffer().nbytes, None))
            else:
                assert item.tensor_data
                tensors.append((item.index.fqn, Slice(data, item.tensor_data.size, item.tensor_data.chunk.offsets)))
                results.append(WriteResult(item.index, data.nbytes, None))
        rank, ranks, tag = plan.storage_data
        self.version = self._client.publish(
            self._name,
            tensors,
            metadata=self._metadata,
            keep=self._keep,
            rank=rank,
            ranks=ranks,
            tag=tag,
            join_timeout=_MEET,
            timeout=self._timeout,
        )
        return _done(results)

    def finish(self, metadata: meta.Metadata, results: list[list[WriteResult]]) -> None:
        """The version has appeared when the last rank had written its data."""


class Reader(_Storage, StorageReader):
    """Loads one version of a name, the same on all ranks. The arguments are those of `Client.fetch`."""

    _opened: Opened | None = None
    _error: Error | None = None

    def __init__(
        self, client: Client, name: str, *, after: int | None = None, version: int | None = None, timeout: float | None = None
    ) -> None:
        super().__init__(client, name, timeout)
        self._after, self._number = after, version

    def _open(self, version: int | None, after: int | None) -> Opened:
        self._opened = Opened(self._client._node, _versions.want(self._name, version, after, True), self._timeout)
        return self._opened

    def read_metadata(self, *args: Any, **kwargs: Any) -> meta.Metadata:
        items: dict[str, meta.STORAGE_TYPES] = {}
        try:
            tensors, self._error = self._open(self._number, self._after).tensors, None
        except Error as error:  # PyTorch would take it for a missing file, and ask again.
            tensors, self._error = [], error
        for key, dtype, shape, _ in tensors:
            if not key.startswith(FILES):
                whole = meta.ChunkStorageMetadata(torch.Size([0] * len(shape)), torch.Size(shape))
                items[key] = meta.TensorStorageMetadata(meta.TensorProperties(getattr(torch, dtype, torch.uint8)), whole.sizes, [whole])
            elif key.endswith(_PICKLED):
                items[key.removeprefix(FILES).removesuffix(_PICKLED)] = meta.BytesStorageMetadata()
        return meta.Metadata(items)

    def set_up_storage_reader(self, metadata: meta.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if self._error:
            raise self._error

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        assert self._opened
        return dataclasses.replace(plan, storage_data=int(self._opened.version))

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        """A version may have come between two ranks' first looks."""
        newest = max(plan.storage_data for plan in plans)
        return [dataclasses.replace(plan, storage_data=newest) for plan in plans]

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        opened = self._opened if self._opened and self._opened.version == plan.storage_data else self._open(plan.storage_data, None)
        stored = {key: (getattr(torch, dtype, torch.uint8), shape) for key, dtype, shape, _ in opened.tensors}
        tensors: list[tuple[str, Any]] = []
        targets: list[Any] = []
        try:
            for item in plan.items:
                pickled = item.type == LoadItemType.BYTE_IO
                key = FILES + item.storage_index.fqn + _PICKLED if pickled else item.storage_index.fqn
                dtype, shape = stored.get(key, (torch.uint8, list(item.lengths)))  # The fetch names a key that is missing.
                target = None if pickled else planner.resolve_tensor(item).detach()
                if target is None:
                    tensors.append((key, bytearray(shape[0])))
                else:
                    tensor = target if target.dtype == dtype else torch.empty_like(target, dtype=dtype)
                    tensors.append((key, Slice(tensor, shape, item.storage_offsets)))
                targets.append(target)
            self.version = opened.fetch(tensors, self._timeout)
        finally:
            opened.close()
        for item, (_, got), target in zip(plan.items, tensors, targets, strict=True):
            if target is None:
                planner.load_bytes(item, io.BytesIO(got))
                continue
            if got.tensor is not target:
                target.copy_(got.tensor)
            planner.commit_tensor(item, target)
        return _done(None)

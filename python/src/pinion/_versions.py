"""Published versions, and the slices of which they are made."""

import contextlib
import json
import operator
import struct
import sys
import time
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeAlias

from . import _native
from ._arrays import After, Array
from ._errors import Error, InvalidError, UnknownKeyError

Want: TypeAlias = tuple[str, int, bool, int, bool]

FILES = "__files__/"
"""Keys that start so are no part of the model, and a destination may lack them."""

_ENCODED = "__encoding__/"  # The library's metadata is text. A value that was not has a second entry, under this and its name.


@dataclass(frozen=True, slots=True)
class Slice:
    """A tensor that is a part of a larger one, which has the shape `whole`. It begins at the indexes `start`."""

    tensor: Array
    whole: Sequence[int]
    start: Sequence[int]


class Version(int):
    """A version's number, which also describes it. `moved_bytes` counts what this process has sent or received for it."""

    name: str
    time: datetime
    bytes: int
    moved_bytes: int
    metadata: dict[str, Any]
    tensors: dict[str, Array]
    """The new ones, from a fetch that was given none."""


def described(facts: dict[str, Any]) -> Version:
    version, metadata = Version(facts["version"]), facts.get("metadata", {})
    for name in [name for name in metadata if metadata.get(_ENCODED + name) == "json"]:
        metadata[name] = json.loads(metadata[name])
        del metadata[_ENCODED + name]
    version.name, version.time, version.metadata, version.tensors = facts["name"], datetime.fromisoformat(facts["time"]), metadata, {}
    version.bytes, version.moved_bytes = facts["bytes"], facts["moved_bytes"]
    return version


def encode(metadata: Mapping[str, Any]) -> str:
    if wrong := [name for name in metadata if not isinstance(name, str) or name.startswith(_ENCODED)]:
        raise InvalidError(f"{wrong[0]!r} cannot name metadata", "use other text")
    others = {name: json.dumps(value) for name, value in metadata.items() if not isinstance(value, str)}
    return json.dumps({**metadata, **others, **{_ENCODED + name: "json" for name in others}})


def want(name: str, version: int | None, after: int | None, subset: bool) -> Want:
    number, least = operator.index(1 if version is None else version), operator.index(after or 0)
    if not (0 < number < 2**63 and 0 <= least < 2**63):
        raise InvalidError(f"there is no version {after if version is None else version}", "versions count from 1")
    return name, 0 if version is None else number, after is not None, least, subset


def _unsliced(tensors: Any) -> tuple[list[tuple[str, Array]], list[bytes]]:
    if hasattr(tensors, "shape") or isinstance(tensors, Slice):
        raise TypeError('a version has several tensors, as in {"key": tensor}')
    named, places = [], []
    for key, given in tensors.items() if hasattr(tensors, "keys") else tensors:
        tensor, place = (given.tensor, [*given.whole, *given.start]) if isinstance(given, Slice) else (given, [])
        if hasattr(tensor, "device_mesh"):
            raise InvalidError(
                f"tensor {key!r} is a DTensor", "use pinion.distributed.Writer and Reader, or give its local part as a Slice"
            )
        if isinstance(given, Slice) and not len(given.whole) == len(given.start) == len(tensor.shape):
            raise InvalidError(
                f"the slice of {key!r} has the shape {tuple(tensor.shape)}, and cannot start at {given.start} of {given.whole}"
            )
        named.append((key, tensor))
        places.append(struct.pack(f"{len(place)}q", *place))
    return named, places


def publish(node: int, how: tuple[str, str, int, int, int, str, float], tensors: Any, after: After, timeout: float | None) -> Version:
    return described(json.loads(_native.publish(node, how, *_unsliced(tensors), after, timeout)))


def fetch(node: int, wanted: Want, tensors: Any, timeout: float | None) -> Version:
    return described(json.loads(_native.fetch(node, wanted, *_unsliced(tensors), timeout)))


class Opened:
    """A version that the servers keep until it is closed, or dropped."""

    def __init__(self, node: int, wanted: Want, timeout: float | None) -> None:
        self._node, text = _native.open_version(node, wanted, timeout)
        facts = json.loads(text)
        self.close = weakref.finalize(self, _close, self._node)
        self.version, self._want = described(facts), wanted
        self.tensors: list[tuple[str, str, list[int], int]] = [
            (t["key"], _native.DTYPES[t["dtype"]][0], t["shape"], t["tie"]) for t in facts.get("tensors", [])
        ]

    def fetch(self, tensors: Any, timeout: float | None) -> Version:
        return fetch(self._node, self._want, tensors, timeout)


def _close(node: int) -> None:
    with contextlib.suppress(Error):  # A forked child cannot.
        _native.close(node)


def _new(key: str, dtype: str, shape: list[int]) -> Array:
    if (torch := sys.modules.get("torch")) and hasattr(torch, dtype):
        return torch.empty(shape, dtype=getattr(torch, dtype))
    import numpy

    try:
        return numpy.empty(shape, dtype)
    except TypeError:
        raise InvalidError(f"tensor {key!r} is {dtype}, which NumPy lacks", "import torch or ml_dtypes first") from None


def fetch_new(node: int, wanted: Want, timeout: float | None) -> Version:
    deadline = time.monotonic() + (timeout or 0)

    def left() -> float | None:
        return timeout and max(deadline - time.monotonic(), 0)

    while True:
        with contextlib.closing(Opened(node, wanted, left())) as opened:
            tensors: dict[str, Array] = {}
            for index, (key, dtype, shape, tie) in enumerate(opened.tensors):
                if not key.startswith(FILES):
                    first = opened.tensors[tie][0]
                    tensors[key] = tensors[first] if tie != index and first in tensors else _new(key, dtype, shape)
            try:
                version = opened.fetch(tensors, left())
            except UnknownKeyError:  # A publisher has taken it away, and so there is a newer one.
                continue
            version.tensors = tensors
            return version

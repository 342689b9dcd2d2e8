"""Destinations whose elements do not lie as Pinion needs them: in C order, with no gaps, in this machine's byte order.

A call works on plain copies of those, which are written back when it has succeeded.
"""

import contextlib
import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from ._errors import InvalidError


class Irregular(Exception):  # The extension catches it, and calls `stage`.
    """A destination needs a copy."""


class _View(NamedTuple):
    start: int
    end: int
    place: int
    plain: bool
    folded: bool  # Some of its own elements may share memory.


def _view(index: int, array: Any) -> _View | None:
    """A source has a negative index."""
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch and isinstance(array, torch.Tensor) and array.layout is torch.strided and not array.is_nested:
        start, size, strides = array.data_ptr(), array.element_size(), [s * array.element_size() for s in array.stride()]
        plain = array.is_contiguous() and not array.is_conj() and not array.is_neg()
    elif numpy and isinstance(array, numpy.ndarray) and (index < 0 or array.flags.writeable):
        start, size, strides = array.ctypes.data, array.itemsize, array.strides
        plain = array.flags.c_contiguous and array.dtype.isnative
    else:
        return None
    reach, folded = size, False
    for stride, length in sorted((abs(stride), length) for stride, length in zip(strides, array.shape, strict=True) if length > 1):
        reach, folded = reach + stride * (length - 1), folded or stride < reach
    start += sum(stride * (length - 1) for stride, length in zip(strides, array.shape, strict=True) if stride < 0)
    return _View(start, start + reach * bool(math.prod(array.shape)), index, plain, folded)


def _plain_copy(array: Any) -> Any:
    if hasattr(array, "astype"):
        return array.astype(array.dtype.newbyteorder("="), order="C", subok=False)
    return array.detach().clone(memory_format=sys.modules["torch"].contiguous_format)


def _write(array: Any, values: Any) -> None:
    if hasattr(array, "astype"):
        array[...] = values
        return
    once = tuple(slice(None) if stride else slice(1) for stride in array.stride())  # PyTorch writes no expanded tensor.
    with sys.modules["torch"].inference_mode() if array.is_inference() else contextlib.nullcontext():
        array.detach()[once].copy_(values[once])


def _holds(array: Any, values: Any) -> bool:
    if hasattr(array, "astype"):
        return bool(_plain_copy(array).tobytes() == values.tobytes())
    torch = sys.modules["torch"]
    return bool(torch.equal(*(each.as_strided([each.numel()], [1]).view(torch.uint8) for each in (_plain_copy(array), values))))


def _named(given: Any) -> list[tuple[Any, Any]]:
    items = given.items() if isinstance(given, dict) else given
    return [item if isinstance(item, tuple) and len(item) == 2 else (str(index), item) for index, item in enumerate(items)]


def stage(sources: Any, destinations: Any) -> tuple[list[Any], Callable[[], None]] | None:
    """Give a call's destinations with copies in place of some, and the function that writes those back; or None if it needs no copy.

    A destination that overlaps a source which is copied is copied too. Otherwise a call that failed would change its input unseen.
    """
    named = _named(destinations)
    views = [_view(index, array) for index, (_, array) in enumerate(named)]
    views += [view for _, array in _named(sources) if (view := _view(-1, array)) and not view.plain]
    groups: list[list[_View]] = []  # of those that may share memory
    end = 0
    for view in sorted(filter(None, views)):
        if view.start >= end:
            groups.append([])
        groups[-1].append(view)
        end = max(end, view.end)
    groups = [[view for view in group if view.place >= 0] for group in groups if not all(view.plain for view in group)]
    copies = {view.place: _plain_copy(named[view.place][1]) for group in groups for view in group}
    if not copies:
        return None
    items = [(key, copies.get(index, array)) for index, (key, array) in enumerate(named)]
    for index in copies:  # A tensor of PyTorch's may be given other data meanwhile.
        key, array = named[index]
        named[index] = key, array.detach() if hasattr(array, "detach") else array

    def write_back() -> None:
        for group in filter(None, groups):
            shared = len(group) > 1 or group[0].folded
            arrays = [(*named[view.place], copies[view.place]) for view in group]
            before = [(array, _plain_copy(array)) for _, array, _ in arrays if shared]
            for _, array, values in arrays:
                _write(array, values)
            if wrong := [key for key, array, values in arrays if shared and not _holds(array, values)]:
                for array, values in before:
                    _write(array, values)
                cause = f"the elements of tensor {wrong[0]!r} share memory with others of the call, whose results differ"
                raise InvalidError(cause, "give each its own memory")

    return items, write_back

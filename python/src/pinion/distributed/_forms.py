"""The short forms of a process group's methods, such as `group.broadcast(tensor, 0)`, which PyTorch's own class has as overloads."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch.distributed as dist
from torch.autograd import profiler

_Method: TypeAlias = Callable[..., dist.Work]

_FIELDS = {"root": "rootRank", "op": "reduceOp", "timeout": "timeout"}


def _depth(given: Any) -> int:
    if not isinstance(given, list | tuple):
        return 0
    return 1 + _depth(given[0]) if given else 2


def with_short_forms(options: Any, depths: tuple[int, ...], *names: str) -> Callable[[_Method], _Method]:
    """The method takes tensors in lists of these depths, and then options. The named values may stand for the options.

    PyTorch's profiler shows the call, as it does those of its own class.
    """

    def decorate(method: _Method) -> _Method:
        label = f"pinion:{method.__name__}"

        def profiled(*args: Any) -> dist.Work:
            with profiler.record_function(label):
                return method(*args)

        @functools.wraps(method)
        def call(self: object, *args: Any, **keywords: Any) -> dist.Work:
            run = profiled if profiler._is_profiler_enabled else method
            if args and type(args[-1]) is options:
                return run(self, *args)
            tensors = list(args[: len(depths)])
            for i, depth in enumerate(depths[: len(tensors)]):
                for _ in range(depth - _depth(tensors[i])):
                    tensors[i] = [tensors[i]]
            opts = keywords.pop("opts", None) or options()
            for name, value in {**dict(zip((*names, "timeout"), args[len(depths) :], strict=False)), **keywords}.items():
                if name not in (*names, "timeout"):
                    raise TypeError(f"{method.__name__} takes no keyword {name!r}: give its tensors by position")
                if value is not None:
                    setattr(opts, _FIELDS[name], value)
            return run(self, *tensors, opts)

        return call

    return decorate

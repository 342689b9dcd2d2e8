"""Keeps torch.compile out of the backend. Unlike torch.compiler.disable, this imports no compiler and adds nothing to a call."""

import inspect
from typing import Any, TypeVar

import torch

_Class = TypeVar("_Class", bound=type)
_frames: Any = torch._C._dynamo.eval_frame


def uncompiled(kind: _Class) -> _Class:
    """Have the methods of a class, and all that they call, run as they are written."""
    skip = _frames._FrameAction.SKIP
    for _, method in inspect.getmembers_static(kind, inspect.isfunction):
        _frames.set_code_exec_strategy(method.__code__, _frames._FrameExecStrategy(skip, skip))
        vars(method)["_torchdynamo_disable"] = True
    return kind

"""Pinion as a backend of torch.distributed. It needs no server. `Writer` and `Reader` are for torch.distributed.checkpoint.

torch.distributed.init_process_group("pinion")

PyTorch finds the backend by itself. Importing this module is needed only where TORCH_DEVICE_BACKEND_AUTOLOAD is 0.
"""

from typing import TYPE_CHECKING

from _pinion_torch import register

from ._group import ProcessGroup

if TYPE_CHECKING:
    from ._checkpoint import Reader, Writer

__all__ = ["ProcessGroup", "Reader", "Writer"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import _checkpoint  # Importing PyTorch's checkpoints takes most of a second.

    return getattr(_checkpoint, name)


register()

"""Pinion as a backend of torch.distributed. It needs no server.

torch.distributed.init_process_group("pinion")

PyTorch finds the backend by itself. Importing this module is needed only where TORCH_DEVICE_BACKEND_AUTOLOAD is 0.
"""

from _pinion_torch import register

from ._group import ProcessGroup

__all__ = ["ProcessGroup"]

register()

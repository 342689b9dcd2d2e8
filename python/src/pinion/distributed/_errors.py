"""Pinion's exceptions, in a form that handlers written for PyTorch's own backends catch too."""

import functools

import torch.distributed as dist

from .._errors import Error


@functools.cache
def _backend_class(kind: type[Error]) -> type[Error]:
    def reduce(error: Error) -> object:  # Pickle cannot find this class by its name.
        return backend_error, (kind(error.cause, error.remedy, error.partial, error.quarantined),)

    return type(kind.__name__, (kind, dist.DistBackendError), {"__module__": "pinion", "__reduce__": reduce})


def backend_error(error: Error) -> Error:
    """Give the same error as one that is also a DistBackendError, and so a RuntimeError."""
    if isinstance(error, dist.DistBackendError):
        return error
    kind: type = type(error)
    return _backend_class(kind)(error.cause, error.remedy, error.partial, error.quarantined)

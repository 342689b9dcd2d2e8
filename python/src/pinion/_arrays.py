"""Between Pinion and the array libraries. None is imported until the caller asks for its arrays."""

import functools
import operator
import os
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, overload

from . import _errors, _native
from ._errors import InvalidError
from ._native import Tensor
from ._staging import Irregular, stage

if TYPE_CHECKING:
    import numpy.typing as npt
    import torch

Array: TypeAlias = Any
"""A NumPy array, a PyTorch tensor, a `Tensor`, or anything with DLPack or the buffer protocol."""

After: TypeAlias = Any
"""What tensors on a GPU wait for: a CUDA stream or event, False for nothing, or None for the current stream."""

Shape: TypeAlias = int | Sequence[int]

_NUMBERS = {name: number for number, (name, _) in enumerate(_native.DTYPES) if name}
_AFTER_STREAM, _AFTER_EVENT, _NOW = range(3)
_DLPACK_GPUS = (2, 13)


def _number(dtype: object, whose: str) -> int:
    name = str(dtype).removeprefix("torch.")
    if name not in _NUMBERS:
        raise InvalidError(f"{whose} has the type {name}, which Pinion lacks", f"use one of {', '.join(_NUMBERS)}")
    return _NUMBERS[name]


def _adapt_torch(torch: Any, key: str, tensor: Any, writes: bool, after: After) -> tuple[object, ...]:
    if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_quantized or tensor.is_nested:
        raise InvalidError(f"tensor {key!r} is not a dense tensor with data", "convert it to one")
    if hasattr(tensor, "trigger_wait"):  # It is the result of a functional collective, which only wraps a tensor.
        tensor = tensor.trigger_wait()
    tensor = tensor.detach()  # This keeps its storage, even if the caller's is given other data.
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        if tensor.is_cuda and after is not None:
            raise InvalidError(
                f"tensor {key!r} is strided, and its copy on the current stream would not obey after=",
                "make it contiguous first",
            )
        if writes:
            raise Irregular
        tensor = tensor.resolve_conj().resolve_neg().contiguous()
    written = [functools.partial(torch.autograd.graph.increment_version, tensor)] if writes and not tensor.is_inference() else []
    if tensor.dtype is torch.complex32:  # It is stored as pairs of float16.
        tensor = torch.view_as_real(tensor)
    try:
        return torch.utils.dlpack.to_dlpack(tensor), 0, *written
    except (BufferError, RuntimeError):  # PyTorch's DLPack has not always had every type.
        number = _number(tensor.dtype, f"tensor {key!r}")
        alike = getattr(torch, f"int{8 * tensor.element_size()}")
        return torch.utils.dlpack.to_dlpack(tensor.view(alike)), number, *written


def _adapt_numpy(key: str, array: Any, writes: bool) -> tuple[object, int]:
    number = _number(array.dtype.name, f"tensor {key!r}")
    if _native.DTYPES[number][1] < 8:
        raise InvalidError(f"tensor {key!r} has a byte for each {array.dtype.name}", "view it as uint8")
    if writes and not array.flags.writeable:
        raise InvalidError(f"tensor {key!r} is a destination, and it is read-only", "give a writable tensor, such as a copy of it")
    if writes and not (array.flags.c_contiguous and array.dtype.isnative):
        raise Irregular
    array = array.astype(array.dtype.newbyteorder("="), order="C", copy=False)
    return array if array.itemsize > 8 else array.view(f"u{array.itemsize}"), number


def _adapt_dlpack(tensor: Any, after: After) -> object:
    options = {}
    if tensor.__dlpack_device__()[0] in _DLPACK_GPUS:
        # Its library makes the default stream, which is 1, wait for the tensor.
        options["stream"] = 1 if after is None else -1
    try:
        return tensor.__dlpack__(max_version=(1, 1), **options)
    except TypeError:
        return tensor.__dlpack__(**options)


def adapt(key: str, array: Array, writes: bool, after: After) -> tuple[object, ...]:
    """Give a buffer or a capsule for what is no plain buffer, and its type's number if that differs. For a destination of
    PyTorch's, also give the function that tells autograd of the change.
    """
    torch = sys.modules.get("torch")
    if torch and isinstance(array, torch.Tensor):
        return _adapt_torch(torch, key, array, writes, after)
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(array, numpy.ndarray | numpy.generic):
        return _adapt_numpy(key, numpy.asarray(array), writes)
    if hasattr(array, "__dlpack__"):
        return _adapt_dlpack(array, after), 0
    raise TypeError(f"tensor {key!r} is a {type(array).__name__}, and not contiguous numbers with DLPack or the buffer protocol")


def when(array: Array, after: After) -> tuple[int, int] | None:
    """Say when a tensor on a GPU is ready. None leaves it to the stream that it was last lent to."""
    if after is False:
        return _NOW, 0
    if after is None:
        torch = sys.modules.get("torch")
        if torch and isinstance(array, torch.Tensor):
            return _AFTER_STREAM, torch.cuda.current_stream(array.device).cuda_stream
        return None
    if hasattr(after, "cuda_event"):
        # PyTorch makes an event when it is first recorded.
        return (_AFTER_EVENT, after.cuda_event) if after.cuda_event else (_NOW, 0)
    if hasattr(after, "__cuda_stream__"):
        return _AFTER_STREAM, after.__cuda_stream__()[1]
    stream = getattr(after, "cuda_stream", after)
    if type(stream) is not int or stream < 0:
        raise TypeError(f"after= takes a CUDA stream, its address, a PyTorch event, False or None, and not {after!r}")
    return _AFTER_STREAM, stream


def to_numpy(tensor: Tensor) -> "npt.NDArray[Any]":
    import numpy

    if tensor.gpu is not None:
        raise InvalidError(f"NumPy cannot reach a tensor on GPU {tensor.gpu}", "use its torch(), or pinion.copy")
    try:
        return numpy.ndarray(tensor.shape, tensor.dtype, tensor)
    except TypeError:
        raise InvalidError(f"NumPy has no type {tensor.dtype}", "use the tensor's torch(), or import ml_dtypes") from None


@functools.cache
def _torch_importer() -> Callable[[object], "torch.Tensor"]:
    import torch

    # The public function only adds a microsecond of checks.
    return getattr(torch._C, "_from_dlpack", torch.utils.dlpack.from_dlpack)


def _lend_to_torch(tensor: Tensor) -> "torch.Tensor":
    take = _torch_importer()
    if tensor.gpu is None:
        return take(tensor.__dlpack__())
    return take(tensor.__dlpack__(stream=sys.modules["torch"].cuda.current_stream(tensor.gpu).cuda_stream))


def to_torch(tensor: Tensor) -> "torch.Tensor":
    try:
        return _lend_to_torch(tensor)
    except (BufferError, RuntimeError):
        dtype = getattr(sys.modules["torch"], tensor.dtype, None)
        if dtype is None:
            raise InvalidError(f"this PyTorch has no type {tensor.dtype}") from None
        return _lend_to_torch(_native.view("", tensor, 0, 1)).view(dtype).view(tensor.shape)


def alloc(shape: Shape, dtype: str = "float32", *, gpu: int | None = None) -> Tensor:
    """Give a `Tensor` in pool memory, on the host or a GPU. Its elements are not set."""
    lengths = tuple(shape) if isinstance(shape, Sequence) else (operator.index(shape),)
    if gpu is not None and gpu < 0:
        raise InvalidError(f"there is no GPU {gpu}", "give None for the host")
    return _native.empty(lengths, _number(dtype, "the tensor"), -1 if gpu is None else gpu)


@overload
def empty(shape: Shape, dtype: "torch.dtype", *, gpu: int | None = None) -> "torch.Tensor": ...
@overload
def empty(shape: Shape, dtype: "npt.DTypeLike" = "float32") -> "npt.NDArray[Any]": ...
def empty(shape: Shape, dtype: Any = "float32", *, gpu: int | None = None) -> Any:
    """Give an array in pool memory, which is the fastest to move. Its elements are not set.

    It is a PyTorch tensor if the type is PyTorch's, and otherwise a NumPy array.
    """
    if type(dtype).__module__ == "torch":
        return alloc(shape, str(dtype), gpu=gpu).torch()
    import numpy

    return alloc(shape, dtype if dtype in _NUMBERS else numpy.dtype(dtype).name, gpu=gpu).numpy()


def copy(dst: Array, src: Array) -> None:
    """Copy the bytes of one tensor to another of the same size, on the host or on GPUs. It waits for no stream."""
    _native.copy({"dst": dst}, {"src": src})


_native.setup(_errors.make, adapt, when, to_numpy, to_torch, Irregular, stage)
os.register_at_fork(
    before=_native.before_fork, after_in_parent=lambda: _native.after_fork(False), after_in_child=lambda: _native.after_fork(True)
)

"""Tables, and the optimisers that servers apply."""

import array
import contextlib
import math
import operator
import sys
from dataclasses import dataclass
from typing import Literal, TypeAlias

from ._arrays import Array
from ._errors import InvalidError, LimitError
from ._native import MAX_IDS

Init: TypeAlias = Literal["zeros", "uniform", "normal"]
INITS: tuple[Init, ...] = ("zeros", "uniform", "normal")

_Rule: TypeAlias = tuple[int, float, float, float, float, float, float]


@dataclass(frozen=True, slots=True)
class Table:
    """Rows of float32, each under a 64-bit id. The table and each row are stored when they are first written.

    A new row depends on nothing but this description and its id. It is uniform between
    -`scale` and `scale`, or normal with that deviation. Every call must give the same description.
    """

    key: str
    width: int
    init: Init = "zeros"
    scale: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        if self.init not in INITS:
            raise InvalidError(f"a table cannot start from {self.init!r}", f"give one of {', '.join(INITS)}")
        if self.init == "zeros":  # Neither has a bearing, so tables that differ in them are equal.
            object.__setattr__(self, "scale", 1.0)
            object.__setattr__(self, "seed", 0)

    def _fields(self) -> tuple[str, int, int, float, int]:
        return self.key, self.width, INITS.index(self.init), self.scale, self.seed


@dataclass(slots=True)
class SGD:
    """As `torch.optim.SGD`. An optimiser travels with each call, so its fields may be changed between them."""

    lr: float
    momentum: float = 0.0
    weight_decay: float = 0.0

    def _rule(self) -> _Rule:
        return 0, self.lr, self.weight_decay, self.momentum, 0.0, 0.0, 0.0


@dataclass(slots=True)
class Adagrad:
    """As `torch.optim.Adagrad`."""

    lr: float = 0.01
    weight_decay: float = 0.0
    eps: float = 1e-10

    def _rule(self) -> _Rule:
        return 1, self.lr, self.weight_decay, 0.0, 0.0, 0.0, self.eps


@dataclass(slots=True)
class Adam:
    """As `torch.optim.Adam`, and on a table as `torch.optim.SparseAdam`."""

    lr: float = 0.001
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0

    def _rule(self) -> _Rule:
        return 2, self.lr, self.weight_decay, 0.0, *self.betas, self.eps


Optimizer: TypeAlias = SGD | Adagrad | Adam


def as_ids(ids: Array) -> Array:
    """Give Python's integers and narrower ones as 64-bit. A negative id is the same as that plus 2**64."""
    count = (
        len(ids[: MAX_IDS + 1]) if isinstance(ids, range) else math.prod(ids.shape) if hasattr(ids, "shape") else operator.length_hint(ids)
    )
    if count > MAX_IDS:
        raise LimitError(f"a call has more ids than the limit of {MAX_IDS}", "split it")
    if isinstance(ids, list | tuple | range):
        with contextlib.suppress(OverflowError):
            return array.array("q", ids)
        if not all(-(1 << 63) <= value < 1 << 64 for value in ids):
            raise InvalidError("an id does not fit 64 bits")
        return array.array("Q", [operator.index(value) % (1 << 64) for value in ids])
    if getattr(ids, "itemsize", 8) < 8 and "int" in str(getattr(ids, "dtype", "")):
        return ids.long() if hasattr(ids, "long") else ids.astype("int64")
    return ids


def rows_for(ids: Array, width: int) -> Array:
    shape = (*(ids.shape if hasattr(ids, "shape") else (len(ids),)), max(width, 0))
    torch = sys.modules.get("torch")
    if torch and isinstance(ids, torch.Tensor):
        return torch.empty(shape, dtype=torch.float32, device="cpu")
    import numpy

    return numpy.empty(shape, numpy.float32)

"""Tables, and the optimisers that servers apply."""

import array
import contextlib
import math
import operator
import sys
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from ._arrays import Array
from ._errors import InvalidError, LimitError
from ._native import DTYPES, MAX_IDS

Init: TypeAlias = Literal["zeros", "uniform", "normal"]
INITS: tuple[Init, ...] = ("zeros", "uniform", "normal")
_TYPES = {name: code for code, (name, _) in enumerate(DTYPES) if name in ("float32", "bfloat16", "float16")}

_Rule: TypeAlias = tuple[int, float, float, float, float, float, float, float, float, float]


@dataclass(frozen=True, slots=True)
class Table:
    """Rows, each under a 64-bit id. The table and each row are stored when they are first written.

    A new row depends on nothing but this description and its id. It is uniform between
    -`scale` and `scale`, or normal with that deviation. Every call must give the same description, up to `dtype`.
    That is the type of the stored values: float32, bfloat16 or float16. Calls take and give float32.

    The rest is taken from each write, and is no part of a comparison. Beyond `max_rows`, the rows that were written longest ago go.
    A row goes `expire_after` seconds after its last write. An id gets a row only at its add or step number `admit_after`.
    """

    key: str
    width: int
    init: Init = "zeros"
    scale: float = 1.0
    seed: int = 0
    _: KW_ONLY
    dtype: Any = "float32"
    max_rows: int | None = field(default=None, compare=False)
    expire_after: float | None = field(default=None, compare=False)
    admit_after: int | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if self.init not in INITS:
            raise InvalidError(f"a table cannot start from {self.init!r}", f"give one of {', '.join(INITS)}")
        object.__setattr__(self, "dtype", getattr(self.dtype, "__name__", str(self.dtype)).removeprefix("torch."))
        if self.dtype not in _TYPES:
            raise InvalidError(f"a table cannot have rows of {self.dtype}", f"give one of {', '.join(_TYPES)}")
        for name, most in ("max_rows", 2**62), ("expire_after", 2**32), ("admit_after", 2**20):
            if (value := getattr(self, name)) is not None and not (0 < value <= most and (name == "expire_after" or value == int(value))):
                raise InvalidError(f"a table cannot have {name}={value!r}", f"give a number above 0 and up to {most}, or None")
        if self.init == "zeros":  # Neither has a bearing, so tables that differ in them are equal.
            object.__setattr__(self, "scale", 1.0)
            object.__setattr__(self, "seed", 0)

    def _fields(self) -> tuple[str, int, int, float, int, int, int, int, int]:
        policy = int(self.max_rows or 0), math.ceil((self.expire_after or 0) * 1e9), int(self.admit_after or 0)
        return self.key, self.width, INITS.index(self.init), self.scale, self.seed, _TYPES[self.dtype], *policy


def listed(t: dict[str, Any]) -> Table:
    return Table(
        *(t["key"], t["width"], INITS[t["init"]], t["scale"], t["seed"]),
        dtype=DTYPES[t["dtype"]][0] if t["dtype"] else "float32",
        max_rows=t["max_rows"] or None,
        expire_after=t["expire_after_ns"] / 1e9 or None,
        admit_after=t["admit_after"] or None,
    )


class RowBatch(NamedTuple):
    """A page of a table's changes, in NumPy arrays. A copy of the table keeps up by taking each one's fields in order."""

    reset: bool
    """The whole table follows, so a copy drops what it has."""
    gone: Array
    ids: Array
    rows: Array
    cursor: str
    """Where to go on, in any process. That of the last batch leads to the changes since the first."""


@dataclass(slots=True)
class SGD:
    """As `torch.optim.SGD`. An optimiser travels with each call, so its fields may be changed between them."""

    lr: float
    momentum: float = 0.0
    weight_decay: float = 0.0

    def _rule(self) -> _Rule:
        return 0, self.lr, self.weight_decay, self.momentum, 0, 0, 0, 0, 0, 0


@dataclass(slots=True)
class Adagrad:
    """As `torch.optim.Adagrad`."""

    lr: float = 0.01
    weight_decay: float = 0.0
    eps: float = 1e-10

    def _rule(self) -> _Rule:
        return 1, self.lr, self.weight_decay, 0, 0, 0, self.eps, 0, 0, 0


@dataclass(slots=True)
class RowWiseAdagrad(Adagrad):
    """For tables. It keeps one sum for each row, of the means of its squared gradients."""

    def _rule(self) -> _Rule:
        return 4, self.lr, self.weight_decay, 0, 0, 0, self.eps, 0, 0, 0


@dataclass(slots=True)
class Adam:
    """As `torch.optim.Adam`, and on a table as `torch.optim.SparseAdam`."""

    lr: float = 0.001
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0

    def _rule(self) -> _Rule:
        return 2, self.lr, self.weight_decay, 0, *self.betas, self.eps, 0, 0, 0


@dataclass(slots=True)
class AdamW(Adam):
    """As `torch.optim.AdamW`."""

    weight_decay: float = 0.01

    def _rule(self) -> _Rule:
        return 3, self.lr, self.weight_decay, 0, *self.betas, self.eps, 0, 0, 0


@dataclass(slots=True)
class FTRL:
    """FTRL-Proximal as McMahan and others give it, whose alpha is `lr`."""

    lr: float = 0.1
    beta: float = 1.0
    l1: float = 0.0
    l2: float = 0.0

    def _rule(self) -> _Rule:
        return 5, self.lr, 0, 0, 0, 0, 0, self.l1, self.l2, self.beta


Optimizer: TypeAlias = SGD | Adagrad | Adam | FTRL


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

"""PyTorch embedding modules whose rows live on the servers."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self

import torch

from . import _steps
from ._client import Client
from ._errors import InvalidError
from ._gradient import PROXY_SIZE, Gradient
from ._lookups import Lookup, Lookups, Wanted, flat
from ._steps import Step, load
from ._table import Optimizer, Table

__all__ = ["Embedding", "EmbeddingBag", "EmbeddingCollection", "load"]

# So many steps in a row whose gradient has been dropped are taken for a mistake.
_DROPS = 3


class _Rows(torch.nn.Module):
    """What the modules on one table have in common."""

    def __init__(
        self, client: Client, table: Table, optimizer: Optimizer | None = None, *, padding_idx: int | None = None, sync: Any = False
    ) -> None:
        super().__init__()
        self.client = client
        self.table = table
        self.padding_idx = padding_idx
        self.sync = sync
        self.proxy = torch.nn.Parameter(torch.zeros(PROXY_SIZE, dtype=torch.float32))
        self.optimizer = optimizer
        self._dtype = torch.get_default_dtype()
        self._gradient = Gradient()
        self._lookups = Lookups()

    @property
    def optimizer(self) -> Optimizer | None:
        return self._optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer | None) -> None:
        if optimizer is None or getattr(self, "_optimizer", None) is None:
            self.proxy.requires_grad_(optimizer is not None)
        self._optimizer = optimizer

    @property
    def _padding(self) -> int | None:
        return None if self.padding_idx is None else (self.padding_idx + 2**63) % 2**64 - 2**63

    def _look_up(self, wanted: Wanted, padding: int | None = None) -> torch.Tensor:
        if self.proxy.requires_grad and torch.is_grad_enabled():
            self._gradient.look_up(self)
        rows: torch.Tensor = Lookup.apply(self.proxy, self, wanted, padding)  # type: ignore[no-untyped-call]
        return rows

    def _result(self, rows: torch.Tensor, device: torch.device) -> torch.Tensor:
        return rows.to(
            device, self._dtype if self.proxy.dtype is torch.float32 else self.proxy.dtype
        )  # A sharded model may have cast that.

    def _take(self) -> Step:
        taken = self._gradient.take(self.proxy)
        self._lookups.steps += 1
        if self._gradient.drops >= _DROPS:
            self._gradient.drops = 0
            warnings.warn(f"table {self.table.key!r} is not being trained: call its step before zero_grad", RuntimeWarning, stacklevel=4)
        if taken is None or self.optimizer is None:
            nothing = torch.empty(0, self.table.width, dtype=torch.float32, device="cpu")
            return Step(self.table, self.optimizer, torch.empty(0, dtype=torch.int64, device="cpu"), nothing, taken=False)
        return Step(self.table, self.optimizer, *taken)

    def step(self, *, save: Mapping[str, Any] | None = None) -> None:
        """Have the servers apply the gradients since the last step, as one. If any is not finite, none is applied.

        The values of `save` are stored under its keys in the same commit, as `torch.save` writes them. `load` gives them back.
        """
        _step([self], save)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients since the last step."""
        super().zero_grad(set_to_none)
        self._gradient.clear()

    @property
    def param_groups(self) -> list[dict[str, list[torch.Tensor]]]:
        """This lets a `GradScaler` take the module for an optimiser."""
        proxy: torch.Tensor = self.proxy
        if proxy.grad is None:  # A scaler refuses an optimiser that has no gradient.
            proxy = torch.zeros_like(proxy)
            proxy.grad = torch.zeros_like(proxy)
        return [{"params": [proxy]}]

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Give results the type that a weight would get. The proxy stays float32, in which a scaled norm fits."""
        like = fn(torch.empty(0, dtype=self._dtype, device=self.proxy.device))
        self._dtype = like.dtype
        super()._apply(lambda t: torch.zeros_like(t, device=like.device) if t.is_meta else t.to(like.device), recurse)  # type: ignore[no-untyped-call]
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        del destination[f"{prefix}proxy"]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        proxy = torch.zeros_like(self.proxy, device="cpu") if self.proxy.is_meta else self.proxy
        super()._load_from_state_dict({**state_dict, f"{prefix}proxy": proxy}, prefix, *rest)

    def extra_repr(self) -> str:
        return f"{self.table}, {self.optimizer}"


def _step(modules: Sequence[_Rows], save: Mapping[str, Any] | None) -> None:
    first = modules[0]
    if any(each.client._node != first.client._node or each.sync is not first.sync for each in modules):
        raise InvalidError("the modules of a collection have different clients, or differ in sync", "give all the same")
    steps = list(map(_Rows._take, modules))
    if first.sync is False or first.sync is None or not torch.distributed.is_initialized():
        _steps.alone(first.client, steps, save or {})
    else:
        _steps.together(first.client, steps, save or {}, None if first.sync is True else first.sync, first.proxy.device)


class Embedding(_Rows):
    """Looks ids up in a table, as `torch.nn.Embedding(sparse=True)` does. Call `step` where you call your optimiser's.

    The result lies on the device of the ids. Without an optimiser the table is only read. `padding_idx` gives zeros, and is not trained.
    With `sync`, which is True or a process group, all ranks call `step` together, and it is one step on the mean of their gradients.
    Its one parameter, `proxy`, stands for the rows when gradients are dropped, scaled or clipped. It is not in `state_dict`.
    """

    def prefetch(self, ids: torch.Tensor) -> None:
        """Start to read the rows for a later forward pass with the same arguments. They then lack at most one of this module's steps."""
        self._lookups.start(self.client, self.table, Wanted(flat(ids)))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        rows = self._look_up(Wanted(flat(ids)), self._padding)
        return self._result(rows.view(*ids.shape, rows.shape[1]), ids.device)


class EmbeddingBag(_Rows):
    """As `Embedding`, for `torch.nn.EmbeddingBag`. The ids are 2-D, or 1-D with the offsets at which the bags start."""

    def __init__(
        self,
        client: Client,
        table: Table,
        optimizer: Optimizer | None = None,
        mode: Literal["sum", "mean", "max"] = "mean",
        *,
        padding_idx: int | None = None,
        include_last_offset: bool = False,
        sync: Any = False,
    ) -> None:
        if mode not in ("sum", "mean", "max"):
            raise InvalidError(f"a bag cannot have the mode {mode!r}", "give sum, mean or max")
        super().__init__(client, table, optimizer, padding_idx=padding_idx, sync=sync)
        self.mode = mode
        self.include_last_offset = include_last_offset

    def _bags(
        self, given: torch.Tensor, offsets: torch.Tensor | None, weights: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        """Give the ids without padding, the edges of their bags, and their weights."""
        ids = flat(given.values() if given.is_nested else given)
        if given.is_nested:
            given, edges, weights = given.values(), flat(given.offsets()), None if weights is None else weights.values()  # type: ignore[attr-defined]
        elif given.dim() == 2 and offsets is None:
            edges = torch.arange(len(given) + 1, device="cpu") * given.shape[1]
        elif given.dim() == 1 and offsets is not None and offsets.dim() == 1:
            edges = flat(offsets, "offsets")
            edges = edges if self.include_last_offset else torch.cat([edges, edges.new_tensor([len(given)])])
        else:
            raise InvalidError(f"the ids of bags have the shape {tuple(given.shape)}", "give 2-D ids alone, or 1-D ids with 1-D offsets")
        if not len(edges) or edges[0] != 0 or edges[-1] != len(ids) or (edges.diff() < 0).any():
            raise InvalidError(
                f"the offsets must rise from 0 to at most the {len(ids)} ids", "with include_last_offset, end with their count"
            )
        if weights is not None and (self.mode != "sum" or weights.shape != given.shape):
            raise InvalidError(
                f"per_sample_weights of the shape {tuple(weights.shape)} do not fit ids of {tuple(given.shape)} in the mode {self.mode}",
                "give a weight for each id, in the mode sum",
            )
        weights = None if weights is None else weights.to("cpu", torch.float32, copy=True).reshape(-1)
        if self._padding is None:
            return ids, edges, weights
        kept = ids != self._padding
        return ids[kept], torch.cat([ids.new_zeros(1), kept.cumsum(0)])[edges], None if weights is None else weights[kept]

    def _wanted(self, ids: torch.Tensor, edges: torch.Tensor, weights: torch.Tensor | None) -> Wanted:
        """A maximum, and the gradient of weights, need each row."""
        return Wanted(ids) if self.mode == "max" or (weights is not None and weights.requires_grad) else Wanted(ids, edges[:-1], weights)

    def prefetch(self, input: torch.Tensor, offsets: torch.Tensor | None = None, per_sample_weights: torch.Tensor | None = None) -> None:
        """As that of an `Embedding`."""
        self._lookups.start(self.client, self.table, self._wanted(*self._bags(input, offsets, per_sample_weights)))

    def forward(
        self, input: torch.Tensor, offsets: torch.Tensor | None = None, per_sample_weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        ids, edges, weights = self._bags(input, offsets, per_sample_weights)
        wanted = self._wanted(ids, edges, weights)
        rows = self._look_up(wanted)
        if wanted.offsets is None:
            places = torch.arange(len(ids), device="cpu")
            rows = torch.nn.functional.embedding_bag(places, rows, edges[:-1], mode=self.mode, per_sample_weights=weights)
        elif self.mode == "mean":
            rows = rows / edges.diff().clamp(min=1)[:, None]
        return self._result(rows, input.device)


class EmbeddingCollection(torch.nn.ModuleDict):
    """Embeddings and bags by name, which are looked up side by side and stepped in one commit.

    A call takes the argument of each that is to be looked up, or a tuple of several, and gives the results by name.
    """

    def prefetch(self, inputs: Mapping[str, Any]) -> None:
        for name, given in inputs.items():
            self._rows(name).prefetch(*_arguments(given))

    def forward(self, inputs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        self.prefetch(inputs)
        return {name: self[name](*_arguments(given)) for name, given in inputs.items()}

    def step(self, *, save: Mapping[str, Any] | None = None) -> None:
        """As that of an `Embedding`. A module that has several names takes one step."""
        if self:
            _step(list(dict.fromkeys(map(self._rows, self))), save)

    def _rows(self, name: str) -> Embedding | EmbeddingBag:
        module = self._modules.get(name)
        if not isinstance(module, Embedding | EmbeddingBag):
            raise InvalidError(f"the collection has no pinion.nn.Embedding or EmbeddingBag named {name!r}")
        return module


def _arguments(given: Any) -> Sequence[Any]:
    return given if isinstance(given, tuple | list) else [given]

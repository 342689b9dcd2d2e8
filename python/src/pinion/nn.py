"""A PyTorch embedding module whose rows live on the servers."""

import warnings
from collections.abc import Callable
from typing import Any, Self

import torch

from ._client import Client
from ._errors import InvalidError
from ._gradient import PROXY_SIZE, Gradient
from ._table import Optimizer, Table, as_ids

__all__ = ["Embedding"]

# So many steps in a row whose gradient has been dropped are taken for a mistake.
_DROPS = 3


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, proxy: torch.Tensor, module: "Embedding", ids: torch.Tensor) -> torch.Tensor:
        flat = as_ids(ids).to("cpu", copy=True, memory_format=torch.contiguous_format)
        rows: torch.Tensor = module.client.pull_rows(module.table, flat)
        context.lookup = proxy, module._gradient, flat.view(-1).view(torch.int64)
        return rows.to(ids.device, module._dtype if proxy.dtype is torch.float32 else proxy.dtype)  # A sharded model may have cast that.

    @staticmethod
    def backward(context: Any, rows: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        proxy, gradient, ids = context.lookup
        return gradient.arrive(proxy, ids, rows.reshape(len(ids), rows.shape[-1])), None, None


class Embedding(torch.nn.Module):
    """Looks ids up in a table, as `torch.nn.Embedding(sparse=True)` does. Call `step` where you call your optimiser's.

    The result lies on the device of the ids. Without an optimiser the table is only read.
    Its one parameter, `proxy`, stands for the rows when gradients are dropped, scaled or clipped. It is not in `state_dict`.
    """

    def __init__(self, client: Client, table: Table, optimizer: Optimizer | None = None) -> None:
        super().__init__()
        self.client = client
        self.table = table
        self.proxy = torch.nn.Parameter(torch.zeros(PROXY_SIZE, dtype=torch.float32))
        self.optimizer = optimizer
        self._dtype = torch.get_default_dtype()
        self._gradient = Gradient()

    @property
    def optimizer(self) -> Optimizer | None:
        return self._optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer | None) -> None:
        if optimizer is None or getattr(self, "_optimizer", None) is None:
            self.proxy.requires_grad_(optimizer is not None)
        self._optimizer = optimizer

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        if torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
            raise InvalidError(
                "a pinion.nn.Embedding cannot be traced: the trace would keep these rows for all ids", "trace the other modules"
            )
        if self.proxy.requires_grad and torch.is_grad_enabled():
            self._gradient.look_up(self)
        rows: torch.Tensor = _Lookup.apply(self.proxy, self, ids)  # type: ignore[no-untyped-call]
        return rows

    def step(self) -> None:
        """Have the servers apply the gradients since the last step, as one. If any is not finite, none is applied."""
        taken = self._gradient.take(self.proxy)
        if self._gradient.drops >= _DROPS:
            self._gradient.drops = 0
            warnings.warn(f"table {self.table.key!r} is not being trained: call its step before zero_grad", RuntimeWarning, stacklevel=2)
        if taken is None or self.optimizer is None:
            return
        ids, rows, scaled = taken
        if rows.isfinite().all():
            self.client.step_rows(self.table, self.optimizer, ids, rows)
        elif not scaled:  # A scaler expects that now and then.
            warnings.warn(f"table {self.table.key!r} skips a step, because its gradient is not finite", RuntimeWarning, stacklevel=2)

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

"""The gradient of an embedding whose rows are no parameter, and how it follows what PyTorch does to parameters' gradients.

Parent modules, optimisers, gradient clipping and GradScaler see nothing but parameters. So the embedding has a small
one, the proxy, whose gradient has the norm of the rows' and is finite if theirs is. When the proxy's gradient is
dropped or scaled, so is theirs.
"""

import functools
import math
import weakref
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ._errors import InvalidError

# The proxy's gradient is the norm in two unequal parts, whose ratio shows any change other than scaling, and then this.
# Being the same on every worker, it shows the factor even after the workers have averaged their gradients.
_UNIT = 2.0**-40
PROXY_SIZE = 3


class _Scaling(NamedTuple):
    backward_pass: int
    scaler: Any
    scale: torch.Tensor

    def overflowed(self) -> bool:
        """Say whether the scaler has found an overflow since, before its `update` or by it."""
        found = (flag for state in self.scaler._per_optimizer_states.values() for flag in state["found_inf_per_device"].values())
        return any(flag.item() for flag in found) or bool(self.scaler.get_scale() < self.scale.item())


def _backward_pass() -> int:
    return torch._C._current_graph_task_id()


def _values(proxy: torch.Tensor) -> list[float]:
    gradient: Any = proxy.grad
    if gradient is None:
        return []
    values: list[float] = (gradient.full_tensor() if hasattr(gradient, "full_tensor") else gradient).tolist()  # It may be sharded.
    return values


class Gradient:
    """What backward passes have left for the next step: each id once, and its row's gradient."""

    def __init__(self) -> None:
        self._arrived: list[tuple[int, torch.Tensor, torch.Tensor]] = []  # by backward pass, which need not accumulate them
        self._hooked: torch.Tensor | None = None
        self._backward: _Scaling | None = None  # the last pass that a scaler has scaled
        self._stamp: list[float] = []  # the proxy's gradient, when the rows' was last made to match it
        self.module: weakref.ref[Any] | None = None
        self.clear()
        _gradients.add(self)

    def __reduce__(self) -> tuple[type["Gradient"], tuple[()]]:
        return Gradient, ()  # The copy of a parameter has no gradient either.

    def clear(self) -> None:
        self._ids, self._rows = torch.empty(0, dtype=torch.int64, device="cpu"), torch.empty(0, device="cpu")
        self._pending = False
        self._scaling: _Scaling | None = None
        self._changed = False  # since the backward pass, and so it has been unscaled
        self._stepped = False  # An optimiser has stepped the proxy, and what has happened to that since does not count for this step.

    def watch(self, proxy: torch.Tensor) -> None:
        if self._hooked is not proxy:
            self._hooked, this = proxy, weakref.proxy(self)
            proxy.register_post_accumulate_grad_hook(lambda leaf: this._accumulate(leaf))  # type: ignore[no-untyped-call]

    def arrive(self, proxy: torch.Tensor, ids: torch.Tensor, rows: torch.Tensor) -> None:
        """Take one lookup's gradient, during a backward pass."""
        self._arrived = [each for each in self._arrived if each[0] == _backward_pass()]
        self._arrived.append((_backward_pass(), ids, rows.detach().to("cpu", torch.float32)))
        self.follow(proxy, again=True)

    def _accumulate(self, proxy: torch.Tensor) -> None:
        parts = [(ids, rows) for number, ids, rows in self._arrived if number == _backward_pass()]
        if not parts or proxy.grad is None:
            return
        ids, rows = (torch.cat(each) for each in zip((self._ids, self._rows), *parts, strict=True))
        self._ids, places = torch.unique(ids, return_inverse=True)
        self._rows = rows.new_zeros(len(self._ids), rows.shape[1]).index_add_(0, places, rows)
        self._arrived, self._pending, self._changed, self._stepped = [], True, False, False
        self._scaling = self._backward if self._backward and self._backward.backward_pass == _backward_pass() else None
        norm = torch.linalg.vector_norm(self._rows, dtype=torch.float64).item()
        proxy.grad.detach().copy_(torch.tensor([0.6 * norm, 0.8 * norm, _UNIT], dtype=torch.float64, device="cpu"))
        self._stamp = _values(proxy)
        # DistributedDataParallel averages it in a callback, which is queued later than this one and runs before the second.
        later = torch.autograd.Variable._execution_engine.queue_callback
        later(lambda: later(self._restamp))

    def _restamp(self) -> None:
        if self.module and (module := self.module()):
            self._stamp = _values(module.proxy) or self._stamp

    def follow(self, proxy: torch.Tensor, *, again: bool = False) -> None:
        """Do to the rows' gradient what has been done to the proxy's. `again` is for the start of another backward pass."""
        if not self._pending or (self._stepped and not again):
            return
        now, before = _values(proxy), self._stamp
        if not now or (any(before) and not any(now)):
            self.clear()
        elif not all(map(math.isfinite, now + before)):  # Under DistributedDataParallel that may be another worker's.
            self._rows.fill_(math.nan)
        elif now != before and any(before) and not self._stepped:
            if not math.isclose(now[0] * before[1], now[1] * before[0], rel_tol=0.02):
                raise InvalidError(
                    "the gradient of a pinion.nn.Embedding was changed other than by scaling it",
                    "clip it by its norm, or leave its parameter out",
                )
            factor = now[2] / before[2] if before[2] else now[1] / before[1]
            if factor > 1 and not math.isclose(now[1], factor * before[1], rel_tol=1e-6):
                factor = 1  # It was summed over the workers, each of which takes a step of its own.
            self._rows *= factor
            self._stamp, self._changed = now, True

    def unscaled(self, proxy: torch.Tensor) -> bool:
        self.follow(proxy)
        return self._changed or self._stepped

    def take(self, proxy: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, bool] | None:
        """Give the ids, their gradients, and whether a scaler was used; or None if there is no step to take."""
        self.follow(proxy)
        pending, ids, rows, scaling, changed = self._pending, self._ids, self._rows, self._scaling, self._changed
        self.clear()
        if not pending or (scaling and scaling.overflowed()):
            return None
        return ids, rows / scaling.scale.item() if scaling and not changed else rows, scaling is not None


_gradients: weakref.WeakSet[Gradient] = weakref.WeakSet()


def _before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    waiting = {id(module.proxy): (each, module.proxy) for each in _gradients if each._pending and each.module and (module := each.module())}
    for group in optimizer.param_groups if waiting else ():
        for gradient, proxy in filter(None, map(waiting.get, map(id, group["params"]))):
            gradient.follow(proxy)
            gradient._stepped = True


def _note_scaling(scale: Any) -> Any:
    """Wrap `GradScaler.scale`. A scaler has no hooks, and tells nothing to a module that is not in the optimiser which it steps."""

    @functools.wraps(scale)
    def noted(scaler: Any, outputs: Any) -> Any:
        scaled = scale(scaler, outputs)

        def note(_: torch.Tensor) -> None:
            scaling = _Scaling(_backward_pass(), scaler, scaler._get_scale_async().clone())
            for gradient in _gradients:
                gradient._backward = scaling

        for loss in (scaled if isinstance(scaled, list | tuple) else [scaled]) if _gradients and scaler.is_enabled() else ():
            if isinstance(loss, torch.Tensor) and loss.requires_grad:
                loss.register_hook(note)  # type: ignore[no-untyped-call]
        return scaled

    return noted


register_optimizer_step_pre_hook(_before_step)
torch.amp.grad_scaler.GradScaler.scale = _note_scaling(torch.amp.grad_scaler.GradScaler.scale)  # type: ignore[method-assign]

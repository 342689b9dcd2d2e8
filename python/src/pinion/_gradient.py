"""The gradient of an embedding whose rows are no parameter, and how it follows what PyTorch does to parameters' gradients.

Parent modules, optimisers, gradient clipping and GradScaler see nothing but parameters. So the embedding has a small
one, the proxy, and what is done to the proxy's gradient is done to the rows'. The proxy's gradient holds:

- the norm of the rows' gradient, for clipping and for finding an overflow;
- a tiny constant, which shows by what factor it has been scaled, even if workers have averaged it;
- a tiny number that differs between workers, which shows whether they have.
"""

import functools
import math
import secrets
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ._errors import InvalidError

PROXY_SIZE = 3
_UNIT = 2.0**-40


class _Scaling(NamedTuple):
    scaler: Any
    scale: float
    checks: list[torch.Tensor]  # for an overflow, by the optimisers that have the proxy

    def overflowed(self) -> bool:
        """If no optimiser of the scaler's has the proxy, an overflow in any of them counts, before `update` or after."""
        if self.checks:
            return any(self.checks)
        states = self.scaler._per_optimizer_states.values()
        return any(any(state["found_inf_per_device"].values()) for state in states) or bool(self.scaler.get_scale() < self.scale)


class _Arrival(NamedTuple):
    backward_pass: int
    ids: torch.Tensor
    rows: torch.Tensor


def _backward_pass() -> int:
    """Give its number, or -1 outside one. A checkpointed segment may have one of its own, inside another."""
    return torch._C._current_graph_task_id()


def _values(tensor: Any) -> list[float]:
    values: list[float] = [] if tensor is None else (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).tolist()
    return values


def finite(rows: torch.Tensor) -> bool:
    """A sum is several times as fast as a look at each value, and seldom overflows."""
    return math.isfinite(rows.sum()) or bool(rows.isfinite().all())


def _norm(rows: torch.Tensor) -> float:
    """Each row's is taken in float32, unless its squares may have left that type's range."""
    norm: float = torch.linalg.vector_norm(torch.linalg.vector_norm(rows, dim=-1), dtype=torch.float64).item()
    return norm if 1e-12 < norm < 1e18 else torch.linalg.vector_norm(rows, dtype=torch.float64).item()


class Gradient:
    """What backward passes have left for the next step: each id once, and its row's gradient, with no scaler's scale."""

    def __init__(self) -> None:
        self._module: Callable[[], Any] = lambda: None
        self._hooked: torch.Tensor | None = None
        self._resting: torch.Tensor | None = None  # the proxy between passes, for which a sharded model has another during them
        self._own = _UNIT * (1 + secrets.randbits(20) / 2**20)
        self._arrived: list[_Arrival] = []  # which the proxy has not accumulated
        self._before = 0.0  # the constant in the proxy's gradient, before it does
        self._upcoming: _Scaling | None = None  # of the backward passes since the last forward pass
        self._stamp: list[float] = []  # the proxy's gradient, when the rows' was last made to match it
        self._stamped: torch.Tensor | None = None  # the tensor that held that
        self.drops = 0  # how often a gradient was gone by the time of its step, since the last that was not
        self.clear()
        _gradients.add(self)

    def __reduce__(self) -> tuple[type["Gradient"], tuple[()]]:
        return Gradient, ()  # The copy of a parameter has no gradient either.

    def clear(self) -> None:
        self._ids, self._rows = torch.empty(0, dtype=torch.int64, device="cpu"), torch.empty(0, device="cpu")
        self._pending = False
        self._scaling: _Scaling | None = None
        self._stepped = False  # The proxy has had its step, and what has happened to its gradient since does not count for this one.

    def look_up(self, module: Any) -> None:
        """Prepare for a lookup that needs a gradient."""
        proxy, self._module = module.proxy, weakref.ref(module)
        if self._hooked is not proxy:
            self._hooked, this = proxy, weakref.proxy(self)
            proxy.register_post_accumulate_grad_hook(lambda leaf: this._accumulate(leaf))
        if _backward_pass() < 0:
            self._arrived, self._upcoming = [], None
            if self._moved(proxy):
                self.freeze()
                proxy.data.zero_()  # So a penalty on the parameters adds nothing to its gradient.

    def arrive(self, proxy: torch.Tensor, ids: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        """Take one lookup's gradient during a backward pass, and give the proxy's."""
        self._arrived.append(_Arrival(_backward_pass(), ids, rows.detach().to("cpu", torch.float32)))
        self._follow(proxy if proxy.grad is not None or self._resting is None else self._resting, again=True)
        self._before = _values(proxy.grad)[1] if proxy.grad is not None else 0
        return proxy.new_tensor([0, _UNIT, 0])

    def _add(self, parts: list[_Arrival], factor: float) -> None:
        self._scaling = self._upcoming and self._upcoming._replace(checks=[])
        factor /= self._scaling.scale if self._scaling else 1
        ids = torch.cat([self._ids, *(part.ids for part in parts)])
        pieces = [part.rows if factor == 1 else part.rows * factor for part in parts]
        rows = torch.cat([self._rows, *pieces]) if len(self._ids) or len(pieces) > 1 else pieces[0]
        # The places of one id make a bag. Summing those is one pass, where index_add_ sorts again and takes three.
        ids, places = ids.sort(stable=True)
        self._ids, counts = torch.unique_consecutive(ids, return_counts=True)
        self._rows = torch.nn.functional.embedding_bag(places, rows.contiguous(), counts.cumsum(0) - counts, mode="sum")
        self._pending, self._stepped = True, False

    def _accumulate(self, proxy: torch.Tensor) -> None:
        parts = [each for each in self._arrived if each.backward_pass == _backward_pass()]
        self._arrived = [each for each in self._arrived if each.backward_pass != _backward_pass()]
        if not parts:
            return
        if proxy.grad is None:  # An earlier hook has stepped it.
            self._add(parts, 1)
            self._stepped = True
            return
        whole = self._resting is None or self._resting is proxy
        summed = _values(self._resting.grad) if self._pending and self._resting is not None and not whole else []  # It is added to this.
        hooks = (_values(proxy.grad)[1] - self._before) / _UNIT / len(parts)
        self._add(parts, hooks if whole and proxy.dtype is torch.float32 and abs(hooks - 1) > 1e-5 else 1)
        norm = _norm(self._rows) * (self._scaling.scale if self._scaling else 1)
        wanted = [value - rest for value, rest in zip([norm, _UNIT, self._own], summed or [0, 0, 0], strict=True)]
        proxy.grad.detach().copy_(torch.tensor(wanted, dtype=torch.float64, device="cpu"))
        self._stamp = _values(proxy.grad)
        # A parallel model averages it in a callback, which is queued later than this one and runs before the second.
        later = torch.autograd.Variable._execution_engine.queue_callback
        later(lambda: later(self.restamp))

    def restamp(self) -> None:
        """Take the proxy's gradient as it is now to match the rows'."""
        if (module := self._module()) is not None:
            self._resting, self._stamped = module.proxy, module.proxy.grad
            self._stamp = _values(self._stamped) or self._stamp

    def _moved(self, proxy: torch.Tensor) -> bool:
        """Say whether the proxy has had a step since the last lookup, by an optimiser or by hand."""
        return self._resting is proxy and not hasattr(proxy, "full_tensor") and any(proxy.tolist())

    def freeze(self) -> None:
        """Count nothing more that happens to the proxy's gradient, until the next backward pass."""
        self.follow()
        self._stepped = self._pending

    def follow(self) -> None:
        """Do to the rows' gradient what has been done to the proxy's."""
        if (module := self._module()) is not None:
            self._follow(module.proxy)

    def _follow(self, proxy: torch.Tensor, *, again: bool = False) -> None:
        if not self._pending or (self._stepped and not again):
            return
        now, before = _values(proxy.grad), self._stamp
        if not again and not any(now) and self._moved(proxy):  # It was stepped by hand, and then dropped.
            now = _values(self._stamped) if any(_values(self._stamped)) else before
        if not now or (any(before) and not any(now)):
            self.drops += not again
            self.clear()
        elif not all(map(math.isfinite, now + before)):  # In a parallel model that may be another worker's.
            self._rows.fill_(math.nan)
        elif now != before and any(before) and not self._stepped:
            self._change(now, before, 8 * torch.finfo(proxy.dtype).eps)
            self._stamp = now

    def _change(self, now: list[float], before: list[float], tolerance: float) -> None:
        factor = now[1] / before[1] if before[1] else now[0] / before[0]  # A compressing hook may have flushed the constant to 0.
        norm = abs(now[0])
        if not math.isclose(now[2], factor * before[2], rel_tol=tolerance):
            self._rows *= min(factor, 1)  # Workers have combined it, and each of them takes a step of its own.
        elif math.isclose(now[0], factor * before[0], rel_tol=tolerance):
            self._rows *= factor
        elif norm < abs(factor * before[0]):  # It was clipped by value, and no element is larger than the norm.
            limit = norm / (self._scaling.scale if self._scaling and not self._scaling.checks else 1)
            self._rows.mul_(factor).clamp_(-limit, limit)
        else:
            raise InvalidError(
                "the gradient of a pinion.nn.Embedding was changed other than by scaling or clipping", "leave its parameter out"
            )

    def take(self, proxy: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, bool] | None:
        """Give the ids, their gradients, and whether a scaler was used; or None if there is no step to take."""
        if self._arrived and not self._pending and proxy.grad is not None and (constant := _values(proxy.grad)[1]):
            self._add(self._arrived, constant / _UNIT / len(self._arrived))  # The result of autograd.grad was assigned to it.
        else:
            self.follow()
        pending, ids, rows, scaling = self._pending, self._ids, self._rows, self._scaling
        self._arrived, self.drops = [], 0 if pending else self.drops
        self.clear()
        if pending and proxy.grad is not None and finite(rows):  # A scaler may have yet to see one that is not.
            proxy.grad.detach().zero_()
        return (ids, rows, scaling is not None) if pending and not (scaling and scaling.overflowed()) else None


_gradients: weakref.WeakSet[Gradient] = weakref.WeakSet()


def _gradients_of(optimizer: Any) -> Iterator[Gradient]:
    by_proxy = {id(module.proxy): each for each in _gradients if (module := each._module()) is not None}
    for group in optimizer.param_groups if by_proxy else ():
        yield from filter(None, map(by_proxy.get, map(id, group["params"])))


def _before_step(optimizer: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """An optimiser may change gradients in place, and they may be dropped before the embedding's own step."""
    closure = keywords.get("closure", arguments[1] if len(arguments) > 1 else None)

    def frozen() -> Any:
        loss = closure() if closure else None
        for gradient in _gradients_of(optimizer):
            gradient.freeze()
        return loss

    if not _gradients or not callable(closure):
        closure = None
        frozen()
        return None
    return (arguments, {**keywords, "closure": frozen}) if "closure" in keywords else ((arguments[0], frozen, *arguments[2:]), keywords)


# A GradScaler has no hooks, and tells nothing to a module that is not in the optimiser which it steps. So two of its methods are wrapped.
_scale, _unscale = GradScaler.scale, GradScaler._unscale_grads_


@functools.wraps(_scale)
def _scale_and_note(scaler: Any, outputs: Any) -> Any:
    def note(_: torch.Tensor) -> None:
        scaling = _Scaling(scaler, scaler.get_scale(), [])
        for gradient in _gradients:
            gradient._upcoming = scaling

    scaled = _scale(scaler, outputs)
    for loss in (scaled if isinstance(scaled, list | tuple) else [scaled]) if _gradients and scaler.is_enabled() else ():
        if isinstance(loss, torch.Tensor) and loss.requires_grad:
            loss.register_hook(note)  # type: ignore[no-untyped-call]
    return scaled


@functools.wraps(_unscale)
def _unscale_and_note(scaler: Any, optimizer: Any, *arguments: Any, **keywords: Any) -> Any:
    gradients = [each for each in _gradients_of(optimizer) if each._scaling]
    for gradient in gradients:
        gradient.follow()
    found = _unscale(scaler, optimizer, *arguments, **keywords)
    for gradient in gradients:
        gradient.restamp()
        if gradient._scaling:
            gradient._scaling.checks.extend(found.values())
    return found


register_optimizer_step_pre_hook(_before_step)
GradScaler.scale, GradScaler._unscale_grads_ = _scale_and_note, _unscale_and_note  # type: ignore[method-assign,assignment]

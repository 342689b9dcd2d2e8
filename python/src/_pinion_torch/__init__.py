"""Names the backend "pinion" to PyTorch, which calls `register` whenever it is imported.

This is outside the package pinion, so that a program which does not use the backend loads nothing more.
"""

from typing import Any


def _create(options: Any, _: object) -> Any:
    from pinion.distributed._group import create

    return create(options)


class _Plugins(dict[str, Any]):
    """Before 2.14, a group of "cpu:gloo" has no default backend if this table lists any key. Installing Pinion must not cause that."""

    def keys(self) -> Any:
        return {name: None for name in self if name != "PINION"}.keys()


def register() -> None:
    import torch
    import torch.distributed as dist

    if not dist.is_available():
        return
    dist.Backend.register_backend("pinion", _create, extended_api=True, devices=["cpu", "cuda"])
    if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 14):
        dist.Backend._plugins = _Plugins(dist.Backend._plugins.items())

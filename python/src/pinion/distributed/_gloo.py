"""PyTorch knows some of what a backend can do only by its name. These make it treat Pinion's groups as it does Gloo's."""

import functools
import sys
import traceback
import warnings
from typing import Any

import torch
from torch.distributed import distributed_c10d as c10d


@functools.cache
def adapt() -> None:
    """This runs when the first group is made, so that other programs see no change."""
    if not torch.cuda.is_available():  # ShardedTensor takes any other device that is listed.
        c10d.Backend.backend_capability["pinion"] = ["cpu"]
    if torch.__version__ >= "2.14":
        return
    get_backend, barrier = c10d.get_backend, c10d.monitored_barrier.__code__

    @functools.wraps(get_backend)
    def name_for_caller(group: Any = None) -> Any:
        """Replacing monitored_barrier itself would miss the modules that have already imported it."""
        name = get_backend(group)
        return c10d.Backend.GLOO if "pinion" in name and sys._getframe(1).f_code is barrier else name

    c10d.get_backend = name_for_caller


def warn_if_mixed() -> None:
    """PyTorch lets a group written in Python stand for all the backends that were named. It tells the group nothing of those."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals is vars(c10d) and (config := frame.f_locals.get("backend_config")):
            if set(config.get_device_backend_map().values()) != {"pinion"}:
                message = f"Pinion serves every device of the group '{config}'. To use another backend too, give it a new_group."
                warnings.warn(message, RuntimeWarning, stacklevel=1)
            return


def name_for(module: str) -> str:
    """On a rank with no shard, a ShardedTensor is on the CPU under Gloo, and on a GPU under any other name."""
    return "gloo" if module.startswith("torch.distributed._shard.") and not torch.cuda.is_available() else "pinion"

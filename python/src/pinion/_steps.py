"""The step of one or several embeddings, as one commit."""

import io
import time
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ._client import Client
from ._errors import Error, InvalidError
from ._gradient import finite
from ._table import Optimizer, Table

_TRIES = 12  # The pauses between them double, to about four seconds in all.


class Step(NamedTuple):
    """A table's gradient, if the module has `taken` one."""

    table: Table
    optimizer: Optimizer | None
    ids: torch.Tensor
    rows: torch.Tensor
    scaled: bool = False
    taken: bool = True


def alone(client: Client, steps: Sequence[Step], save: Mapping[str, Any]) -> None:
    taken = []
    for step in steps:
        if step.optimizer is None or not step.taken:
            continue
        if finite(step.rows):
            taken.append((step.table, step.optimizer, step.ids, step.rows))
        elif not step.scaled:  # A scaler expects that now and then.
            warnings.warn(f"table {step.table.key!r} skips a step, because its gradient is not finite", RuntimeWarning, stacklevel=4)
    if len(taken) < 2 and not save:
        for each in taken:
            client.step_rows(*each)
        return
    saved = {key: io.BytesIO() for key in save}
    for key, file in saved.items():
        torch.save(save[key], file)
    for attempt in range(_TRIES):
        try:
            with client.together():
                for handle in [client.start_step_rows(*each) for each in taken]:
                    handle.wait()
                if saved:
                    client.delete(*saved)
                    client.push({key: file.getbuffer() for key, file in saved.items()}, set=True)
            return
        except Error as error:
            if not error.again or error.partial or attempt == _TRIES - 1 or client._in_transaction():
                raise
        time.sleep(0.002 * 2**attempt)


def together(client: Client, steps: Sequence[Step], save: Mapping[str, Any], group: Any, device: torch.device) -> None:
    """Rank 0 takes one step on the mean of all ranks' gradients. No rank goes on before that has committed."""
    if client._in_transaction():
        raise InvalidError("a synchronous step is a commit of its own", "leave out together, and give the step what to save")
    ranks, leads = dist.get_world_size(group), dist.get_rank(group) == 0
    own = torch.tensor([len(step.ids) if step.taken else -1 for step in steps], device=device)
    every = [torch.empty_like(own) for _ in range(ranks)]
    dist.all_gather(every, own, group)
    counts = torch.stack(every).cpu()
    sizes = [
        [2 * n for n in row] + [n * step.table.width for n, step in zip(row, steps, strict=True)] for row in counts.clamp(min=0).tolist()
    ]
    parts = [step.ids.view(torch.int32) for step in steps] + [step.rows.view(torch.int32).flatten() for step in steps]
    packed = torch.cat([*parts, torch.zeros(max(map(sum, sizes)) + 1 - sum(map(len, parts)), dtype=torch.int32, device="cpu")]).to(device)
    gathered = [torch.empty_like(packed) for _ in range(ranks)] if leads else None
    dist.gather(packed, gathered, group=group, group_dst=0)
    failure: list[BaseException | None] = [None]
    if gathered:
        shares = [torch.split(each.cpu()[: sum(size)], size) for each, size in zip(gathered, sizes, strict=True)]
        means = [
            step._replace(
                taken=bool(counts[:, i].max() >= 0),
                ids=torch.cat([share[i] for share in shares]).view(torch.int64),
                rows=torch.cat([share[len(steps) + i] for share in shares]).view(torch.float32).view(-1, step.table.width) / ranks,
            )
            for i, step in enumerate(steps)
        ]
        try:
            alone(client, means, save)
        except Exception as error:
            failure[0] = error
    dist.broadcast_object_list(failure, group=group, group_src=0, device=device)
    if failure[0]:
        raise failure[0]


def load(client: Client, key: str, **options: Any) -> Any:
    """Give what a step has saved under a key, or None. The options are those of `torch.load`."""
    for info in client.stored():
        if info.key == key:
            data = bytearray(info.shape[0] if info.shape else 0)
            client.pull({key: data})
            return torch.load(io.BytesIO(data), **options)
    return None

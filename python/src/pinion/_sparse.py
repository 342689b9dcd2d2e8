"""An all-reduce of sparse tensors, made of two of dense ones."""

import itertools
from collections.abc import Callable
from typing import TypeAlias

import torch

_InPlace: TypeAlias = Callable[[torch.Tensor], object]


def reduce_sparse(tensor: torch.Tensor, rank: int, counts: list[int], sum_indices: _InPlace, reduce_values: _InPlace) -> torch.Tensor:
    """Gather the indices that any rank has, and reduce the values at those. Each rank's tensor is coalesced, and has counts[rank]."""
    own, starts = tensor.indices(), [0, *itertools.accumulate(counts)]
    gathered = own.new_zeros(own.shape[0], starts[-1])
    gathered[:, starts[rank] : starts[rank + 1]] = own
    sum_indices(gathered)
    sizes = tensor.shape[: tensor.sparse_dim()]
    strides = own.new_tensor([sizes[i + 1 :].numel() for i in range(len(sizes))]).unsqueeze(1)
    union, places = torch.unique((gathered * strides).sum(0), return_inverse=True)
    values = tensor.values().new_zeros(len(union), *tensor.values().shape[1:])
    values[places[starts[rank] : starts[rank + 1]]] = tensor.values()
    reduce_values(values)
    indices = union // strides % own.new_tensor(sizes).unsqueeze(1)
    return torch.sparse_coo_tensor(indices, values, tensor.shape, is_coalesced=True, check_invariants=False)

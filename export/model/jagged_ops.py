"""FBGEMM's jagged ops in plain ATen, with no size that depends on data. A saved graph needs no FBGEMM."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tierserve.tables.errors import ExportError


def complete_cumsum(t_in: Tensor) -> Tensor:
    zeros = t_in.new_zeros((*t_in.shape[:-1], 1))
    return torch.cat([zeros, t_in.cumsum(-1, dtype=t_in.dtype)], -1)


def bag_numbers(offsets: Tensor, size: Any) -> Tensor:
    """For each of `size` values, its bag. `offsets` are where the bags start."""
    starts = offsets.new_zeros(size + 1, dtype=torch.int64)
    starts = starts.scatter_add(0, offsets.long(), torch.ones_like(offsets, dtype=torch.int64))
    return starts.cumsum(0)[:size] - 1


def offsets_range(offsets: Tensor, range_size: Any) -> Tensor:
    places = torch.arange(range_size) - offsets.long()[bag_numbers(offsets, range_size)]
    return places.to(offsets.dtype)


def jagged_to_padded_dense(
    values: Tensor, offsets: list[Tensor], max_lengths: list[Any], padding_value: float = 0
) -> Tensor:
    bounds = _one_level(offsets)
    places = bounds[:-1, None] + torch.arange(max_lengths[0])
    padded = torch.cat([values, values.new_full((1, *values.shape[1:]), padding_value)])
    return padded[torch.where(places < bounds[1:, None], places, values.shape[0])]


def jagged_2d_to_dense(
    values: Tensor, offsets: Tensor, max_sequence_length: Any, padding_value: float = 0
) -> Tensor:
    return jagged_to_padded_dense(values, [offsets], [max_sequence_length], padding_value)


def dense_to_jagged(
    dense: Tensor, x_offsets: list[Tensor], total_L: Any = None
) -> tuple[Tensor, list[Tensor]]:
    bounds = _one_level(x_offsets)
    if total_L is None:
        total_L = bounds[-1].item()
        torch._check(total_L >= 0)
    bags = bag_numbers(bounds[:-1], total_L)
    places = (torch.arange(total_L) - bounds[bags]).clamp(max=dense.shape[1])
    padded = torch.cat([dense, dense.new_zeros((dense.shape[0], 1, *dense.shape[2:]))], 1)
    return padded[bags, places], x_offsets


def segment_sum_csr(batch_size: Any, csr_seg: Tensor, values: Tensor) -> Tensor:
    bags = bag_numbers(csr_seg[:-1] * batch_size, values.shape[0])
    return values.new_zeros(csr_seg.shape[0] - 1).scatter_add(0, bags, values)


def _one_level(offsets: list[Tensor]) -> Tensor:
    if len(offsets) != 1:
        raise ExportError("Only one jagged level can be padded. Pad the levels one at a time.")
    return offsets[0].long()


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "asynchronous_complete_cumsum": complete_cumsum,
    "asynchronous_exclusive_cumsum": lambda t_in: complete_cumsum(t_in)[..., :-1],
    "asynchronous_inclusive_cumsum": lambda t_in: t_in.cumsum(-1, dtype=t_in.dtype),
    "dense_to_jagged": dense_to_jagged,
    "jagged_1d_to_dense": jagged_2d_to_dense,
    "jagged_2d_to_dense": jagged_2d_to_dense,
    "jagged_to_padded_dense": jagged_to_padded_dense,
    "offsets_range": offsets_range,
    "segment_sum_csr": segment_sum_csr,
}

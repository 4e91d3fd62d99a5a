"""FBGEMM's jagged ops in plain ATen, under their own parameter names. A saved graph needs no FBGEMM."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tierserve.common.errors import ExportError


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
    total_L = _last(bounds) if total_L is None else total_L
    bags = bag_numbers(bounds[:-1], total_L)
    places = (torch.arange(total_L) - bounds[bags]).clamp(max=dense.shape[1])
    padded = torch.cat([dense, dense.new_zeros((dense.shape[0], 1, *dense.shape[2:]))], 1)
    return padded[bags, places], x_offsets


def segment_sum_csr(batch_size: Any, csr_seg: Tensor, values: Tensor) -> Tensor:
    bags = bag_numbers(csr_seg[:-1] * batch_size, values.shape[0])
    return values.new_zeros(csr_seg.shape[0] - 1).scatter_add(0, bags, values)


def lengths_range(t_in: Tensor, shape: Any = None) -> Tensor:
    offsets = complete_cumsum(t_in)
    return offsets_range(offsets[:-1], math.prod(shape) if shape else _last(offsets))


def pack_segments(t_in: Tensor, lengths: Tensor, max_length: Any) -> Tensor:
    return jagged_to_padded_dense(t_in, [complete_cumsum(lengths)], [max_length])


def jagged_dense_add(x_values: Tensor, x_offsets: list[Tensor], y: Tensor) -> Tensor:
    return jagged_to_padded_dense(x_values, x_offsets, [y.shape[1]]) + y


def jagged_dense_add_jagged(
    x_values: Tensor, x_offsets: list[Tensor], y: Tensor
) -> tuple[Tensor, list[Tensor]]:
    return x_values + dense_to_jagged(y, x_offsets, x_values.shape[0])[0], x_offsets


def jagged_dense_mul(x_values: Tensor, x_offsets: list[Tensor], y: Tensor) -> tuple[Tensor, list[Tensor]]:
    return x_values * dense_to_jagged(y, x_offsets, x_values.shape[0])[0], x_offsets


def batched_dense_vec_jagged_2d_mul(v: Tensor, a_values: Tensor, a_offsets: Tensor) -> Tensor:
    """`v` has a row for each head of each bag, and `a_values` the heads side by side."""
    bags = a_offsets.shape[0] - 1
    heads, length = v.shape[0] // bags, v.shape[1]
    padded = jagged_2d_to_dense(a_values, a_offsets, length).unflatten(2, (heads, -1))
    return torch.einsum("bhl,blhd->bhd", v.unflatten(0, (bags, heads)), padded).flatten(0, 1)


def jagged_softmax(values: Tensor, x_offsets: Tensor, max_L: Any) -> tuple[Tensor, Tensor]:
    padded = jagged_2d_to_dense(values, x_offsets, max_L, torch.finfo(values.dtype).min)
    return dense_to_jagged(padded.softmax(1), [x_offsets], values.shape[0])[0], x_offsets


def jagged_dense_bmm(x_values: Tensor, x_offsets: Tensor, y: Tensor, max_L: Any) -> tuple[Tensor, Tensor]:
    product = jagged_2d_to_dense(x_values, x_offsets, max_L) @ y
    return dense_to_jagged(product, [x_offsets], x_values.shape[0])[0], x_offsets


def jagged_jagged_bmm(x_values: Tensor, y_values: Tensor, x_offsets: Tensor, max_L: Any) -> Tensor:
    x, y = (jagged_2d_to_dense(values, x_offsets, max_L) for values in (x_values, y_values))
    return x.transpose(1, 2) @ y


def _last(offsets: Tensor) -> Any:
    total = offsets[-1].item()
    torch._check(total >= 0)
    return total


def _one_level(offsets: list[Tensor]) -> Tensor:
    if len(offsets) != 1:
        raise ExportError("Only one jagged level can be padded. Pad the levels one at a time.")
    return offsets[0].long()


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "asynchronous_complete_cumsum": complete_cumsum,
    "asynchronous_exclusive_cumsum": lambda t_in: complete_cumsum(t_in)[..., :-1],
    "asynchronous_inclusive_cumsum": lambda t_in: t_in.cumsum(-1, dtype=t_in.dtype),
    "batched_dense_vec_jagged_2d_mul": batched_dense_vec_jagged_2d_mul,
    "dense_to_jagged": dense_to_jagged,
    "jagged_1d_to_dense": jagged_2d_to_dense,
    "jagged_2d_to_dense": jagged_2d_to_dense,
    "jagged_dense_bmm": jagged_dense_bmm,
    "jagged_dense_elementwise_add": jagged_dense_add,
    "jagged_dense_elementwise_add_jagged_output": jagged_dense_add_jagged,
    "jagged_dense_elementwise_mul": jagged_dense_mul,
    "jagged_jagged_bmm": jagged_jagged_bmm,
    "jagged_softmax": jagged_softmax,
    "jagged_to_padded_dense": jagged_to_padded_dense,
    "lengths_range": lengths_range,
    "offsets_range": offsets_range,
    "pack_segments": pack_segments,
    "segment_sum_csr": segment_sum_csr,
}

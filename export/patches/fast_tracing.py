"""Spare torch the work, while it traces or converts a graph, whose results export never reads.

None of this changes a graph. The patches hold for the whole process, and are harmless to other threads.
"""

import contextlib
import functools
import gc
import operator
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch._export.utils
import torch.fx.config
from torch import Tensor
from torch._subclasses.fake_impls import get_fast_op_impls
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule
from torch.fx.experimental import proxy_tensor
from torch.fx.passes.shape_prop import _extract_tensor_metadata

aten = torch.ops.aten

# Tracing makes millions of small objects. Python would look for cycles among them after every 700.
_OBJECTS_BETWEEN_COLLECTIONS = 200_000
_YOUNG_COLLECTIONS_PER_OLDER = 100  # most of those objects live until the trace ends

# Each feature has sizes of its own, so torch's cache of fake results misses these, and an entry costs more
# than the op.
_UNCACHED_OPS = frozenset((aten.detach.default, aten.split_with_sizes.default))
_cached_dispatch = FakeTensorMode._cached_dispatch_impl

# A KeyedJaggedTensor is packed and parted with these, and its offsets are summed. None has a side effect.
_PACKING_OPS = (
    aten.cat.default,
    aten.cumsum.default,
    aten.new_zeros.default,
    aten.split_with_sizes.default,
    operator.getitem,
)


@contextlib.contextmanager
def fast_tracing() -> Iterator[None]:
    """Turn on the patches. Peak memory is higher meanwhile, so no work on tables belongs in the block."""
    # torch lists the dispatcher's composite ops anew for each namespace, in each decomposition.
    list_composite_ops_once = functools.cache(torch._export.utils._materialize_cpp_cia_ops)
    # To find a tensor's memory format, torch proves inequalities about each of its symbolic sizes.
    without_memory_format = functools.partial(_extract_tensor_metadata, include_contiguity=False)
    with (
        _rare_collections(),
        mock.patch.object(torch.fx.config, "do_not_emit_stack_traces", True),
        mock.patch.object(torch._export.utils, "_materialize_cpp_cia_ops", list_composite_ops_once),
        mock.patch.object(proxy_tensor, "_extract_tensor_metadata", without_memory_format),
        mock.patch.dict(get_fast_op_impls(), {aten.cumsum.default: _fake_cumsum}),
        mock.patch.object(FakeTensorMode, "_cached_dispatch_impl", _dispatch),
    ):
        yield


def drop_unused_packing(module: GraphModule) -> None:
    """Remove what packs features or sums their offsets for no reader. torch would first trace it twice."""
    for node in reversed(module.graph.nodes):
        if node.target in _PACKING_OPS and not node.users and not node.meta.get("unbacked_bindings"):
            module.graph.erase_node(node)
    module.recompile()


@contextlib.contextmanager
def _rare_collections() -> Iterator[None]:
    young, middle, old = gc.get_threshold()
    if young > 0:  # 0 turns collections off
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS, _YOUNG_COLLECTIONS_PER_OLDER, old)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)


def _dispatch(mode: FakeTensorMode, op: torch._ops.OpOverload, *arguments: Any) -> object:
    if op in _UNCACHED_OPS:
        return mode._dispatch_impl(op, *arguments)
    return _cached_dispatch(mode, op, *arguments)


def _fake_cumsum(mode: FakeTensorMode, tensor: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """torch finds this shape by tracing a sum under a triangular mask, anew for each feature's offsets."""
    if dtype is None:
        dtype = tensor.dtype
        if not dtype.is_floating_point and not dtype.is_complex:
            dtype = torch.int64
    with mode:
        return torch.empty(tensor.shape, dtype=dtype, device=tensor.device)

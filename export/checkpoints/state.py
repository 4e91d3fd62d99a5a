"""Find the tensors in a loaded state dict, however it is nested and sharded."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from tierserve.common.errors import ExportError
from tierserve.export.checkpoints.stored import Block, SavedTensor

Shards = list[tuple[Sequence[int], torch.Tensor]]  # offsets and values


def find_parts(
    state: object, origin: str, view: Callable[[torch.Tensor], torch.Tensor] = lambda tensor: tensor
) -> Iterator[tuple[str, SavedTensor]]:
    """Each tensor under its dotted path. `view` gives the values of a tensor in `state`."""
    for key, tensor in _tensors(state, ""):
        blocks = [
            Block(tuple(offsets), tuple(values.shape), partial(view, values))
            for offsets, values in _shards(tensor, key, origin)
        ]
        yield key, SavedTensor(origin, tuple(tensor.shape), blocks)


def _tensors(value: object, path: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield path.removesuffix("."), value
    elif isinstance(value, torch.nn.Module):
        yield from _tensors(value.state_dict(), path)
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(item, f"{path}{key}.")


def _shards(tensor: Any, key: str, origin: str) -> Shards:
    """Goes by attributes, which the real classes share with their unpickled records."""
    if hasattr(tensor, "_local_shards"):  # a ShardedTensor
        return [(shard.metadata.shard_offsets, shard.tensor) for shard in tensor._local_shards]
    if not hasattr(tensor, "_local_tensor"):
        return [([0] * tensor.dim(), tensor)]
    local = tensor._local_tensor  # of a DTensor
    if hasattr(local, "_storage_meta"):  # TorchRec's LocalShardsWrapper, which knows its offsets
        chunks = local._storage_meta.chunks
        return [(chunk.offsets, values) for chunk, values in zip(chunks, local._local_shards, strict=False)]
    return _mesh_shards(tensor, key, origin)


def _mesh_shards(tensor: Any, key: str, origin: str) -> Shards:
    from torch.distributed.tensor import Shard

    mesh = tensor.device_mesh
    coordinate = mesh.get_coordinate()
    if coordinate is None:  # the rank that saved this is not in the mesh
        return []
    offsets, sizes = [0] * tensor.dim(), list(tensor.shape)
    for placement, at, ranks in zip(tensor.placements, coordinate, mesh.shape, strict=True):
        if type(placement) is Shard:
            axis = placement.dim
            step = -(-sizes[axis] // ranks)
            start = min(at * step, sizes[axis])
            offsets[axis] += start
            sizes[axis] = min(step, sizes[axis] - start)
        elif not placement.is_replicate():
            raise ExportError(
                f"{key} in {origin} is a DTensor placed as {placement}; only Shard and Replicate are read "
                "from per-rank files. Save it with torch.distributed.checkpoint."
            )
    return [(offsets, tensor._local_tensor)]

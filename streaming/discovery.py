"""Find a training model's tables, and the shards of them that this rank holds."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from tierserve.streaming.lookups import BatchedLookup, LookupModule, PlainLookup, is_a
from tierserve.streaming.slots import Slots, slots_of

Path = tuple[str, ...]


@dataclass(frozen=True)
class TrainerShard:
    """A rectangle of a table: one weight of a lookup."""

    lookup: LookupModule
    index: int
    first_row: int = 0
    first_column: int = 0

    @property
    def weight(self) -> torch.Tensor:
        return self.lookup.weight(self.index)


@dataclass(eq=False)
class TrainerTable:
    """A whole table. Every rank knows all of them, though it may hold no shard of some."""

    paths: list[Path]  # of its module; several where modules share a weight
    name: str | None  # TorchRec's or FBGEMM's name for it
    rows: int
    dim: int
    shards: list[TrainerShard] = field(default_factory=list)
    slots: Slots | None = None
    unreadable: str | None = None  # why it can't be streamed

    @property
    def label(self) -> str:
        return self.name or ".".join(self.paths[0])


def find_tables(model: nn.Module) -> list[TrainerTable]:
    """A weight that several modules share is one table, watched through each of them."""
    tables: dict[object, TrainerTable] = {}
    for table in _walk(model, ()):
        first = tables.setdefault(id(table.shards[0].weight) if table.shards else table, table)
        if first is not table:
            first.paths += table.paths
            watched = [shard.lookup.module for shard in first.shards]
            first.shards += [shard for shard in table.shards if shard.lookup.module not in watched]
    return list(tables.values())


def _walk(module: nn.Module, path: Path) -> Iterator[TrainerTable]:
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        yield _plain_table(module, path)
    elif is_a(module, *BatchedLookup.CLASSES):
        yield from _batched_tables(module, path)
    elif is_a(module, "ShardedEmbeddingBagCollection", "ShardedEmbeddingCollection"):
        yield from _sharded_tables(module, path)
    else:
        # named_children() would hide a module's second name.
        children = [(name, child) for name, child in module._modules.items() if child is not None]
        tables = [table for name, child in children for table in _walk(child, (*path, name))]
        yield from _as_members(module, tables)


def _as_members(parent: Any, tables: list[TrainerTable]) -> list[TrainerTable]:
    """Add what an enclosing TorchRec collection knows of its tables: their names, and their id maps."""
    for table in tables:
        if is_a(parent, "EmbeddingBagCollection", "EmbeddingCollection"):
            table.name = table.paths[0][-1]
        elif hasattr(parent, "_managed_collision_collection") and table.name:
            module = parent._managed_collision_collection._managed_collision_modules[table.name]
            table.slots = slots_of(module, table.name)
    return tables


def _plain_table(module: nn.Embedding | nn.EmbeddingBag, path: Path) -> TrainerTable:
    table = TrainerTable(
        [path], None, module.num_embeddings, module.embedding_dim, [TrainerShard(PlainLookup(module), 0)]
    )
    weight = module.weight
    if type(weight) is not nn.Parameter or weight.dim() != 2:
        table.unreadable = "its weight is computed, or sharded by something other than TorchRec"
    elif weight.is_meta:
        table.unreadable = "its weight is on the meta device; make the Streamer after sharding"
    else:
        table.rows = len(weight)  # a weight that was swapped for a longer one leaves num_embeddings behind
    return table


def _batched_tables(module: Any, path: Path) -> Iterator[TrainerTable]:
    lookup = BatchedLookup(module)
    names = getattr(module, "table_names", None) or [None] * len(lookup.weights)
    for index, (name, (rows, dim, *_)) in enumerate(zip(names, module.embedding_specs, strict=True)):
        table = TrainerTable([(*path, str(index))], name, rows, dim)
        _add_batched_shard(table, TrainerShard(lookup, index))
        yield table


def _sharded_tables(collection: Any, path: Path) -> Iterator[TrainerTable]:
    # The paths are those of the unsharded collection, as in its state dict.
    holder = "embedding_bags" if is_a(collection, "ShardedEmbeddingBagCollection") else "embeddings"
    tables = {
        name: TrainerTable([(*path, holder, name)], name, config.num_embeddings, config.embedding_dim)
        for name, config in collection._table_name_to_config.items()
    }
    for group in collection._lookups:
        for kernel in getattr(group, "module", group)._emb_modules:  # data-parallel groups sit inside DDP
            _add_kernel(tables, kernel)
    yield from tables.values()


def _add_kernel(tables: dict[str, TrainerTable], kernel: Any) -> None:
    configs = kernel.config.embedding_tables
    if not is_a(kernel.emb_module, *BatchedLookup.CLASSES):
        for config in configs:
            tables[config.name].unreadable = f"its {config.compute_kernel.value} kernel keeps no plain rows"
        return
    lookup = BatchedLookup(kernel.emb_module)
    for index, config in enumerate(configs):
        corner = config.local_metadata.shard_offsets if config.local_metadata else (0, 0)
        _add_batched_shard(tables[config.name], TrainerShard(lookup, index, *corner))


def _add_batched_shard(table: TrainerTable, shard: TrainerShard) -> None:
    table.shards.append(shard)
    if not shard.weight.is_floating_point():
        table.unreadable = "it is trained in an integer format; use FP32 or FP16"

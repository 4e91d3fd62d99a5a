"""Shard: a TBE node becomes one node for each device that holds shards of its tables.

Each lookup carries its own shards. A device sees whole bags and skips the ids of other devices, so
a mean divides by the whole bag, sequence rows keep their places, and merging is an addition.
A node whose tables lie on one device is left as it is.
"""

from collections.abc import Mapping
from functools import reduce
from itertools import groupby

import msgspec
import torch
from torch.fx import Node

from tierserve.export.capture.graph import ModelGraph, is_tbe, lookups_of, table_batch
from tierserve.tables.spec import Table

aten = torch.ops.aten


def shard(model: ModelGraph, tables: Mapping[str, Table]) -> None:
    for node in list(filter(is_tbe, model.graph.nodes)):
        with model.graph.inserting_before(node):
            node.replace_all_uses_with(_sharded(model, node, tables))
    model.prune()


def _sharded(model: ModelGraph, node: Node, tables: Mapping[str, Table]) -> Node:
    used = [tables[lookup.table] for lookup in lookups_of(node)]
    homes = [sorted({shard.runs_on for shard in table.shards}) for table in used]
    partial = {device: _on_device(model, node, used, device) for device in sorted(set().union(*homes))}
    columns = dict.fromkeys(partial, 0)
    pieces = []
    for devices, run in groupby(zip(homes, used, strict=True), key=lambda pair: pair[0]):
        width, terms = sum(table.dim for _, table in run), []
        for device in devices:
            start, term = columns[device], partial[device]
            if width != term.meta["val"].shape[-1]:
                term = model.add(aten.slice.Tensor, term, -1, start, start + width)
            terms.append(term)
            columns[device] += width
        pieces.append(reduce(lambda a, b: model.add(aten.add.Tensor, a, b), terms))
    return pieces[0] if len(pieces) == 1 else model.add(aten.cat.default, pieces, -1)


def _on_device(model: ModelGraph, node: Node, tables: list[Table], device: str) -> Node:
    sources, lookups, width = [], [], 0
    for source, lookup, table in zip(node.args, lookups_of(node), tables, strict=True):
        if shards := tuple(shard for shard in table.shards if shard.runs_on == device):
            sources.append(source)
            lookups.append(msgspec.structs.replace(lookup, shards=shards))
            width += table.dim
    part = model.graph.create_node(
        "call_function", table_batch, tuple(sources), name=f"rows_{device.replace(':', '')}"
    )
    value = node.meta["val"]
    part.meta = {
        "val": value.new_empty((*value.shape[:-1], width)),
        "lookups": tuple(lookups),
        "device": device,
    }
    return part

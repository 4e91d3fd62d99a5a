"""Batch: every lookup becomes a TBE node, and lookups whose results are only joined become one.

The kernel then writes the joined result directly. The graph's results are unchanged.
"""

import operator
from itertools import accumulate, groupby
from typing import Any

import torch
from torch.fx import Node

from tierserve.export.capture.graph import ModelGraph, ancestors, is_tbe, lookups_of, table_batch
from tierserve.export.capture.lookup_op import LOOKUP
from tierserve.serving.folder.manifest import FeaturePart
from tierserve.tables.spec import Lookup

aten = torch.ops.aten


def batch_lookups(model: ModelGraph) -> None:
    for rewrite in (_skip_copy, _skip_cat, _to_tbe):
        for node in list(model.graph.nodes):
            with model.graph.inserting_before(node):
                if (better := rewrite(model, node)) is not None:
                    node.replace_all_uses_with(better)
        model.prune()
    joins: dict[tuple[Node, ...], Node] = {}
    for node in list(model.graph.nodes):
        if pieces := _columns_joined(node):
            node.replace_all_uses_with(joins.setdefault(tuple(pieces), node))
    model.prune()
    for node in joins.values():
        with model.graph.inserting_before(node):
            _fuse(model, node)
    model.prune()


def _skip_copy(model: ModelGraph, node: Node) -> Any:
    """Casts to the same dtype, and the like. The graph is functional, so no copy is needed."""
    copies = (
        aten.alias.default,
        aten.clone.default,
        aten.detach.default,
        aten._to_copy.default,
        aten.to.dtype,
    )
    source: Any = node.args[0] if node.args else None
    if node.target is aten.cat.default and len(source) == 1:
        source = source[0]
    elif node.target not in copies:
        return None
    return source if source.meta["val"].dtype == node.meta["val"].dtype else None


def _columns_joined(node: Any) -> list[Node]:
    """The matrices that this node puts side by side, if it does."""
    if node.target is not aten.cat.default or node.args[1:] not in ((1,), (-1,)):
        return []
    values = [piece.meta["val"] for piece in node.args[0]]
    regular = all(
        v.dim() == 2 and type(v.shape[1]) is int and v.dtype == node.meta["val"].dtype for v in values
    )
    return list(node.args[0]) if regular else []


def _skip_cat(model: ModelGraph, node: Any) -> Node | None:
    """Columns cut from a join, as a KeyedTensor does, are the pieces that went in."""
    source: Any = node.args[0] if node.args else None
    if node.target is operator.getitem and source.target is aten.split_with_sizes.default:
        whole, sizes = source.args[:2]
        axis = (*source.args, 0)[2]
        start = sum(sizes[: node.args[1]]) if all(type(size) is int for size in sizes) else None
    elif node.target is aten.slice.Tensor and len(node.args) == 4:
        whole, axis, start, _ = node.args
    else:
        return None
    pieces = _columns_joined(whole) if axis in (1, -1) else []
    edges = [0, *accumulate(piece.meta["val"].shape[1] for piece in pieces)]
    if (
        not pieces
        or start not in edges
        or (end := start + node.meta["val"].shape[1]) not in edges
        or end == start
    ):
        return None
    chosen = pieces[edges.index(start) : edges.index(end)]
    return chosen[0] if len(chosen) == 1 else model.add(aten.cat.default, chosen, 1)


def _to_tbe(model: ModelGraph, node: Any) -> Node | None:
    if node.target is not LOOKUP:
        return None
    ids, lengths, weights, table, _, pooling, padding_id = node.args
    origins = [each for each in ancestors([ids]) if each in model.inputs]
    origins = [each for each in origins if model.part_of(each) is not FeaturePart.LENGTHS] or origins
    feature = model.feature_name(min(origins, key=model.name_of)) if origins else table
    tbe = model.graph.create_node("call_function", table_batch, ((ids, lengths, weights),), name="rows")
    tbe.meta = {
        "val": node.meta["val"],
        "lookups": (Lookup(table, feature, pooling, weights is not None, padding_id),),
    }
    return tbe


def _fuse(model: ModelGraph, join: Node) -> None:
    def fusable(piece: Node) -> bool:
        return is_tbe(piece) and len(piece.users) == 1 and lookups_of(piece)[0].pooling != "none"

    pieces: list[Node] = []
    for can_fuse, group in groupby(_columns_joined(join), fusable):
        run = list(group)
        if can_fuse and len(run) > 1:
            tbe = model.graph.create_node(
                "call_function", table_batch, sum((p.args for p in run), ()), name="rows"
            )
            value = torch.cat([piece.meta["val"] for piece in run], 1)
            tbe.meta = {"val": value, "lookups": sum(map(lookups_of, run), ())}
            run = [tbe]
        pieces += run
    if len(pieces) == 1:
        join.replace_all_uses_with(pieces[0])
    else:
        join.update_arg(0, pieces)

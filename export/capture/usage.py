"""How a model uses each table, as its captured graphs show."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from tierserve.common.errors import ExportError
from tierserve.export.capture.graph import ModelGraph, ancestors, is_size
from tierserve.export.capture.ops import LOOKUP
from tierserve.export.capture.sources import TableSource

_CHANGES_IDS = {
    "add",
    "sub",
    "rsub",
    "mul",
    "div",
    "floor_divide",
    "remainder",
    "fmod",
    "bitwise_xor",
    "bitwise_and",
}
_EXACT_IN_FLOAT32 = 2**24


@dataclass
class Usage:
    features: list[str] = field(default_factory=list)  # the inputs that are its ids, just as they are sent
    shifted: bool = False
    through_float32: bool = False
    as_sequence: bool = False


def find_usage(graphs: Iterable[ModelGraph]) -> dict[str, Usage]:
    """For each table that an output depends on."""
    found: dict[str, Usage] = {}
    for model in graphs:
        needed = ancestors(model.results)
        node: Any
        for node in (node for node in model.graph.nodes if node.target is LOOKUP and node in needed):
            ids, usage = node.args[0], found.setdefault(node.args[3], Usage())
            usage.as_sequence |= node.args[5] == "none"
            if ids in model.inputs:
                usage.features.append(model.inputs[ids])
            path = _id_path(ids)
            if path & model.inputs.keys():
                usage.shifted |= any(getattr(n.target, "_opname", "") in _CHANGES_IDS for n in path)
                usage.through_float32 |= any(
                    getattr(n.meta["val"], "dtype", None) == torch.float32 for n in path
                )
    return found


def _id_path(ids: Node) -> set[Node]:
    """The tensors that the ids are computed from, back to the inputs or to an earlier lookup."""
    path, waiting = set(), [ids]
    while waiting:
        node = waiting.pop()
        if node not in path and not is_size(node) and node.target is not LOOKUP:
            path.add(node)
            waiting += node.all_input_nodes
    return path


def check_usage(sources: Mapping[str, TableSource], usage: Mapping[str, Usage]) -> list[str]:
    """What the user should know. Raises for what can't be served."""
    if not usage:
        raise ExportError(
            "No output of this model depends on an embedding table. tierserve serves models that look "
            "rows up in TorchRec's collections, nn.Embedding or nn.EmbeddingBag."
        )
    notes = []
    for name, source in sources.items():
        use = usage.get(name, Usage())
        if source.used_as_matrix:
            notes.append(
                f"Table '{name}' is also used as a matrix, so it stays in the dense part and refuses writes."
            )
        elif name not in usage:
            notes.append(f"Table '{name}' is left out, since no output depends on it.")
        if use.shifted:
            notes.append(
                f"The model shifts or hashes ids before it looks them up in '{name}'. "
                "Writes take the shifted ids."
            )
        if use.through_float32 and source.rows > _EXACT_IN_FLOAT32:
            notes.append(
                f"The ids of '{name}' pass through float32, which is exact only up to 2^24, and the "
                f"table has {source.rows:,} rows. Higher ids read a neighbour's row, as they did in training."
            )
        if use.as_sequence and source.id_map and source.id_map.drops:
            raise ExportError(
                f"Table '{name}' drops unseen ids (disable_fallback), which would shorten its sequences. "
                "Build it with disable_fallback=False, and export it with missing='zeros'."
            )
    return notes

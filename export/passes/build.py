"""From a captured graph and placed tables to a runnable entry. Export and reshard both end here."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from tierserve.export.capture.captured import Captured
from tierserve.export.capture.graph import ModelGraph
from tierserve.export.engines.int8 import INT8
from tierserve.export.passes.batch import batch_lookups
from tierserve.export.passes.shard import shard
from tierserve.export.passes.split import split
from tierserve.export.passes.swap import swap
from tierserve.export.passes.write import write
from tierserve.serving.folder.manifest import Entry, Feature, FeaturePart, Tensor
from tierserve.tables.spec import Blob, Table
from tierserve.tables.store.blobs import Blobs

_UNBOUNDED = 2**31  # torch bounds sizes by what its indexes can hold


class Recipe(NamedTuple):
    device: str  # of the dense part
    engine: str
    branches: bool = True  # whether a branch may run once for a request that shares its inputs


def build_entry(
    captured: Captured, saved: Blob, tables: Mapping[str, Table], recipe: Recipe, files: Blobs
) -> tuple[Entry, list[str]]:
    """The entry, still without its example, and notes for the user."""
    model = captured.graph()
    batch_lookups(model)
    shard(model, tables)
    swap(model)
    engine = "onnx" if recipe.engine == INT8 else recipe.engine  # int8 comes after verification
    written = write(model, split(model, recipe.device, recipe.branches), engine, files)

    used = {crossing.tensor.name for crossing in written.boundary if crossing.source == "request"}
    tensors, features = _inputs(model, captured.interface.features, used)
    outputs = tuple(
        model.tensor(n, name) for n, name in zip(model.results, captured.interface.outputs, strict=True)
    )
    ranges = _ranges(captured, model)
    entry = Entry(
        tensors=tensors,
        features=features,
        ranges=ranges,
        outputs=outputs,
        results=tuple(map(model.name_of, model.results)),
        submodules=written.submodules,
        boundary=written.boundary,
        unmergeable=_why_unmergeable(model, tensors, outputs, ranges),
        example={},
        captured=saved,
    )
    return entry, written.notes


def _inputs(
    model: ModelGraph, features: list[Feature], used: set[str]
) -> tuple[tuple[Tensor, ...], tuple[Feature, ...]]:
    """Only what the outputs depend on has to be sent."""
    nodes = {name: node for node, name in model.inputs.items()}
    kept = []
    for feature in features:
        ids, lengths, weights = map(feature.part_name, FeaturePart)
        if used & {ids, lengths, weights}:
            kept.append(
                msgspec.structs.replace(feature, weighted=weights in used, ids=model.shape_of(nodes[ids])[0])
            )
        used = used - {ids, lengths, weights}
    return tuple(model.tensor(node) for name, node in nodes.items() if name in used), tuple(kept)


def _ranges(captured: Captured, model: ModelGraph) -> dict[str, tuple[int, int]]:
    ranges = {}
    bounds: Any
    for symbol, bounds in captured.program.range_constraints.items():
        low = int(bounds.lower) if bounds.lower > 2 else 0  # torch assumes 2 or more, and works for fewer
        high = int(min(bounds.upper, _UNBOUNDED))
        if str(symbol) in model.axes and (low or high < _UNBOUNDED):
            ranges[model.axes[str(symbol)].name] = low, high
    return ranges


def _why_unmergeable(
    model: ModelGraph, tensors: tuple[Tensor, ...], outputs: tuple[Tensor, ...], ranges: Mapping[str, Any]
) -> str | None:
    for kind, tensor in [("input", each) for each in tensors] + [("output", each) for each in outputs]:
        if tensor.batch == "request" or (kind == "input" and tensor.batch != "example"):
            return f"the {kind} '{tensor.name}' doesn't have a row for each example"
    bounded = [axis for axis in ranges if model.is_id_count(axis)]
    return f"the model limits {bounded[0]}" if bounded else None

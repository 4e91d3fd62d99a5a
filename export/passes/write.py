"""Write: save each piece as a step, group the steps into submodules, and declare their boundary."""

from collections import Counter
from itertools import groupby
from typing import Any, NamedTuple

from torch.fx import Node

from tierserve.common.errors import ExportError
from tierserve.export.capture.graph import ModelGraph, is_tbe, lookups_of
from tierserve.export.engines.converters import CONVERTERS
from tierserve.export.passes.extract import extract
from tierserve.export.passes.split import Piece
from tierserve.serving.folder.manifest import (
    Crossing,
    Engine,
    GraphStep,
    Group,
    LookupStep,
    Source,
    Submodule,
)
from tierserve.tables.store.blobs import Blobs


class Written(NamedTuple):
    submodules: tuple[Submodule, ...]
    boundary: tuple[Crossing, ...]
    notes: list[str]


def write(model: ModelGraph, pieces: list[Piece], engine: str, files: Blobs) -> Written:
    notes: list[str] = []
    steps = [
        _lookup_step(model, piece)
        if is_tbe(piece.nodes[0])
        else _graph_step(model, piece, pieces, engine, files, notes)
        for piece in pieces
    ]
    submodules, seen = [], Counter[str]()
    for device, run in groupby(zip(pieces, steps, strict=True), key=lambda pair: pair[0].device):
        kind = {"cpu": "cpu", "cuda:0": "gpu"}.get(device, device.replace("cuda:", "gpu"))
        seen[kind] += 1
        submodules.append(
            Submodule(kind if seen[kind] == 1 else f"{kind}_{seen[kind]}", device, tuple(s for _, s in run))
        )
    return Written(tuple(submodules), _boundary(model, submodules), notes)


def _lookup_step(model: ModelGraph, piece: Piece) -> LookupStep:
    def source(nodes: Any) -> Source:
        return Source(model.name_of(nodes[0]), *(node and model.name_of(node) for node in nodes[1:]))

    return LookupStep(
        tuple(Group(model.name_of(n), lookups_of(n), tuple(map(source, n.args))) for n in piece.nodes)
    )


def _graph_step(
    model: ModelGraph, piece: Piece, pieces: list[Piece], asked: str, files: Blobs, notes: list[str]
) -> GraphStep:
    try:
        program, inputs, outputs = extract(model, piece, pieces)
    except Exception as error:
        raise ExportError(
            f"The graph can't be cut around its lookups: {_cause(error)} "
            "Sizes that depend on data are the usual cause: pad to a fixed length."
        ) from error

    def convert(engine: Engine) -> Any:
        suffix, converter = CONVERTERS[engine]
        return files.put([converter(program)], suffix)

    saved: dict[Engine, Any] = {"torch": convert("torch")}
    engine: Any = ("onnx" if piece.device == "cpu" else "torch") if asked == "auto" else asked
    try:
        saved[engine] = saved.get(engine) or convert(engine)
    except OSError:
        raise
    except Exception as error:
        if asked != "auto":
            raise ExportError(
                f"The model doesn't convert to {asked}: {_cause(error)} Use format 'torch'."
            ) from error
        notes.append(f"A step runs on torch, since it doesn't convert to ONNX: {_cause(error)}")
        engine = "torch"
    return GraphStep(
        tuple(map(model.name_of, inputs)), tuple(map(model.name_of, outputs)), engine, saved, piece.once
    )


def _cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    return lines[0][:300].rstrip(".:") + "."


def _boundary(model: ModelGraph, submodules: list[Submodule]) -> tuple[Crossing, ...]:
    nodes: dict[str, Node] = {model.name_of(node): node for node in model.graph.nodes}
    made_by = {name: sub.name for sub in submodules for step in sub.steps for name in step.outputs}
    uses = [(name, sub.name) for sub in submodules for step in sub.steps for name in step.inputs]
    uses += [(model.name_of(node), "response") for node in model.results]
    return tuple(
        Crossing(model.tensor(nodes[name]), made_by.get(name, "request"), user)
        for name, user in dict.fromkeys(uses)
    )

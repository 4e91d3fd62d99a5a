"""Take an entry's dense part from float to int8 or bf16, and back."""

from collections.abc import Callable

from msgspec.structs import replace

from tierserve.export.engines.bf16 import to_bf16
from tierserve.export.engines.choice import LOW_PRECISIONS, ONNX, ONNX_BF16, ONNX_INT8
from tierserve.export.engines.int8 import to_int8
from tierserve.serving.folder.manifest import Engine, Entry, GraphStep
from tierserve.tables.store.blobs import Blobs

_REWRITES: dict[Engine, Callable[[bytes], bytes]] = {ONNX_INT8: to_int8, ONNX_BF16: to_bf16}


def in_low_precision(entry: Entry, engine: Engine, files: Blobs) -> Entry:
    """Move an entry from ONNX to this engine. Verify it first, since the new error hides a wrong graph."""

    def lowered(step: GraphStep) -> GraphStep:
        blob = files.put([_REWRITES[engine](files.read(step.files[ONNX]))], "onnx")
        return replace(step, engine=engine, files=step.files | {engine: blob})

    return map_graph_steps(entry, lowered)


def in_float(entry: Entry) -> Entry:
    """Return the entry with any step in int8 or bf16 on the float file that it was made from."""

    def restored(step: GraphStep) -> GraphStep:
        if step.engine in LOW_PRECISIONS:
            return replace(step, engine=ONNX)
        return step

    return map_graph_steps(entry, restored)


def map_graph_steps(entry: Entry, change: Callable[[GraphStep], GraphStep]) -> Entry:
    """Return the entry with each of its graph steps changed."""
    submodules = []
    for submodule in entry.submodules:
        steps = []
        for step in submodule.steps:
            if isinstance(step, GraphStep):
                step = change(step)
            steps.append(step)
        submodules.append(replace(submodule, steps=tuple(steps)))
    return replace(entry, submodules=tuple(submodules))

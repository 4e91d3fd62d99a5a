"""Each engine's converter. A new engine gets a line here, and a loader in the runtime."""

from collections.abc import Callable
from typing import NamedTuple

from torch.export import ExportedProgram

from tierserve.export.engines.choice import ONNX, TORCH, TORCHSCRIPT
from tierserve.export.engines.to_onnx import to_onnx
from tierserve.export.engines.to_torch import to_torch
from tierserve.export.engines.to_torchscript import to_torchscript
from tierserve.serving.folder.manifest import Engine
from tierserve.tables.spec import Blob
from tierserve.tables.store.blobs import Blobs


class _Converter(NamedTuple):
    suffix: str
    convert: Callable[[ExportedProgram], bytes]


_CONVERTERS: dict[Engine, _Converter] = {
    TORCH: _Converter("pt2", to_torch),
    TORCHSCRIPT: _Converter("pt", to_torchscript),
    ONNX: _Converter("onnx", to_onnx),
}


def save_for_engine(program: ExportedProgram, engine: Engine, files: Blobs) -> Blob:
    """Convert a step's program, and store the file. A converter may change the program, or raise anything."""
    converter = _CONVERTERS[engine]
    return files.put([converter.convert(program)], converter.suffix)

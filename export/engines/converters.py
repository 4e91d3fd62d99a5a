"""A step's `torch.export` program in each engine's file format."""

import io
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram

from tierserve.export.capture.captured import save_program
from tierserve.export.capture.graph import ancestors
from tierserve.export.patches.quiet import quiet
from tierserve.serving.folder.manifest import Engine

aten = torch.ops.aten


def _onnx(program: ExportedProgram) -> bytes:
    import onnxruntime
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    _keep_integers_exact(program.graph_module)
    with quiet():
        converted = torch.onnx.export(program, dynamo=True, verbose=False)
        assert converted is not None
        ClearMetadataAndDocStringPass()(converted.model)  # it holds the paths of files
        data: bytes = converted.model_proto.SerializeToString()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    onnxruntime.InferenceSession(
        data, options, providers=["CPUExecutionProvider"]
    )  # raises if it lacks a kernel
    return data


def _keep_integers_exact(module: torch.fx.GraphModule) -> None:
    """ONNX takes some integer ops through floats. Small example ids don't show it, and large ones would."""
    node: Any
    hashed = ancestors(
        node for node in module.graph.nodes if _op(node) in ("remainder", "fmod", "bitwise_and")
    )
    for node in module.graph.nodes:
        if getattr(node.meta.get("val"), "dtype", None) not in (torch.int32, torch.int64):
            continue
        if _op(node) == "div" and node.kwargs.get("rounding_mode") == "floor":
            node.target, node.kwargs = aten.floor_divide.default, {}
        elif _op(node) == "div" or (_op(node) in ("sum", "prod", "pow") and node in hashed):
            raise NotImplementedError(f"ONNX would round large integers in {node.target}")
    module.recompile()


def _op(node: torch.fx.Node) -> str:
    return getattr(node.target, "_opname", "")


def _torchscript(program: ExportedProgram) -> bytes:
    """Scripted, not traced, so that sizes stay dynamic. Its first argument is the device to run on."""
    module: Any = program.module(check_guards=False)
    graph = torch.fx.Graph()  # a new one, without the flattening of arguments, which can't be scripted
    device = graph.placeholder("device", torch.device)
    graph.output(graph.graph_copy(module.graph, {}))
    for node in list(graph.nodes):
        if node.target in (aten._assert_tensor_metadata.default, aten._assert_scalar.default):
            graph.erase_node(node)
            continue
        node.target = _script_target(node)
        node.type = torch.device if node is device else None
        node.args, node.kwargs = torch.fx.node.map_aggregate(
            (node.args, node.kwargs), lambda value: _scriptable(value, device)
        )
    file = io.BytesIO()
    with quiet():
        torch.jit.save(torch.jit.script(torch.fx.GraphModule(module, graph)), file)
    return file.getvalue()


def _script_target(node: torch.fx.Node) -> Any:
    if _op(node) in ("item", "_local_scalar_dense"):  # TorchScript must know which kind of number it is
        return {torch.SymInt: int, torch.SymBool: bool}.get(type(node.meta["val"]), float)
    return (
        aten.size if node.target is aten.sym_size.int else getattr(node.target, "overloadpacket", node.target)
    )


def _scriptable(value: Any, device: torch.fx.Node) -> Any:
    return device if isinstance(value, torch.device) else value


CONVERTERS: dict[Engine, tuple[str, Callable[[ExportedProgram], bytes]]] = {
    "torch": ("pt2", save_program),
    "torchscript": ("pt", _torchscript),
    "onnx": ("onnx", _onnx),
}

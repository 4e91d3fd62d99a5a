"""Convert a step's `torch.export` program to TorchScript."""

import io
import math

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.node import Argument, Target, map_aggregate

from tierserve.export.engines.node_info import op_name, value_of
from tierserve.export.engines.to_torch import in_aten
from tierserve.export.patches.quiet import quiet

aten = torch.ops.aten
_ASSERTIONS = (aten._assert_tensor_metadata.default, aten._assert_scalar.default)
_TENSOR_TO_NUMBER_OPS = ("item", "_local_scalar_dense")
_SIZE_FUNCTIONS: dict[Target, Target] = {
    aten.sym_size.int: aten.size,
    aten.sym_numel.default: aten.numel,
    torch.sym_min: min,
    torch.sym_max: max,
    torch.sym_sum: sum,
    torch.sym_float: float,
    torch.sym_int: int,
    math.trunc: int,
    torch.sym_not: aten.__getattr__("__not__"),
}


def to_torchscript(program: ExportedProgram) -> bytes:
    """Return a TorchScript file, whose first argument is the device to run on.

    The graph is scripted, not traced, so that its sizes stay dynamic.
    """
    with in_aten(program):
        module = program.module(check_guards=False)
    # The module's own graph flattens its arguments, which can't be scripted. A copy doesn't.
    graph = torch.fx.Graph()
    device = graph.placeholder("device", torch.device)
    graph.output(graph.graph_copy(module.graph, {}))

    for node in list(graph.nodes):
        if node.target in _ASSERTIONS:
            graph.erase_node(node)
        elif node is not device:
            node.target = _scriptable_target(node)
            node.type = None
            _use_device_argument(node, device)

    file = io.BytesIO()
    with quiet():
        scripted = torch.jit.script(torch.fx.GraphModule(module, graph))
        torch.jit.save(scripted, file)
    return file.getvalue()


def _scriptable_target(node: Node) -> Target:
    target: Target
    if op_name(node) in _TENSOR_TO_NUMBER_OPS:
        target = _number_type(node)  # TorchScript must know which kind of number it gets
    elif node.target in _SIZE_FUNCTIONS:
        target = _SIZE_FUNCTIONS[node.target]
    else:
        target = getattr(node.target, "overloadpacket", node.target)
    return target


def _number_type(node: Node) -> type:
    value = value_of(node)
    if isinstance(value, torch.SymInt):
        return int
    if isinstance(value, torch.SymBool):
        return bool
    return float


def _use_device_argument(node: Node, device: Node) -> None:
    """Put the graph's `device` argument in place of every device that the node was captured with."""

    def replaced(argument: Argument) -> Argument:
        if isinstance(argument, torch.device):
            return device
        return argument

    node.args = map_aggregate(node.args, replaced)
    node.kwargs = map_aggregate(node.kwargs, replaced)

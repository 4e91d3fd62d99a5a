"""Mark an ONNX step's large linear layers to run in bf16, with the elementwise ops that follow them.

All else stays in float on ONNX Runtime: what is done to raw inputs, integers and indices, and a small last
layer. The weights are stored in float, so the same file serves a machine that has no bf16.
"""

from onnx import NodeProto

from tierserve.export.engines.onnx_graph import OnnxGraph, Shape, mark_nodes
from tierserve.serving.runtime.stages import InBf16

_ELEMENTWISE_OPS = ("Relu", "Add", "Mul")


def to_bf16(saved: bytes) -> bytes:
    graph = OnnxGraph(saved)
    in_stage: set[str] = set()  # the results of the marked nodes since the last unmarked one
    for node in graph.nodes:
        follows_layer = node.op_type in _ELEMENTWISE_OPS and not in_stage.isdisjoint(node.input)
        rows = None
        if follows_layer or graph.large_linear_layer(node) is not None:
            rows = _rows_of(graph, node)
        if rows is None:
            in_stage.clear()
        else:
            mark_nodes([node], InBf16(rows))
            in_stage.update(node.output)
    return graph.saved()


def _rows_of(graph: OnnxGraph, node: NodeProto) -> Shape | None:
    """Return the axes that number a node's rows, if it treats each row alike and its sizes always fit.

    Such a node can't fail because of a request. Only ONNX Runtime's errors are told apart by their cause.
    """
    result = graph.float_shape(node.output[0])
    varying = [name for name in node.input if graph.constant(name) is None]
    if not result or not varying:
        return None
    for name in varying:
        shape = graph.float_shape(name)
        if not shape or shape[:-1] != result[:-1] or not isinstance(shape[-1], int):
            return None

    operands = list(node.input)
    if node.op_type not in _ELEMENTWISE_OPS:
        del operands[1]  # the weight
    for name in operands:
        constant = graph.constant(name)
        if constant is not None and constant.shape[:-1] not in ((), (1,)):
            return None
    return result[:-1]

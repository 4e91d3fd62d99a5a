"""An ONNX step's large linear layers in int8.

Each row of activations is scaled by its own largest value, so no score depends on its neighbours in
the batch, as it would under ONNX Runtime's dynamic quantization. No calibration data is needed.
"""

from collections.abc import Callable
from typing import Any, Final

import numpy as np
import onnx
from msgspec.structs import replace
from onnx import helper, numpy_helper

from tierserve.serving.folder.manifest import Entry, GraphStep
from tierserve.tables.store.blobs import Blobs

INT8: Final = "onnx-int8"
_MIN_WEIGHTS = 16_384  # a smaller layer gains less than its scaling costs
# Without VNNI, two products of a u8 and an s8 are summed in 16 bits. 7-bit weights can't overflow that.
_WEIGHT_STEPS = 63
_TINY = np.float32(1e-30)  # for a row of zeros
_NEVER_NEGATIVE = ("Relu", "Sigmoid", "Softmax")


def in_int8(entry: Entry, files: Blobs) -> Entry:
    """An entry on ONNX that has been verified, since int8's error would hide a wrong graph."""

    def quantized(step: GraphStep) -> GraphStep:
        blob = files.put([_quantize_linears(files.read(step.files["onnx"]))], "onnx")
        return replace(step, engine=INT8, files=step.files | {INT8: blob})

    return _each_graph(entry, quantized)


def in_float(entry: Entry) -> Entry:
    return _each_graph(entry, lambda step: replace(step, engine="onnx") if step.engine == INT8 else step)


def _each_graph(entry: Entry, change: Callable[[GraphStep], GraphStep]) -> Entry:
    submodules = [
        replace(submodule, steps=tuple(change(s) if isinstance(s, GraphStep) else s for s in submodule.steps))
        for submodule in entry.submodules
    ]
    return replace(entry, submodules=tuple(submodules))


def _quantize_linears(data: bytes) -> bytes:
    model = onnx.load_from_string(data)
    graph = model.graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    unsigned = {node.output[0] for node in graph.node if node.op_type in _NEVER_NEGATIVE}
    nodes = []
    for node in graph.node:
        weight = _weight(node, stored)
        nodes += [node] if weight is None else _linear(node, weight, node.input[0] in unsigned, graph)
    graph.ClearField("node")
    graph.node.extend(nodes)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return _without_unused_weights(model)


def _weight(node: Any, stored: dict[str, Any]) -> Any:
    """[inputs, outputs], if the node multiplies rows by a large float32 matrix."""
    options = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    plain = options.get("alpha", 1) == options.get("beta", 1) == 1 and not options.get("transA")
    if node.op_type not in ("Gemm", "MatMul") or node.input[1] not in stored or not plain:
        return None
    weight = numpy_helper.to_array(stored[node.input[1]])
    if weight.ndim != 2 or weight.dtype != np.float32 or weight.size < _MIN_WEIGHTS:
        return None
    return weight.T if options.get("transB") else weight


def _linear(node: Any, weight: Any, unsigned: bool, graph: Any) -> list[Any]:
    nodes: list[Any] = []

    def constant(value: Any) -> str:
        graph.initializer.append(numpy_helper.from_array(np.asarray(value), f"int8_{len(graph.initializer)}"))
        return str(graph.initializer[-1].name)

    def op(kind: str, *inputs: str, **options: Any) -> str:
        nodes.append(helper.make_node(kind, inputs, [f"{node.output[0]}_int8_{len(nodes)}"], **options))
        return str(nodes[-1].output[0])

    rows, one, last = node.input[0], constant(np.float32(1)), constant([-1])
    largest = op("ReduceMax", rows, last)
    if not unsigned:
        largest = op("Max", largest, op("Neg", op("ReduceMin", rows, last)))
    steps, zero = (255, constant(np.uint8(0))) if unsigned else (127, constant(np.uint8(128)))
    scale = op("Add", op("Mul", largest, constant(np.float32(1 / steps))), constant(_TINY))
    if unsigned and node.op_type == "Gemm":  # the same, in one pass over the rows
        codes = op("QuantizeLinear", rows, op("Squeeze", scale, last), axis=0)
    else:
        codes = op("QuantizeLinear", op("Mul", rows, op("Reciprocal", scale)), one, zero)
    column_scales = np.abs(weight).max(axis=0) / np.float32(_WEIGHT_STEPS) + _TINY
    weights = constant(np.rint(weight / column_scales).astype(np.int8))
    product = op(
        "MatMulIntegerToFloat", codes, weights, one, constant(column_scales), zero, domain="com.microsoft"
    )
    result = op("Mul", product, scale)
    if len(node.input) > 2 and node.input[2]:
        op("Add", result, node.input[2])
    nodes[-1].output[0] = node.output[0]
    return nodes


def _without_unused_weights(model: Any) -> bytes:
    import onnx_ir
    from onnx_ir.passes.common import RemoveUnusedNodesPass

    cleaned = RemoveUnusedNodesPass()(onnx_ir.from_proto(model)).model
    return bytes(onnx_ir.to_proto(cleaned).SerializeToString())

"""An ONNX step's large linear layers in int8.

Each row of activations is scaled by its own largest value, so no score depends on its neighbours in
the batch, as it would under ONNX Runtime's dynamic quantization. No calibration data is needed.
"""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

_MIN_WEIGHTS = 16_384  # a smaller layer gains less than its scaling costs
# Without VNNI, two products of a u8 and an s8 are summed in 16 bits. 7-bit weights can't overflow that.
_WEIGHT_STEPS = 63
_TINY = np.float32(1e-30)  # for a row of zeros
_KEEP_SIGN = ("Relu", "Sigmoid", "Softmax")


def quantize_linears(data: bytes) -> bytes:
    model = onnx.load_from_string(data)
    graph = model.graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    unsigned = {node.output[0] for node in graph.node if node.op_type in _KEEP_SIGN}
    nodes = []
    for node in graph.node:
        weight = _weight(node, stored)
        nodes += [node] if weight is None else _in_int8(node, weight, node.input[0] in unsigned, graph)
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


def _in_int8(node: Any, weight: Any, unsigned: bool, graph: Any) -> list[Any]:
    nodes: list[Any] = []

    def constant(value: Any) -> str:
        graph.initializer.append(numpy_helper.from_array(np.asarray(value), f"int8_{len(graph.initializer)}"))
        return str(graph.initializer[-1].name)

    def op(kind: str, *inputs: str, domain: str = "") -> str:
        nodes.append(helper.make_node(kind, inputs, [f"{node.output[0]}_int8_{len(nodes)}"], domain=domain))
        return str(nodes[-1].output[0])

    rows, one, last = node.input[0], constant(np.float32(1)), constant([-1])
    largest = op("ReduceMax", rows, last)
    if not unsigned:
        largest = op("Max", largest, op("Neg", op("ReduceMin", rows, last)))
    steps, zero = (255, constant(np.uint8(0))) if unsigned else (127, constant(np.uint8(128)))
    scale = op("Add", op("Mul", largest, constant(np.float32(1 / steps))), constant(_TINY))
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

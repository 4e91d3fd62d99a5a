"""Quantize an ONNX step's large linear layers to int8.

Each row of activations is scaled by its own largest value, so no score depends on its neighbours in
the batch, as it would under ONNX Runtime's dynamic quantization. No calibration data is needed.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx
from msgspec.structs import replace
from numpy.typing import ArrayLike
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from tierserve.export.engines.choice import ONNX, ONNX_INT8
from tierserve.serving.folder.manifest import Entry, GraphStep
from tierserve.tables.formats import Floats
from tierserve.tables.store.blobs import Blobs

_MIN_WEIGHTS = 16_384  # a smaller layer gains less than its scaling costs
# Without VNNI, two products of a u8 and an s8 are summed in 16 bits. 7-bit weights can't overflow that.
_WEIGHT_STEPS = 63
_TINY = np.float32(1e-30)  # added to every scale, so that a row of zeros divides by no zero
_NEVER_NEGATIVE_OPS = ("Relu", "Sigmoid", "Softmax")
_RUNTIME_DOMAIN = "com.microsoft"  # of ONNX Runtime's own ops


def in_int8(entry: Entry, files: Blobs) -> Entry:
    """Return an entry on ONNX with its steps in int8. Verify it first: int8's error hides a wrong graph."""

    def quantized(step: GraphStep) -> GraphStep:
        data = _quantize_linear_layers(files.read(step.files[ONNX]))
        blob = files.put([data], "onnx")
        return replace(step, engine=ONNX_INT8, files=step.files | {ONNX_INT8: blob})

    return map_graph_steps(entry, quantized)


def in_float(entry: Entry) -> Entry:
    """Return the entry with any int8 step on the float file that it was made from."""

    def unquantized(step: GraphStep) -> GraphStep:
        if step.engine == ONNX_INT8:
            return replace(step, engine=ONNX)
        return step

    return map_graph_steps(entry, unquantized)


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


class _LinearLayer(NamedTuple):
    """A node that computes `rows @ weight + bias`. The strings name values in the ONNX graph."""

    rows: str
    weight: Floats  # of shape [inputs, outputs]
    bias: str | None
    output: str
    rows_are_a_matrix: bool  # as a Gemm's are; a MatMul's may have more axes


def _quantize_linear_layers(data: bytes) -> bytes:
    model = onnx.load_from_string(data)
    graph = model.graph
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    never_negative: set[str] = set()
    for node in graph.node:
        if node.op_type in _NEVER_NEGATIVE_OPS:
            never_negative.update(node.output)

    nodes = []
    for node in graph.node:
        layer = _as_large_linear_layer(node, initializers)
        if layer is None:
            nodes.append(node)
        else:
            nodes += _int8_nodes(layer, graph, unsigned=layer.rows in never_negative)
    graph.ClearField("node")
    graph.node.extend(nodes)
    model.opset_import.append(helper.make_opsetid(_RUNTIME_DOMAIN, 1))
    return _without_unused_weights(model)


def _as_large_linear_layer(node: NodeProto, initializers: dict[str, TensorProto]) -> _LinearLayer | None:
    """Return the layer, if the node multiplies rows by a large, stored float32 matrix."""
    if node.op_type not in ("Gemm", "MatMul"):
        return None
    rows, weight_name, *optional_inputs = node.input
    if weight_name not in initializers:
        return None
    attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    if attributes.get("alpha", 1) != 1 or attributes.get("beta", 1) != 1 or attributes.get("transA"):
        return None
    weight = numpy_helper.to_array(initializers[weight_name])
    if weight.ndim != 2 or weight.dtype != np.float32 or weight.size < _MIN_WEIGHTS:
        return None
    if attributes.get("transB"):
        weight = weight.T
    bias = next(iter(optional_inputs), None)
    (output,) = node.output
    return _LinearLayer(rows, weight, bias, output, rows_are_a_matrix=node.op_type == "Gemm")


class _NodeList:
    """The nodes that take one layer's place. Each method returns the name of the value that it adds."""

    def __init__(self, graph: GraphProto, prefix: str) -> None:
        self._graph = graph
        self._prefix = prefix
        self.nodes: list[NodeProto] = []

    def constant(self, value: ArrayLike) -> str:
        name = f"int8_{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def op(self, op_type: str, *inputs: str, domain: str | None = None, axis: int | None = None) -> str:
        name = f"{self._prefix}_int8_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], domain=domain, axis=axis))
        return name


def _int8_nodes(layer: _LinearLayer, graph: GraphProto, unsigned: bool) -> list[NodeProto]:
    """Return nodes that compute the layer in int8. Rows that are `unsigned` get all 8 bits for their size."""
    add = _NodeList(graph, layer.output)
    one = add.constant(np.float32(1))
    last_axis = add.constant([-1])

    # Find each row's scale.
    largest = add.op("ReduceMax", layer.rows, last_axis)
    if unsigned:
        steps = 255
        zero_point = add.constant(np.uint8(0))
    else:
        steps = 127
        zero_point = add.constant(np.uint8(128))
        smallest = add.op("ReduceMin", layer.rows, last_axis)
        largest = add.op("Max", largest, add.op("Neg", smallest))
    row_scales = add.op("Mul", largest, add.constant(np.float32(1 / steps)))
    row_scales = add.op("Add", row_scales, add.constant(_TINY))

    # Quantize the rows. Both ways give the same codes, but the first takes one pass over the rows.
    if unsigned and layer.rows_are_a_matrix:
        flat_scales = add.op("Squeeze", row_scales, last_axis)
        row_codes = add.op("QuantizeLinear", layer.rows, flat_scales, axis=0)
    else:
        scaled_rows = add.op("Mul", layer.rows, add.op("Reciprocal", row_scales))
        row_codes = add.op("QuantizeLinear", scaled_rows, one, zero_point)

    # Quantize the weight, with a scale for each column.
    scales = np.abs(layer.weight).max(axis=0) / np.float32(_WEIGHT_STEPS) + _TINY
    weight_codes = add.constant(np.rint(layer.weight / scales).astype(np.int8))
    column_scales = add.constant(scales)

    # Multiply the codes, and scale the rows back.
    product = add.op(
        "MatMulIntegerToFloat",
        row_codes,
        weight_codes,
        one,
        column_scales,
        zero_point,
        domain=_RUNTIME_DOMAIN,
    )
    result = add.op("Mul", product, row_scales)
    if layer.bias:
        add.op("Add", result, layer.bias)
    last_node = add.nodes[-1]
    last_node.output[:] = [layer.output]
    return add.nodes


def _without_unused_weights(model: ModelProto) -> bytes:
    import onnx_ir
    from onnx_ir.passes.common import RemoveUnusedNodesPass

    cleaned = RemoveUnusedNodesPass()(onnx_ir.from_proto(model)).model
    return bytes(onnx_ir.to_proto(cleaned).SerializeToString())

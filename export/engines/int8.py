"""Quantize an ONNX step's large linear layers to int8.

Each row of activations is scaled by its own largest value, so no score depends on its neighbours in
the batch, as it would under ONNX Runtime's dynamic quantization. No calibration data is needed.

ONNX Runtime has no op that scales rows, and takes a pass over the batch for each part of the job. So those
nodes, with the elementwise ones before them, are marked for a kernel that takes one.
"""

from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, helper

from tierserve.export.engines.onnx_graph import LinearLayer, NodeList, OnnxGraph, Shape, mark_nodes
from tierserve.serving.runtime.stages import QuantizeRows
from tierserve.tables.kernels.activations import OPS, TINY

# Without VNNI, two products of a u8 and an s8 are summed in 16 bits. 7-bit weights can't overflow that.
_WEIGHT_STEPS = 63
_NEVER_NEGATIVE_OPS = ("Relu", "Sigmoid", "Softmax")
_RUNTIME_DOMAIN = "com.microsoft"  # of ONNX Runtime's own ops
_MAX_FUSED_OPS = 6


class _CodedRows(NamedTuple):
    """The names of some rows' codes and scales."""

    codes: str
    scales: str
    zero_point: int


def to_int8(saved: bytes) -> bytes:
    graph = OnnxGraph(saved)
    layers_of: dict[str, list[tuple[NodeProto, LinearLayer]]] = {}  # by the rows that they read
    for node in graph.nodes:
        layer = graph.large_linear_layer(node)
        if layer is not None:
            layers_of.setdefault(layer.rows, []).append((node, layer))

    for rows, layers in layers_of.items():
        first_node, _ = layers[0]
        coded = _quantize_rows(graph, rows, first_node, keeps_floats=graph.uses(rows) > len(layers))
        for node, layer in layers:
            graph.replace([node], _int8_layer(graph, layer, coded))
    graph.model.opset_import.append(helper.make_opsetid(_RUNTIME_DOMAIN, 1))
    return graph.saved()


def _quantize_rows(graph: OnnxGraph, rows: str, first_reader: NodeProto, keeps_floats: bool) -> _CodedRows:
    """Add the nodes that quantize these rows. Rows that are never negative get all 8 bits for their size."""
    zero_point = 0 if graph.producer(rows, *_NEVER_NEGATIVE_OPS) else 128
    constant = graph.add_constant
    add = NodeList(graph)
    largest = add.op("ReduceMax", add.op("Abs", rows), constant([-1]))
    step = add.op("Mul", largest, constant(np.float32(1 / (255 - zero_point))))
    scales = add.op("Add", step, constant(TINY))
    scaled = add.op("Mul", rows, add.op("Reciprocal", scales))
    codes = add.op("QuantizeLinear", scaled, constant(np.float32(1)), constant(np.uint8(zero_point)))

    shape = graph.float_shape(rows)
    graph.declare(codes, shape, TensorProto.UINT8)
    graph.declare(scales, shape and (*shape[:-1], 1))
    fused, inputs = _elementwise_ops_before(graph, rows)
    if graph.constant(rows) is None:  # ONNX Runtime quantizes a constant once, when it loads the graph
        ops = tuple(node.op_type for node in fused)
        values = rows if fused and keeps_floats else None
        mark_nodes(fused + add.nodes, QuantizeRows(inputs, ops, zero_point, codes, scales, values))
    if fused:
        graph.replace(fused, fused + add.nodes)
    else:
        graph.replace([first_reader], [*add.nodes, first_reader])
    return _CodedRows(codes, scales, zero_point)


def _elementwise_ops_before(graph: OnnxGraph, rows: str) -> tuple[list[NodeProto], tuple[str, ...]]:
    """Return the chain of nodes that the kernel can take over, and its inputs in the kernel's order."""
    shape = graph.float_shape(rows)
    chain: list[NodeProto] = []
    operands: list[str] = []
    start = rows
    while shape and len(chain) < _MAX_FUSED_OPS:
        node = graph.producer(start, *OPS)
        if node is None or node.doc_string or (chain and graph.uses(start) > 1):
            break
        # Add and Mul commute, so the chain goes on through the input that has no other use, if there is one.
        inputs = sorted(node.input, key=graph.uses)
        whole = [name for name in inputs if graph.float_shape(name) == shape and graph.constant(name) is None]
        if not whole or not all(_spreads_over(graph, name, shape) for name in inputs):
            break
        start = whole[0]
        inputs.remove(start)
        chain.insert(0, node)
        operands = inputs + operands
    return chain, (start, *operands)


def _spreads_over(graph: OnnxGraph, operand: str, shape: Shape) -> bool:
    """Whether an operand has a value for each place in the rows, for each row, for each column or for all."""
    own = graph.float_shape(operand)
    if graph.constant(operand) is None:
        return own in (shape, (*shape[:-1], 1))
    return own is not None and all(size == 1 for size in own[:-1])


def _int8_layer(graph: OnnxGraph, layer: LinearLayer, rows: _CodedRows) -> list[NodeProto]:
    """Return nodes that multiply the codes by the weight's, which have a scale a column, and scale back."""
    constant = graph.add_constant
    column_scales = np.abs(layer.weight).max(axis=0) / np.float32(_WEIGHT_STEPS) + TINY
    weight_codes = np.rint(layer.weight / column_scales).astype(np.int8)
    add = NodeList(graph)
    product = add.op(
        "MatMulIntegerToFloat",
        rows.codes,
        constant(weight_codes),
        constant(np.float32(1)),  # it would apply a scale for each row in a pass of its own, after the bias
        constant(column_scales),
        constant(np.uint8(rows.zero_point)),
        domain=_RUNTIME_DOMAIN,
    )
    shape = graph.float_shape(layer.output)
    graph.declare(product, shape)
    if layer.bias:
        scaled = add.op("Mul", product, rows.scales)
        graph.declare(scaled, shape)
        add.op("Add", scaled, layer.bias, output=layer.output)
    else:
        add.op("Mul", product, rows.scales, output=layer.output)
    return add.nodes

"""What the rewrites of an ONNX graph share: questions about its values, and a way to write nodes."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

from tierserve.serving.runtime.stages import Mark, reads_of
from tierserve.tables.formats import Floats

Shape = tuple[int | str, ...]  # axes of the same name have the same size

_MIN_WEIGHTS = 16_384  # a smaller layer gains less from fewer bits than the conversions cost


class LinearLayer(NamedTuple):
    """A node that computes `rows @ weight + bias`. The strings name values in the graph."""

    rows: str
    weight: Floats  # of shape [inputs, outputs]
    bias: str | None
    output: str


class OnnxGraph:
    """An ONNX file that is being rewritten.

    Attributes:
        nodes: Its nodes, in an order in which they can run. Change them through `replace`.
    """

    def __init__(self, saved: bytes) -> None:
        self.model = onnx.load_from_string(saved)
        graph = self.model.graph
        self.nodes = list(graph.node)
        self._constants = {tensor.name: tensor for tensor in graph.initializer}
        self._infos = {value.name: value for value in (*graph.value_info, *graph.input, *graph.output)}
        self._outputs = {value.name for value in graph.output}
        self._producers: dict[str, NodeProto] = {}
        self._readers: dict[str, list[NodeProto]] = defaultdict(list)
        self._added = 0
        for node in self.nodes:
            self._link(node)

    def producer(self, value: str, *op_types: str) -> NodeProto | None:
        """Return the node that computes a value, if it has one of these types."""
        node = self._producers.get(value)
        if node is not None and node.op_type in op_types:
            return node
        return None

    def uses(self, value: str) -> int:
        """Return how often a value is read. Being an output of the graph counts as once."""
        return len(self._readers[value]) + (value in self._outputs)

    def only_reader(self, value: str) -> NodeProto | None:
        """Return the node that reads a value, if that is its one use."""
        if self.uses(value) == 1 and self._readers[value]:
            return self._readers[value][0]
        return None

    def constant(self, value: str) -> NDArray[Any] | None:
        if value in self._constants:
            return numpy_helper.to_array(self._constants[value])
        return None

    def float_shape(self, value: str) -> Shape | None:
        """Return the shape of a float32 value, if it is one and each axis has a size or a name."""
        if value in self._constants:
            tensor = self._constants[value]
            return tuple(tensor.dims) if tensor.data_type == TensorProto.FLOAT else None
        if value not in self._infos:
            return None
        kind = self._infos[value].type.tensor_type
        shape = tuple(axis.dim_param or axis.dim_value for axis in kind.shape.dim)
        if kind.elem_type == TensorProto.FLOAT and kind.HasField("shape") and all(shape):
            return shape
        return None

    def large_linear_layer(self, node: NodeProto) -> LinearLayer | None:
        """Return the layer, if the node multiplies rows by a large, stored float32 matrix."""
        if node.op_type not in ("Gemm", "MatMul"):
            return None
        rows, weight_name, *optional_inputs = node.input
        weight = self.constant(weight_name)
        if weight is None or weight.ndim != 2 or weight.dtype != np.float32 or weight.size < _MIN_WEIGHTS:
            return None
        if attribute(node, "alpha", 1) != 1 or attribute(node, "beta", 1) != 1 or attribute(node, "transA"):
            return None
        if attribute(node, "transB"):
            weight = weight.T
        return LinearLayer(rows, weight, next(iter(optional_inputs), None), node.output[0])

    def new_name(self) -> str:
        """Return a name that no value has, even one from an earlier rewrite."""
        while True:
            self._added += 1
            name = f"rewritten_{self._added}"
            if name not in self._producers and name not in self._constants:
                return name

    def add_constant(self, value: ArrayLike) -> str:
        name = self.new_name()
        self.model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        self._constants[name] = self.model.graph.initializer[-1]
        return name

    def declare(self, value: str, shape: Shape | None, elem_type: int = TensorProto.FLOAT) -> None:
        """Give a new value a type, without which it can't pass from one stage to the next."""
        self._infos[value] = helper.make_tensor_value_info(value, elem_type, shape)
        self.model.graph.value_info.append(self._infos[value])

    def replace(self, old: Sequence[NodeProto], new: Sequence[NodeProto]) -> None:
        """Remove the old nodes, and put the new ones where the last of those was."""
        for node in old:
            place = next(number for number, each in enumerate(self.nodes) if each is node)
            del self.nodes[place]
            for value in reads_of(node):
                self._readers[value].remove(node)
        self.nodes[place:place] = new
        for node in new:
            self._link(node)

    def saved(self) -> bytes:
        """Return the file, without the nodes and weights that nothing uses any more."""
        import onnx_ir
        from onnx_ir.passes.common import RemoveUnusedNodesPass

        self.model.graph.ClearField("node")
        self.model.graph.node.extend(self.nodes)
        cleaned = RemoveUnusedNodesPass()(onnx_ir.from_proto(self.model)).model
        return bytes(onnx_ir.to_proto(cleaned).SerializeToString())

    def _link(self, node: NodeProto) -> None:
        for value in node.output:
            self._producers[value] = node
        for value in reads_of(node):
            self._readers[value].append(node)


class NodeList:
    """New nodes for a graph."""

    def __init__(self, graph: OnnxGraph) -> None:
        self._graph = graph
        self.nodes: list[NodeProto] = []

    def op(self, op_type: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        """Add a node, and return the name of its result."""
        output = output or self._graph.new_name()
        self.nodes.append(helper.make_node(op_type, inputs, [output], **attributes))
        return output


def attribute(node: NodeProto, name: str, default: object = None) -> Any:
    for each in node.attribute:
        if each.name == name:
            return helper.get_attribute_value(each)
    return default


def mark_nodes(nodes: Iterable[NodeProto], mark: Mark) -> None:
    """Make these nodes a stage of their own when the graph is served. They must lie together."""
    text = msgspec.json.encode(mark).decode()
    for node in nodes:
        node.doc_string = text

"""Find an ONNX graph's dot-product interactions, and mark each for the kernel that computes it in one pass.

An interaction multiplies each example's vectors by their own transpose, and picks some of the products:
`dots[:, rows, columns]` or `dots.flatten(1)[:, places]`, with indices that are constant.
"""

import math
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from onnx import NodeProto

from tierserve.export.engines.onnx_graph import NodeList, OnnxGraph, attribute, mark_nodes
from tierserve.serving.runtime.stages import PairwiseDots
from tierserve.tables.formats import Ints
from tierserve.tables.kernels.interaction import MIN_DIM

_MAX_VECTORS = 128  # more are a job for a matrix library
_MAX_PARTS = 4  # ONNX Runtime joins more than these in less time than it takes to hand them over
_RESHAPES = ("Reshape", "Unsqueeze", "Flatten")


class _Vectors(NamedTuple):
    """A float32 value of shape [examples, count, dim]."""

    name: str
    examples: int | str
    count_each: int
    dim: int


def fuse_interactions(saved: bytes) -> bytes:
    graph = OnnxGraph(saved)
    is_changed = False
    for node in list(graph.nodes):
        found = _picked_by_two_indices(graph, node) or _picked_when_flat(graph, node)
        if found is not None:
            vectors, pairs = found
            _fuse(graph, node, vectors, pairs)
            is_changed = True
    if is_changed:
        return graph.saved()
    return saved


def _picked_by_two_indices(graph: OnnxGraph, node: NodeProto) -> tuple[_Vectors, Ints] | None:
    """torch's converter moves the examples' axis last, gathers, and moves it back."""
    if node.op_type != "Transpose" or attribute(node, "perm") != [1, 0]:
        return None
    gather = graph.producer(node.input[0], "GatherND")
    if gather is None or attribute(gather, "batch_dims"):
        return None
    moved = graph.producer(gather.input[0], "Transpose")
    if moved is None or attribute(moved, "perm") != [1, 2, 0]:
        return None
    vectors = _multiplied_by_themselves(graph, moved.input[0])
    pairs = _indices(graph, gather.input[1], vectors.count_each) if vectors else None
    if vectors is None or pairs is None or pairs.shape[1:] != (2,):
        return None
    return vectors, pairs


def _picked_when_flat(graph: OnnxGraph, node: NodeProto) -> tuple[_Vectors, Ints] | None:
    if node.op_type != "Gather" or attribute(node, "axis") not in (1, -1):
        return None
    flattened = graph.producer(node.input[0], *_RESHAPES)
    vectors = _multiplied_by_themselves(graph, flattened.input[0]) if flattened else None
    if vectors is None or graph.float_shape(node.input[0]) != (vectors.examples, vectors.count_each**2):
        return None
    places = _indices(graph, node.input[1], vectors.count_each**2)
    if places is None or places.ndim != 1:
        return None
    return vectors, np.stack(np.divmod(places, vectors.count_each), axis=1)


def _indices(graph: OnnxGraph, value: str, size: int) -> Ints | None:
    """Return constant indices into an axis of this size, with negative ones counted from its start."""
    indices = graph.constant(value)
    if indices is None or indices.size == 0 or indices.min() < -size or indices.max() >= size:
        return None
    return indices.astype(np.int64) % size


def _multiplied_by_themselves(graph: OnnxGraph, dots: str) -> _Vectors | None:
    """Return `x`, if the value is `x @ x.mT`, nothing else needs it whole, and `x` suits the kernel."""
    product = graph.producer(dots, "MatMul")
    if product is None or graph.uses(dots) > 1:
        return None
    name, other = product.input
    transposed = graph.producer(other, "Transpose")
    if transposed is None or transposed.input[0] != name or attribute(transposed, "perm") != [0, 2, 1]:
        return None
    match graph.float_shape(name):
        case (examples, int(count), int(dim)) if count <= _MAX_VECTORS and dim >= MIN_DIM:
            if graph.constant(name) is None:
                return _Vectors(name, examples, count, dim)
    return None


def _parts_of(graph: OnnxGraph, vectors: _Vectors) -> list[tuple[str, int]]:
    """Return the values that the vectors were copied from, each with its number of vectors an example."""
    whole = [(vectors.name, vectors.count_each)]
    joined = graph.producer(_before_reshapes(graph, vectors.name), "Concat")
    if joined is None or attribute(joined, "axis") != 1 or len(joined.input) > _MAX_PARTS:
        return whole
    parts = []
    for name in joined.input:
        source = _before_reshapes(graph, name)
        size = _example_size(graph, source, vectors.examples)
        if size is None or size % vectors.dim or graph.constant(source) is not None:
            return whole
        parts.append((source, size // vectors.dim))
    return parts


def _before_reshapes(graph: OnnxGraph, value: str) -> str:
    """Return the earliest value that has the same numbers for the same examples."""
    shape = graph.float_shape(value)
    while shape and (reshape := graph.producer(value, *_RESHAPES)):
        if _example_size(graph, reshape.input[0], shape[0]) is None:
            break
        value = reshape.input[0]
    return value


def _example_size(graph: OnnxGraph, value: str, examples: int | str) -> int | None:
    """Return the floats that a value has for one example, if that is its first axis and no other varies."""
    shape = graph.float_shape(value)
    if not shape or shape[0] != examples or any(isinstance(size, str) for size in shape[1:]):
        return None
    return math.prod(map(int, shape[1:]))


def _fuse(graph: OnnxGraph, picker: NodeProto, vectors: _Vectors, pairs: Ints) -> None:
    """Put marked nodes in the place of the one that ends the interaction. Those before it fall out of use."""
    names, counts = zip(*_parts_of(graph, vectors), strict=True)
    add = NodeList(graph)
    parts = []
    for name, count in zip(names, counts, strict=True):
        parts.append(add.op("Reshape", name, graph.add_constant([-1, count, vectors.dim])))
    joined = add.op("Concat", *parts, axis=1)
    dots = add.op("MatMul", joined, add.op("Transpose", joined, perm=[0, 2, 1]))
    places = graph.add_constant(pairs[:, 0] * vectors.count_each + pairs[:, 1])
    picked = add.op("Gather", add.op("Flatten", dots), places, axis=1, output=picker.output[0])
    mark = PairwiseDots(names, counts, vectors.dim, tuple(map(tuple, pairs.tolist())), picked)
    replaced = [picker]

    # The products are usually appended to the dense features, and the kernel can write them there.
    reader = graph.only_reader(picked)
    if reader is not None and reader.op_type == "Concat" and attribute(reader, "axis") in (1, -1):
        prefix, *appended = reader.input
        width = _example_size(graph, prefix, vectors.examples)
        if appended == [picked] and width is not None and graph.constant(prefix) is None:
            add.nodes.append(reader)
            replaced.append(reader)
            mark = replace(mark, output=reader.output[0], prefix=prefix, prefix_width=width)
    mark_nodes(add.nodes, mark)
    graph.replace(replaced, add.nodes)

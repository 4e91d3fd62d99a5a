"""For the write pass: make one piece of a split graph a `torch.export` program of its own."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch.export import Dim, ExportedProgram
from torch.fx import Node

from tierserve.export.capture.graph import ModelGraph, ancestors, is_size, is_size_check
from tierserve.export.passes.nodes import SizeArguments, arguments_of, makes_size_from_data, tensor_of
from tierserve.export.passes.split import Piece
from tierserve.export.patches.quiet import quiet

aten = torch.ops.aten
_SIZE_OP = aten.sym_size.int
_VIEW_OPS = (aten.view.default, aten._unsafe_view.default)
_EXAMPLE_SIZE = 11  # stands for a size that depends on data; torch would take 0 or 1 to be fixed


class Extracted(NamedTuple):
    """A piece's program, and the nodes of the whole graph that are its inputs and outputs."""

    program: ExportedProgram
    inputs: list[Node]
    outputs: list[Node]


def extract(model: ModelGraph, piece: Piece, pieces: list[Piece]) -> Extracted:
    """Export `piece`, which is one of the split graph's `pieces` and holds no lookup."""
    subgraph = _Subgraph(model, piece, pieces)
    inputs = [node for node in model.graph.nodes if node in subgraph.inputs]
    needed_later = _needed_after(model, piece, pieces)
    outputs = [node for node in piece.nodes if node in needed_later]

    examples = tuple(_example_of(node) for node in inputs)
    shapes = tuple(_dynamic_axes(model, node) for node in inputs)
    with quiet():
        module = _copy_to_module(model, subgraph, inputs, outputs)
        program = torch.export.export(module, examples, dynamic_shapes=shapes or None, strict=False)
    return Extracted(program, inputs, outputs)


class _Subgraph:
    """A piece's nodes, with the weights, constants and sizes that it needs and that belong to no piece.

    Attributes:
        members: The nodes that the piece's program computes.
        inputs: The model's inputs, and the nodes of earlier pieces, that it takes.
        size_sources: For each member that reads a size, the tensor and the axis to read it from.
    """

    def __init__(self, model: ModelGraph, piece: Piece, pieces: list[Piece]) -> None:
        self._model = model
        self._available = set(model.inputs)
        for earlier in pieces[: pieces.index(piece)]:
            self._available.update(earlier.nodes)
        self.members: set[Node] = set()
        self.inputs: set[Node] = set()
        self.size_sources: dict[Node, SizeArguments] = {}

        self._include(piece.nodes)
        self._include_size_checks()
        self._include_size_sources()

    def _include(self, nodes: Iterable[Node]) -> None:
        """Include the nodes and what they are computed from, except for tensors whose size alone is read."""
        waiting = list(nodes)
        while waiting:
            node = waiting.pop()
            if node in self._available:
                self.inputs.add(node)
            elif node not in self.members:
                self.members.add(node)
                if node.target is not _SIZE_OP:
                    waiting += node.all_input_nodes

    def _include_size_checks(self) -> None:
        """A size that depends on data is known to be valid only through the checks that came with it."""
        own_sizes = {node for node in self.members if self._is_own_size(node)}
        for node in self._model.graph.nodes:
            if is_size_check(node) and _sizes_checked_by(node) <= own_sizes:
                self._include([node])

    def _is_own_size(self, node: Node) -> bool:
        """Say whether the node is a size that arises within this piece."""
        if is_size(node) and makes_size_from_data(node):
            return True
        return node.target is _SIZE_OP and arguments_of(node, SizeArguments).tensor in self.members

    def _include_size_sources(self) -> None:
        """Find a tensor to read each size from. Including that tensor may bring in more sizes."""
        unread = self._sizes_without_source()
        while unread:
            for size in unread:
                source = self._source_of_size(size)
                self.size_sources[size] = source
                self._include([source.tensor])
            unread = self._sizes_without_source()

    def _sizes_without_source(self) -> list[Node]:
        unread = self.members - self.size_sources.keys()
        return [node for node in self._model.graph.nodes if node in unread and node.target is _SIZE_OP]

    def _source_of_size(self, size: Node) -> SizeArguments:
        """Prefer an equal axis of one of the inputs, so that no tensor crosses just for its size."""
        captured = arguments_of(size, SizeArguments)
        wanted_axis = self._model.shape_of(captured.tensor)[captured.axis]
        for node in self._model.graph.nodes:
            if node in self.inputs:
                shape = self._model.shape_of(node)
                if wanted_axis in shape:
                    return SizeArguments(node, shape.index(wanted_axis))
        return captured


def _sizes_checked_by(check: Node) -> set[Node]:
    """Return the sizes that the check's condition starts from: those computed from no other size."""
    sizes = set()
    for node in ancestors([check]):
        if is_size(node) and not any(map(is_size, node.all_input_nodes)):
            sizes.add(node)
    return sizes


def _needed_after(model: ModelGraph, piece: Piece, pieces: list[Piece]) -> set[Node]:
    """Return the model's results, and the inputs of every piece that runs after this one."""
    needed = set(model.results)
    for later in pieces[pieces.index(piece) + 1 :]:
        if later.is_lookup or later.is_data or later.is_scan:
            for read in later.nodes:
                needed.update(read.all_input_nodes)
        else:
            needed |= _Subgraph(model, later, pieces).inputs
    return needed


def _copy_to_module(
    model: ModelGraph, subgraph: _Subgraph, inputs: list[Node], outputs: list[Node]
) -> torch.fx.GraphModule:
    weights = torch.nn.Module()
    graph = torch.fx.Graph()
    copies = {node: graph.placeholder(f"input_{number}") for number, node in enumerate(inputs)}
    for node in model.graph.nodes:
        if node not in subgraph.members:
            continue
        if node in subgraph.size_sources:
            source = subgraph.size_sources[node]
            copy = graph.call_function(_SIZE_OP, (copies[source.tensor], source.axis))
        elif node in model.weights:
            weight = model.weights[node]
            if isinstance(weight, torch.Tensor):
                weight = torch.nn.Buffer(weight.detach())
            setattr(weights, node.name, weight)
            copy = graph.get_attr(node.name)
        else:
            copy = graph.node_copy(node, copies.__getitem__)
            copy.meta = {}
            if node.target in _VIEW_OPS:
                # A view needs the strides that it was captured with, and a GPU's strides differ.
                copy.target = aten.reshape.default
        copies[node] = copy
    graph.output(tuple(copies[node] for node in outputs))
    return torch.fx.GraphModule(weights, graph)


def _dynamic_axes(model: ModelGraph, node: Node) -> dict[int, object]:
    return {number: Dim.DYNAMIC for number, axis in enumerate(model.shape_of(node)) if isinstance(axis, str)}


def _example_of(node: Node) -> torch.Tensor:
    """Return zeros, since only the shape is read. Equal sizes stay equal, and no dynamic one is 0 or 1."""
    value = tensor_of(node)
    return torch.zeros([_example_size(size) for size in value.shape], dtype=value.dtype)


def _example_size(size: int | torch.SymInt) -> int:
    if not isinstance(size, torch.SymInt):
        return int(size)
    if size.node.has_hint():
        return int(size.node.hint)
    expression = size.node.expr
    return int(expression.subs(dict.fromkeys(expression.free_symbols, _EXAMPLE_SIZE)))

"""Extract: one piece of a split graph, as a `torch.export` program of its own."""

from typing import Any, NamedTuple

import torch
from torch.export import Dim, ExportedProgram
from torch.fx import Node

from tierserve.export.capture.graph import ModelGraph, ancestors, is_size, is_size_check, is_tbe
from tierserve.export.passes.split import Piece
from tierserve.export.patches.quiet import quiet

_SIZE = torch.ops.aten.sym_size.int
_VIEWS = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)


class Extracted(NamedTuple):
    program: ExportedProgram
    inputs: list[Node]
    outputs: list[Node]


def extract(model: ModelGraph, piece: Piece, pieces: list[Piece]) -> Extracted:
    members, inputs, sizes = _closure(model, piece, pieces)
    others = pieces[pieces.index(piece) + 1 :]
    wanted = set(model.results).union(*(_closure(model, other, pieces)[1] for other in others))
    outputs = [node for node in piece.nodes if node in wanted]

    root, graph = torch.nn.Module(), torch.fx.Graph()
    copies = {node: graph.placeholder(f"input_{number}") for number, node in enumerate(inputs)}
    for node in (node for node in model.graph.nodes if node in members):
        if node in sizes:
            copies[node] = graph.call_function(_SIZE, (copies[sizes[node][0]], sizes[node][1]))
        elif node in model.weights:
            value = model.weights[node]
            setattr(
                root, node.name, torch.nn.Buffer(value.detach()) if isinstance(value, torch.Tensor) else value
            )
            copies[node] = graph.get_attr(node.name)
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].meta = {}
            if node.target in _VIEWS:  # a view needs the strides it was captured with, and a GPU's differ
                copies[node].target = torch.ops.aten.reshape.default
    graph.output(tuple(copies[node] for node in outputs))

    examples = tuple(_example(node.meta["val"]) for node in inputs)
    shapes = tuple(
        {n: Dim.DYNAMIC for n, axis in enumerate(model.shape_of(node)) if isinstance(axis, str)}
        for node in inputs
    )
    with quiet():
        module = torch.fx.GraphModule(root, graph)
        return Extracted(
            torch.export.export(module, examples, dynamic_shapes=shapes or None, strict=False),
            inputs,
            outputs,
        )


def _closure(
    model: ModelGraph, piece: Piece, pieces: list[Piece]
) -> tuple[set[Node], list[Node], dict[Node, tuple[Node, int]]]:
    """The nodes that a piece computes, its inputs, and the input axis that each of its sizes is read from."""
    if is_tbe(piece.nodes[0]):
        return set(piece.nodes), [source for node in piece.nodes for source in node.all_input_nodes], {}
    earlier = set(model.inputs).union(*(other.nodes for other in pieces[: pieces.index(piece)]))
    members: set[Node] = set()
    inputs: set[Node] = set()

    def include(nodes: list[Node]) -> None:
        while nodes:
            node = nodes.pop()
            if node in earlier:
                inputs.add(node)
            elif node not in members:
                members.add(node)
                nodes += [] if node.target is _SIZE else node.all_input_nodes

    include(list(piece.nodes))
    # A size that depends on data is known to be valid only through the checks that came with it.
    counted = {node for node in members if is_size(node) and node.meta.get("unbacked_bindings")}
    counted |= {node for node in members if node.target is _SIZE and node.args[0] in members}
    include([node for node in model.graph.nodes if is_size_check(node) and _sizes_checked(node) <= counted])
    sizes = {}
    while unread := [
        node for node in model.graph.nodes if node in members and node.target is _SIZE and node not in sizes
    ]:
        for node in unread:
            sizes[node] = _find_axis(model, node, inputs) or node.args
            include([sizes[node][0]])
    return members, [node for node in model.graph.nodes if node in inputs], sizes


def _sizes_checked(check: Node) -> set[Node]:
    return {
        node for node in ancestors([check]) if is_size(node) and not any(map(is_size, node.all_input_nodes))
    }


def _find_axis(model: ModelGraph, size: Any, inputs: set[Node]) -> tuple[Node, int] | None:
    """An equal axis of a tensor that the piece takes anyway, so that none crosses just for its size."""
    wanted = model.shape_of(size.args[0])[size.args[1]]
    for node in model.graph.nodes:
        if node in inputs and wanted in (shape := model.shape_of(node)):
            return node, shape.index(wanted)
    return None


def _example(value: torch.Tensor) -> torch.Tensor:
    """Export reads its shape alone. Equal sizes stay equal, and no dynamic one is 0 or 1."""

    def size(axis: Any) -> int:
        if not isinstance(axis, torch.SymInt):
            return int(axis)
        return int(
            axis.node.hint
            if axis.node.has_hint()
            else axis.node.expr.subs(dict.fromkeys(axis.node.expr.free_symbols, 11))
        )

    return torch.zeros([size(axis) for axis in value.shape], dtype=value.dtype)

"""Split: partition the graph into steps, each on one device, in the order that they run.

Ids are checked on the host, so whatever computes them runs on the CPU, before their lookups. All
else follows on the dense part's device: data goes to a GPU once, and comes back once.
A branch that reads only some of the inputs is a step of its own, so that it can run once for a
request that shares them.
"""

import operator
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch.fx import Node

from tierserve.export.capture.graph import ModelGraph, ancestors, is_size, is_tbe

_SIZE_OF = (torch.ops.aten.sym_size.int, torch.ops.aten.sym_numel.default)
_BRANCH_WEIGHTS = 20_000  # with fewer, a step of its own costs more than it can save
_MAX_BRANCHES = 4


@dataclass(eq=False)
class Piece:
    device: str
    nodes: list[Node]  # TBE nodes, or the ATen nodes that no other piece computes
    once: bool = False


def split(model: ModelGraph, device: str, branches: bool) -> list[Piece]:
    reads = _inputs_read(model)
    tbes = list(filter(is_tbe, model.graph.nodes))
    depth: dict[Node, int] = {}
    for node in model.graph.nodes:
        depth[node] = max((depth[each] for each in node.all_input_nodes), default=0) + is_tbe(node)
    done = {*model.inputs, *tbes}

    def claim(wanted: list[Node]) -> list[Node]:
        """What these need that no earlier piece has. What reads no input's values is redone where used."""
        nodes = {
            node for node in ancestors(wanted) - done if node in wanted or (reads[node] and not is_size(node))
        }
        nodes |= {user for node in nodes for user in node.users if user.target is operator.getitem}
        done.update(nodes)
        return [node for node in model.graph.nodes if node in nodes]

    pieces = []
    for level in sorted({depth[node] for node in tbes}):
        now = [node for node in tbes if depth[node] == level]
        pieces.append(Piece("cpu", claim([source for node in now for source in node.all_input_nodes])))
        for home in sorted(
            {node.meta["device"] for node in now}, key=lambda home: (home != "cpu", home == device, home)
        ):
            pieces.append(Piece(home, [node for node in now if node.meta["device"] == home]))
    rest = claim(model.results)
    for branch in _branches(model, rest, reads) if branches else ():
        pieces.append(Piece(device, [node for node in rest if node in branch], once=True))
        rest = [node for node in rest if node not in branch]
    return [piece for piece in (*pieces, Piece(device, rest)) if piece.nodes]


def _inputs_read(model: ModelGraph) -> dict[Node, frozenset[Node]]:
    """The inputs whose values, not just sizes, each node depends on."""
    reads: dict[Node, frozenset[Node]] = {}
    for node in model.graph.nodes:
        sources = [] if node.target in _SIZE_OF else node.all_input_nodes
        reads[node] = frozenset([node] if node in model.inputs else []).union(
            *(reads[each] for each in sources)
        )
    return reads


def _branches(model: ModelGraph, nodes: list[Node], reads: dict[Node, frozenset[Node]]) -> list[set[Node]]:
    everything = frozenset().union(*(reads[node] for node in model.results))
    branch_of: dict[Node, Node] = {}

    def root(node: Node) -> Node:
        while branch_of[node] is not node:
            node = branch_of[node]
        return node

    partial = {node for node in nodes if reads[node] and reads[node] != everything}
    for node in reversed(nodes):  # a view costs nothing where it is used, and a copy if it crosses
        if getattr(node.target, "is_view", False) and not partial & node.users.keys():
            partial.discard(node)
    for node in nodes:
        if node in partial:
            branch_of[node] = node
            for source in node.all_input_nodes:
                if source in branch_of:
                    branch_of[root(source)] = node
    found = defaultdict(set)
    for node in branch_of:
        found[root(node)].add(node)

    def weights(branch: set[Node]) -> int:
        stored = ancestors(branch) & model.weights.keys()
        return sum(model.weights[node].numel() for node in stored if node.op == "placeholder")

    def has_rows(branch: set[Node]) -> bool:
        """Its inputs and outputs can be repeated for each example, as NumPy arrays."""
        edge = [node for node in branch if node.users.keys() - branch]
        edge += [
            each for node in branch for each in node.all_input_nodes if reads[each] and each not in branch
        ]
        return all(
            isinstance(n.meta["val"], torch.Tensor)
            and n.meta["val"].dtype != torch.bfloat16
            and model.tensor(n).batch in ("example", "jagged")
            for n in edge
        )

    worthy = [branch for branch in found.values() if weights(branch) >= _BRANCH_WEIGHTS and has_rows(branch)]
    worthy = [branch for branch in worthy if len(branch) < len(nodes)]
    return sorted(worthy, key=weights, reverse=True)[:_MAX_BRANCHES]

"""The graph that the passes rewrite, and what they need to know about its nodes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from sympy import Symbol
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.fx.node import map_arg

from tierserve.serving.folder.manifest import BATCH, Axis, Tensor
from tierserve.tables.spec import Lookup


def table_batch(*sources: tuple[Node, Node | None, Node | None]) -> None:
    """The target of a TBE node, which the runtime's kernels run. Its arguments are each lookup's
    (ids, lengths, weights), and meta['lookups'] and meta['device'] say the rest."""
    raise NotImplementedError


def is_tbe(node: Node) -> bool:
    return node.target is table_batch


def lookups_of(node: Node) -> tuple[Lookup, ...]:
    lookups: tuple[Lookup, ...] = node.meta["lookups"]
    return lookups


@dataclass
class ModelGraph:
    graph: torch.fx.Graph
    inputs: dict[Node, str]  # by the names that steps use
    weights: dict[Node, Any]  # dense weights and constants, and the bodies of control flow
    axes: dict[str, str]  # the name of each symbolic size

    @classmethod
    def of(cls, program: ExportedProgram, names: list[str], batched: Iterable[str]) -> "ModelGraph":
        """A copy of a captured graph, whose inputs have these names."""
        graph = torch.fx.Graph()
        results: Any = graph.graph_copy(program.graph, {})
        kinds = [spec.kind for spec in program.graph_signature.output_specs]
        graph.output(
            [node for node, kind in zip(results, kinds, strict=True) if kind is OutputKind.USER_OUTPUT]
        )
        given = list(
            zip(graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
        )
        stored = {**program.state_dict, **program.constants}
        inputs = dict(
            zip([node for node, spec in given if spec.kind is InputKind.USER_INPUT], names, strict=True)
        )
        weights = {node: stored[spec.target] for node, spec in given if spec.target}
        weights |= {
            n: getattr(program.graph_module, str(n.target)) for n in graph.nodes if n.op == "get_attr"
        }
        return cls(graph, inputs, weights, _name_axes(inputs, set(batched)))

    @property
    def results(self) -> list[Node]:
        return list(self.graph.output_node().args[0])  # type: ignore[arg-type]

    def name_of(self, node: Node) -> str:
        return self.inputs.get(node) or f"%{node.name}"

    def add(self, target: Callable[..., Any], *args: Any) -> Node:
        """A new ATen node, with its shape worked out."""
        node = self.graph.call_function(target, args)
        node.meta["val"] = target(*map_arg(args, lambda given: given.meta["val"]))
        return node

    def shape_of(self, node: Node) -> tuple[Axis, ...]:
        return tuple(self._axis(size) for size in node.meta["val"].shape)

    def _axis(self, size: Any) -> Axis:
        expression = size.node.expr if isinstance(size, torch.SymInt) else size
        if isinstance(expression, int) or expression.is_number:
            return int(expression)
        return str(
            expression.subs({s: Symbol(self.axes.get(str(s), str(s))) for s in expression.free_symbols})
        )

    def tensor(self, node: Node, name: str | None = None) -> Tensor:
        """The node's value as the manifest declares it, with its batch info."""
        shape, dtype = self.shape_of(node), str(node.meta["val"].dtype).removeprefix("torch.")
        name = name or self.name_of(node)
        first, rest = shape[0] if shape else None, [axis for axis in shape[1:] if isinstance(axis, str)]
        if not any(BATCH in axis or ".ids" in axis for axis in rest):
            if first == BATCH:
                return Tensor(name, dtype, shape, "example")
            if isinstance(first, str) and first in self.axes.values() and first.endswith(".ids"):
                return Tensor(name, dtype, shape, "jagged", first.removesuffix(".ids"))
        return Tensor(name, dtype, shape, "request" if ancestors([node]) & self.inputs.keys() else "constant")

    def prune(self) -> None:
        """Remove what no result depends on. Checks of sizes stay if what they check does."""
        needed = ancestors(self.results)
        for node in self.graph.nodes:
            if is_size_check(node) and all(
                each in needed or is_size(each) for each in ancestors([node]) - {node}
            ):
                needed |= ancestors([node])
        for node in reversed(self.graph.nodes):
            if node not in needed and node.op == "call_function":
                self.graph.erase_node(node)


def ancestors(nodes: Iterable[Node]) -> set[Node]:
    """The nodes, and all that they are computed from."""
    found, waiting = set(), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += node.all_input_nodes
    return found


def is_size(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt | torch.SymBool | torch.SymFloat | int | float)


def is_size_check(node: Node) -> bool:
    aten = torch.ops.aten
    return node.target in (aten._assert_scalar.default, aten.sym_constrain_range_for_size.default)


def _name_axes(inputs: dict[Node, str], batched: set[str]) -> dict[str, str]:
    axes: dict[str, str] = {}
    for node, name in sorted(inputs.items(), key=lambda pair: pair[1] not in batched):
        for number, size in enumerate(node.meta["val"].shape):
            if isinstance(size, torch.SymInt) and size.node.expr.is_symbol:
                label = (
                    f"{name.removesuffix('.values')}.ids" if name.endswith(".values") else f"{name}.{number}"
                )
                axes.setdefault(str(size.node.expr), BATCH if name in batched and number == 0 else label)
    return axes

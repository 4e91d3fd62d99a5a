"""Save a step's `torch.export` program for the torch engine, with none of capture's own ops."""

import contextlib
from collections.abc import Iterator

import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from tierserve.export.capture.captured import save_program
from tierserve.export.patches.recurrent import ATEN_FORMS


def to_torch(program: ExportedProgram) -> bytes:
    """Return a `.pt2` archive that loads without tierserve's ops."""
    _drop_unused_ranges(program)
    with in_aten(program), _without_assertions(program):
        return save_program(program)


def _drop_unused_ranges(program: ExportedProgram) -> None:
    """Loading warns of each size from data that was found equal to another, and so is named nowhere."""
    used: set[object] = set()
    for node in program.graph.nodes:
        for value in tree_leaves(node.meta.get("val")):
            if isinstance(value, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool):
                used.update(free_symbols(value))
    for symbol in list(program.range_constraints):
        if free_unbacked_symbols(symbol) and symbol not in used:
            del program.range_constraints[symbol]


@contextlib.contextmanager
def in_aten(program: ExportedProgram) -> Iterator[None]:
    """Give the recurrent ops their ATen forms for a while. A trace of those would fix the length."""
    own_ops = {node: node.target for node in program.graph.nodes if node.target in ATEN_FORMS}
    for node, op in own_ops.items():
        node.target = ATEN_FORMS[op]
    try:
        yield
    finally:
        for node, op in own_ops.items():
            node.target = op


@contextlib.contextmanager
def _without_assertions(program: ExportedProgram) -> Iterator[None]:
    """An entry's conditions stand for them on every engine. torch's also take each size to be over 1."""
    assertions = program.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default)
    arguments = {node: node.args for node in assertions}
    for node in assertions:
        node.args = (True, "")
    try:
        yield
    finally:
        for node, args in arguments.items():
            node.args = args

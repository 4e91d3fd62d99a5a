"""What the converters need to know about a node of a `torch.export` graph."""

from torch.fx import Node


def op_name(node: Node) -> str | None:
    """Return the name of the ATen op that a node calls, without its overload: 'div' for `aten.div.Tensor`."""
    return getattr(node.target, "_opname", None)


def value_of(node: Node) -> object:
    """Return the fake tensor or symbolic number that stands for a node's result, or None if it has none."""
    return node.meta.get("val")

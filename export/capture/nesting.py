"""Walk the dicts, lists, tuples and dataclasses in which a model takes and gives its tensors.

A leaf is a tensor, or one of TorchRec's JaggedTensor, KeyedJaggedTensor and KeyedTensor. Its path is the keys
that lead to it, joined with dots. TorchRec's classes are told by their methods, so it need not be installed.
"""

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from tierserve.common.errors import ExportError


def is_jagged(value: object) -> bool:
    """Return whether a value is a JaggedTensor or a KeyedJaggedTensor."""
    return hasattr(value, "weights_or_none")


def is_keyed(leaf: object) -> bool:
    """Return whether a leaf is a KeyedJaggedTensor or a KeyedTensor."""
    return hasattr(leaf, "keys")


def _is_leaf(value: object) -> bool:
    return isinstance(value, Tensor) or is_jagged(value) or hasattr(value, "length_per_key")


def children_of(value: object) -> dict[Any, object] | None:
    """Return what a container holds, by key, field name or position. Return None for any other value."""
    if _is_leaf(value):
        return None
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if not isinstance(value, list | tuple):
        return None
    if hasattr(value, "_asdict"):  # a named tuple
        return dict(value._asdict())
    return dict(enumerate(value))


def find_leaves(values: Mapping[str, object]) -> Iterator[tuple[str, Any]]:
    """Yield the path and the value of each leaf within some named values.

    Raises:
        ExportError: An array of another library, such as NumPy, is among them.
    """
    for name, value in values.items():
        yield from _leaves(str(name), value)


def _leaves(path: str, value: object) -> Iterator[tuple[str, object]]:
    if _is_leaf(value):
        yield path, value
        return
    if hasattr(value, "__array__") and getattr(value, "ndim", 0) > 0:
        raise ExportError(
            f"'{path}' is a {type(value).__name__}, which a graph can't take or give. Use a tensor."
        )
    children = children_of(value)
    if children:
        for key, child in children.items():
            yield from _leaves(f"{path}.{key}", child)


def replace_leaves(path: str, value: Any, new_leaves: Mapping[str, object]) -> object:
    """Copy a value's containers, with new leaves in them. Anything else in them stays as it is.

    Args:
        path: The path of `value`.
        value: A leaf, a container or anything else.
        new_leaves: The replacement for each leaf, by its path.
    """
    if _is_leaf(value):
        return new_leaves[path]
    children = children_of(value)
    if children is None:
        return value
    for key, child in children.items():
        children[key] = replace_leaves(f"{path}.{key}", child, new_leaves)

    if isinstance(value, list | tuple):
        if hasattr(value, "_make"):  # a named tuple
            return value._make(children.values())
        return type(value)(children.values())
    rebuilt = copy.copy(value)
    for key, child in children.items():
        if isinstance(value, Mapping):
            rebuilt[key] = child
        else:
            object.__setattr__(rebuilt, key, child)  # the dataclass may be frozen
    return rebuilt

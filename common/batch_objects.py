"""Opens a batch of the user's own class, so that export and a caller give its tensors the same names."""

import copyreg
from collections.abc import Callable, Mapping
from types import ModuleType

_MAX_DEPTH = 4  # at which a tensor still makes an object a batch


def batch_attributes(value: object, is_tensor: Callable[[object], bool]) -> dict[str, object] | None:
    """Return an object's attributes by name if a tensor lies among them, and otherwise None."""
    if is_tensor(value):
        return None
    attributes = _attributes(value)
    if attributes and holds_tensor(attributes, is_tensor):
        return attributes
    return None


def holds_tensor(value: object, is_tensor: Callable[[object], bool], depth: int = 0) -> bool:
    """Return whether a value is a tensor, or a container or an object with one in it."""
    if is_tensor(value):
        return True
    if depth == _MAX_DEPTH:
        return False
    if isinstance(value, Mapping):
        items = list(value.values())
    elif isinstance(value, list | tuple):
        items = list(value)
    else:
        items = list(_attributes(value).values())
    return any(holds_tensor(item, is_tensor, depth + 1) for item in items)


def _attributes(value: object) -> dict[str, object]:
    is_code = isinstance(value, type | ModuleType) or (callable(value) and hasattr(value, "__name__"))
    if is_code or hasattr(type(value), "state_dict"):  # a layer's weights are no inputs
        return {}
    attributes = {}
    if type(value).__dictoffset__:
        attributes.update(vars(value))
    for name in copyreg._slotnames(type(value)):  # type: ignore[attr-defined]
        if hasattr(value, name):
            attributes[name] = getattr(value, name)
    return attributes

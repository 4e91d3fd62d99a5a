"""Numbers as people send them: lists, arrays, tensors, decimal strings, 7.0 for 7."""

import math
import re
from array import array as typed_array
from typing import Any

import numpy as np
import numpy.typing as npt

from tierserve.common.errors import RequestError, shown
from tierserve.serving.messages import MAX_NESTING
from tierserve.tables.formats import Ints

Array = npt.NDArray[Any]
_INTEGER = re.compile(r"\s*([+-]?[0-9]{1,30})(?:\.0*)?\s*")
_DECIMAL = re.compile(r"\s*[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?\s*")
_NUMBERS = frozenset({float, int, bool})
_INT64 = np.dtype(np.int64)
_DTYPES = {name: np.dtype(name) for name in ("float16", "float32", "float64")}


def to_numpy(value: Any) -> Any:
    """A torch tensor as an array; anything else as it is."""
    if not hasattr(value, "detach"):
        return value
    try:
        return value.numpy()
    except (RuntimeError, TypeError):  # it needs a gradient, is on a GPU, or is bfloat16
        value = value.detach().cpu()
        return (value.float() if "bfloat" in str(value.dtype) else value).numpy()


def for_kernel(array: Array) -> Array:
    """Numba compiles a kernel anew for a read-only, strided or unaligned array."""
    return array if array.flags.carray else np.array(array, order="C")


def to_ids(value: Any, name: str) -> Ints:
    """Exact 64-bit integers, of any shape. An unsigned id keeps its bits."""
    value = to_numpy(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu":
        return for_kernel(value.astype(_INT64, copy=False))
    if isinstance(value, np.ndarray) and value.dtype.kind == "f":
        exact = (np.abs(value) <= 2 ** (np.finfo(value.dtype).nmant + 1)) & (value == np.rint(value))
        if not exact.all():
            raise _not_an_id(value[~exact].flat[0].item(), name)
        return for_kernel(value.astype(np.int64))
    items, shape = _flatten(value, name)
    try:
        if set(map(type, items)) <= {int}:
            return np.array(items, np.int64).reshape(shape)
    except OverflowError:
        pass
    return np.array([_to_id(item, name) for item in items], np.int64).reshape(shape)


def _to_id(item: Any, name: str) -> int:
    number = item = to_numpy(item).item() if getattr(item, "shape", None) == () else item
    if isinstance(item, str) and (match := _INTEGER.fullmatch(item)):
        number = int(match[1])
    elif isinstance(item, float) and item.is_integer() and abs(item) < 2**53:
        number = int(item)
    if type(number) is not int or not -(2**63) <= number < 2**64:
        raise _not_an_id(item, name)
    return number - 2**64 if number >= 2**63 else number


def _not_an_id(item: Any, name: str) -> RequestError:
    if isinstance(item, float) and item.is_integer():
        return RequestError(
            f"'{name}': {item!r} is too large to be exact as a float. Send an integer or a string."
        )
    text = "that number" if isinstance(item, int) and abs(item) > 10**80 else shown(item)
    return RequestError(f"'{name}': {text} is not a whole number that fits 64 bits.")


def to_floats(value: Any, name: str, dtype: str = "float32", finite: bool = True) -> Array:
    value = to_numpy(value)
    if not (isinstance(value, np.ndarray) and value.dtype.kind in "iufb"):
        items, shape = _flatten(value, name)
        if not _NUMBERS.issuperset(map(type, items)):
            items = [_to_float(item, name, finite) for item in items]
        try:
            code = "f" if dtype == "float32" else "d"
            value = np.ndarray(shape, code, typed_array(code, items))
        except OverflowError:
            raise RequestError(f"'{name}' holds a number too large for {dtype}.") from None
    if value.dtype != _DTYPES[dtype]:
        with np.errstate(over="ignore"):
            value = value.astype(dtype)
    if (
        finite and not math.isfinite(np.vdot(value, value)) and not np.isfinite(value).all()
    ):  # the first is quick
        place = "".join(f"[{index}]" for index in np.argwhere(~np.isfinite(value))[0])
        raise RequestError(f"'{name}'{place} is NaN, infinite or too large for {dtype}. Send finite numbers.")
    return for_kernel(value)


def _to_float(item: Any, name: str, finite: bool) -> float:
    item = to_numpy(item).item() if getattr(item, "shape", None) == () else item
    if item is None and not finite:
        return float("nan")
    if isinstance(item, str) and len(item) < 100 and _DECIMAL.fullmatch(item):
        return float(item)
    if isinstance(item, int | float):
        return item
    raise RequestError(f"'{name}': {shown(item)} is not a number.")


def to_array(value: Any, name: str, dtype: str, finite: bool = True) -> Array:
    if dtype.startswith("float"):
        return to_floats(value, name, dtype, finite)
    exact = to_floats(value, name, "float64") if dtype == "bool" else to_ids(value, name)
    array = exact.astype(dtype, copy=False)
    if array is not exact and (array != exact).any():
        raise RequestError(f"'{name}': {exact[array != exact].flat[0]} doesn't fit this {dtype} input.")
    return array


def _flatten(value: Any, name: str) -> tuple[list[Any], list[int]]:
    """The leaves and shape of nested lists, which must be regular."""
    items = [value]
    shape: list[int] = []
    while len(items) == 1 and type(items[0]) is list and len(shape) < MAX_NESTING:  # nothing to compare yet
        items = items[0]
        shape.append(len(items))
    while items and (isinstance(items[0], list | tuple | range) or getattr(items[0], "ndim", 0) > 0):
        if set(map(type, items)) != {list}:
            items = [_as_list(item) for item in items]
        sizes = {len(item) if isinstance(item, list) else -1 for item in items}
        if len(sizes) > 1 or len(shape) == MAX_NESTING:
            raise RequestError(f"'{name}' is not a regular array: pad its rows to one length.")
        shape.append(sizes.pop())
        items = items[0] if len(items) == 1 else [leaf for item in items for leaf in item]
    return items, shape


def _as_list(item: Any) -> Any:
    return (
        item.tolist() if hasattr(item, "tolist") else list(item) if isinstance(item, tuple | range) else item
    )

"""Reads a pandas DataFrame or a PyArrow table as inputs, a column for each. Neither library is imported.

A column keeps its own type, so an integer id never passes through a float, and an id in a float32 is still
seen to be one.
"""

from typing import Any

import numpy as np

from tierserve.common.errors import RequestError, shown

_SENDABLE_TYPES = (int, float, str, list, tuple, dict, np.ndarray, np.number, np.bool_, type(None))
_ARROW_FLOATS = ("halffloat", "float", "double")


def columns_of(value: Any) -> dict[str, object] | None:
    """Returns a data frame's columns by name, or None if `value` is no data frame. A gap becomes None."""
    if hasattr(value, "iloc") and hasattr(value, "columns"):
        return _by_name(value.columns, [_from_pandas(column) for _, column in value.items()])
    if hasattr(value, "column_names") and hasattr(value, "schema"):
        return _by_name(value.column_names, [_from_arrow(column) for column in value.columns])
    return None


def _by_name(names: list[object], columns: list[object]) -> dict[str, object]:
    by_name: dict[str, object] = {}
    for name, column in zip(map(str, names), columns, strict=True):
        if name in by_name:
            raise RequestError(f"Two columns are named {shown(name)}. Keep one.")
        by_name[name] = column
    return by_name


def _from_pandas(column: Any) -> object:
    is_gap = column.isna().to_numpy()
    if not is_gap.any():
        array = column.to_numpy()
        if array.dtype.kind in "iubf":
            return array
    return _with_gaps(column.array, is_gap)


def _from_arrow(column: Any) -> object:
    if str(column.type) not in _ARROW_FLOATS:
        return list(map(_sendable, column.to_pylist()))
    floats = column.to_numpy(zero_copy_only=False)
    is_gap = np.isnan(floats)
    if is_gap.any():
        return _with_gaps(floats, is_gap)
    return floats


def _with_gaps(cells: Any, is_gap: Any) -> list[object]:
    column = list(map(_sendable, cells))
    for position in np.flatnonzero(is_gap):
        column[position] = None
    return column


def _sendable(cell: object) -> object:
    """A frame may have columns that the model doesn't read, such as times. Those must not stop a Client."""
    if isinstance(cell, _SENDABLE_TYPES):
        return cell
    if isinstance(cell, bytes):  # as Parquet files often hold text
        return cell.decode(errors="backslashreplace")
    return str(cell)

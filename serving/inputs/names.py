"""A request's inputs by dotted name, however they were nested."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from tierserve.common.errors import LimitError, RequestError, shown
from tierserve.serving.messages import MAX_EXAMPLES, MAX_NESTING

Flat = dict[str, Any]  # a request's values by dotted name
_LEAVES = (list, np.ndarray, int, float, str, type(None))
_LEAF_TYPES = frozenset(_LEAVES)


def flatten(inputs: Any, field: str) -> Flat:
    flat: Flat = {}
    if inputs is None:
        return flat
    if (fields := inputs if type(inputs) is dict else fields_of(inputs)) is None:
        raise RequestError(f"'{field}' must map input names to values, not be {shown(inputs)}.")
    if _LEAF_TYPES.issuperset(map(type, fields.values())) and set(map(type, fields)) == {str}:
        return dict(fields)
    _add(flat, "", fields, 0)
    return flat


def _add(flat: Flat, prefix: str, values: Mapping[Any, Any], depth: int) -> None:
    if depth > MAX_NESTING:
        raise LimitError(f"The inputs are nested too deeply; the limit is {MAX_NESTING} levels.")
    for key, value in values.items():
        name = f"{prefix}{key}"
        fields = None if isinstance(value, _LEAVES) else fields_of(value)
        if fields is not None:
            _add(flat, name + ".", fields, depth + 1)
        elif name in flat:
            raise RequestError(f"{shown(name)} is given twice.")
        else:
            flat[name] = value


def fields_of(value: Any) -> Mapping[Any, Any] | None:
    """What a mapping, jagged tensor, dataclass or named tuple holds."""
    if hasattr(value, "weights_or_none"):  # TorchRec's jagged tensors, known without importing it
        fields = {"values": value.values(), "lengths": value.lengths(), "weights": value.weights_or_none()}
        if hasattr(value, "keys"):
            if value.variable_stride_per_key():
                raise RequestError("Every key needs one bag for each example. Send the others as `shared`.")
            fields["keys"] = value.keys()
        return {name: part for name, part in fields.items() if part is not None}
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value._asdict() if hasattr(value, "_asdict") else None


def from_records(records: list[Any] | tuple[Any, ...], bag_names: set[str]) -> Flat:
    """One mapping for each example, turned into one list for each input."""
    if len(records) > MAX_EXAMPLES:
        raise LimitError(f"{len(records):,} examples are over the limit of {MAX_EXAMPLES:,} a request.")
    rows = [_with_bags(flatten(record, f"inputs[{n}]"), bag_names) for n, record in enumerate(records)]
    if not rows:
        raise RequestError("'inputs' has no examples.")
    return _Columns(rows)


def _with_bags(row: Flat, bag_names: set[str]) -> Flat:
    for name in [key.removesuffix(".values") for key in row if key.endswith(".values")]:
        if name in bag_names:
            row[name] = {"values": row.pop(f"{name}.values"), "weights": row.pop(f"{name}.weights", [])}
    return row


class _Columns(dict[str, Any]):
    """Made on demand, so that only the inputs which the model reads have to be in every record."""

    def __init__(self, rows: list[Flat]) -> None:
        super().__init__((name, None) for row in rows for name in row)
        self._rows = rows

    def __getitem__(self, name: str) -> list[Any]:
        for number, row in enumerate(self._rows):
            if name not in row:
                raise RequestError(
                    f"Example {number} has no {shown(name)}. For an empty bag, send [] or null."
                )
        return [row[name] for row in self._rows]

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

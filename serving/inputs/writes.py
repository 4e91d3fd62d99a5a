"""A write request, checked whole and quantized before any of it is applied."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tierserve.common.errors import ConflictError, LimitError, RequestError, choices, shown
from tierserve.common.sizes import format_size
from tierserve.serving.folder.manifest import Manifest
from tierserve.serving.inputs.values import for_kernel, to_floats, to_ids, to_numpy
from tierserve.tables.formats import Bytes, Floats, Ints, UnfitRowError
from tierserve.tables.spec import Table
from tierserve.tables.store.changes import Change, Write

MAX_WRITE_BYTES = 256 << 20  # of one request, as it is logged
MAX_READ_BYTES = 1 << 30
MAX_ID_CHARACTERS = 256


def find_table(manifest: Manifest, name: Any) -> Table:
    """By its own name, else by a feature that reads it and no other."""
    if not isinstance(name, str):
        raise RequestError(f"'table' must be a table's or a feature's name, not {shown(name)}.")
    found = [t for t in manifest.tables if t.name == name] or [
        t for t in manifest.tables if name in t.features
    ]
    if len(found) > 1:
        raise RequestError(
            f"The feature {shown(name)} reads several tables. Name one: {', '.join(t.name for t in found)}."
        )
    if not found:
        raise RequestError(
            f"There is no table {shown(name)}. {choices(name, (t.name for t in manifest.tables))}"
        )
    return found[0]


def check_export(manifest: Manifest, export: Any) -> None:
    if export is not None and (not isinstance(export, str) or export != manifest.export):
        raise ConflictError(
            f"This request is for the export {shown(export)}, but {manifest.export} is being served. "
            "Its rows would not suit those weights, so nothing was applied."
        )


def parse_read(manifest: Manifest, name: Any, ids: Any) -> tuple[Table, Ints]:
    table, ids = find_table(manifest, name), _id_list(ids, "ids")
    if 4 * table.dim * len(ids) > MAX_READ_BYTES:
        raise LimitError(f"{len(ids):,} rows are over the limit of {format_size(MAX_READ_BYTES)} a read.")
    return table, ids


def parse_rollback(to: Any) -> int:
    if isinstance(to, bool) or not hasattr(to, "__index__"):
        raise RequestError(f"'to' must be the version to return to, not {shown(to)}.")
    return int(to)


def parse_write(manifest: Manifest, request: Any) -> Write:
    _check_fields(request, "A write", ("id", "export", "upsert", "delete"))
    check_export(manifest, request.get("export"))
    name = request.get("id")
    if name is not None and not (isinstance(name, str) and 0 < len(name) <= MAX_ID_CHARACTERS):
        raise RequestError(f"'id' must be text of 1 to {MAX_ID_CHARACTERS} characters, not {shown(name)}.")
    changes = [_delete(manifest, item, field) for field, item in _items(request, "delete")]
    changes += [_upsert(manifest, item, field) for field, item in _items(request, "upsert")]
    if not changes:
        raise RequestError("This write has nothing in 'upsert' or 'delete'.")
    write = Write(changes, name)
    if (size := logged_bytes(write)) > MAX_WRITE_BYTES:
        raise LimitError(
            f"This write takes {format_size(size)}, over the limit of {format_size(MAX_WRITE_BYTES)}. "
            "Send it in parts."
        )
    return write


def logged_bytes(write: Write) -> int:
    """About; an id may change some cells of its table's id map too."""
    rows = sum(change.rows.nbytes for change in write.changes if change.rows is not None)
    return rows + sum(48 * len(change.ids) for change in write.changes)


def _items(request: Mapping[str, Any], kind: str) -> list[tuple[str, Any]]:
    items = request.get(kind)
    items = [] if items is None else [items] if isinstance(items, Mapping) else items
    if not isinstance(items, list | tuple):
        raise RequestError(f"'{kind}' must be a list of changes, not {shown(items)}.")
    return [(f"{kind}[{number}]", item) for number, item in enumerate(items)]


def _check_fields(item: Any, what: str, allowed: tuple[str, ...]) -> None:
    if not isinstance(item, Mapping):
        raise RequestError(f"{what} must be an object with {', '.join(allowed)}; not {shown(item)}.")
    for key in item:
        if key not in allowed:
            raise RequestError(f"{what} has an unknown field {shown(key)}. {choices(str(key), allowed)}")


def _writable(manifest: Manifest, name: Any) -> Table:
    table = find_table(manifest, name)
    if table.read_only:
        raise RequestError(f"Table '{table.name}' is read-only: {table.read_only}.")
    return table


def _id_list(value: Any, field: str) -> Ints:
    if value is None:
        raise RequestError(f"'{field}' is missing.")
    ids = to_ids(value, field)
    if ids.ndim > 1:
        raise RequestError(f"'{field}' must be a flat list of ids, not of shape {list(ids.shape)}.")
    return for_kernel(ids.reshape(-1))


def _delete(manifest: Manifest, item: Any, field: str) -> Change:
    _check_fields(item, f"'{field}'", ("table", "ids"))
    table = _writable(manifest, item.get("table"))
    if not table.keys:
        raise RequestError(
            f"Table '{table.name}' has a row for every id in its range, so none can be deleted. "
            "Write zeros instead, or export it as key-value."
        )
    return Change(table.name, _id_list(item.get("ids"), f"{field}.ids"), None)


def _upsert(manifest: Manifest, item: Any, field: str) -> Change:
    _check_fields(item, f"'{field}'", ("table", "ids", "values", "slots", "dtype"))
    table = _writable(manifest, item.get("table"))
    ids = _id_list(item.get("ids"), f"{field}.ids")
    slots = None if item.get("slots") is None else _slots(table, item["slots"], len(ids), field)
    if not table.keys and (outside := (ids < 0) | (ids >= table.data.rows)).any():
        raise RequestError(
            f"'{field}.ids': id {ids[outside][0]} is out of range for table '{table.name}', "
            "whose ids are 0 to "
            f"{table.data.rows - 1}. To add new ids, export the table as key-value."
        )
    if (values := item.get("values")) is None:
        raise RequestError(f"'{field}.values' is missing.")
    try:
        if item.get("dtype") is None:
            rows = table.format.quantize(_floats(table, values, ids, field))
        else:
            rows = table.format.checked(_stored_bytes(table, item["dtype"], values, ids, field))
    except UnfitRowError as error:
        raise RequestError(
            f"'{field}.values': the row for id {ids[error.row]} of table '{table.name}' {error}."
        ) from None
    return Change(table.name, ids, np.ascontiguousarray(rows), slots)


def _slots(table: Table, given: Any, count: int, field: str) -> Ints:
    slots = _id_list(given, f"{field}.slots")
    if not table.reserved_rows:
        raise RequestError(f"'{field}.slots' is for managed-collision tables, and '{table.name}' is not one.")
    if ((slots < 0) | (slots >= table.reserved_rows)).any():
        raise RequestError(
            f"'{field}.slots' must lie in 0 to {table.reserved_rows - 1} for table '{table.name}'."
        )
    if len(slots) != count:
        raise RequestError(f"'{field}' has {count} ids but {len(slots)} slots.")
    return slots


def _floats(table: Table, values: Any, ids: Ints, field: str) -> Floats:
    rows = to_floats(values, f"{field} of table {table.name}: values")
    if rows.ndim == 1 and len(rows) == len(ids) * table.dim and 1 in (len(ids), table.dim, len(ids) + 1):
        rows = rows.reshape(len(ids), table.dim)  # one row alone, no rows, or rows of one value
    if rows.shape != (len(ids), table.dim):
        raise RequestError(
            f"'{field}.values' has shape {list(rows.shape)}, but {len(ids)} ids of table '{table.name}', "
            f"whose dim is {table.dim}, take [{len(ids)}, {table.dim}]."
        )
    return rows


def _stored_bytes(table: Table, dtype: Any, values: Any, ids: Ints, field: str) -> Bytes:
    if not isinstance(dtype, str) or dtype != table.dtype:
        raise RequestError(
            f"'{field}.dtype' is {shown(dtype)}, but table '{table.name}' stores {table.dtype}. "
            "Leave it out, and send floats."
        )
    rows, shape = to_numpy(values), (len(ids), table.data.row_bytes)
    if not (isinstance(rows, np.ndarray) and rows.dtype == np.uint8 and rows.shape == shape):
        raise RequestError(
            f"With 'dtype', '{field}.values' must be quantized rows: a uint8 tensor of shape {list(shape)}. "
            "To send floats, leave 'dtype' out."
        )
    return rows

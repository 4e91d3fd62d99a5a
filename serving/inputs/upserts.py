"""The upserts that a call of `write` stands for. Shared by Predictor and Client."""

from typing import Any

from tierserve.common.errors import RequestError


def upserts(table: Any, ids: Any = None, values: Any = None) -> list[dict[str, Any]]:
    """`table` is a table's or feature's name; or a KeyedJaggedTensor whose weights are the rows."""
    if not hasattr(table, "weights_or_none"):
        return [{"table": table, "ids": ids, "values": values}]
    rows = table.weights_or_none()
    if rows is None or ids is not None or values is not None:
        raise RequestError("Give `write` a KeyedJaggedTensor alone, with the rows as its weights.")
    ids, bounds = table.values(), table.offset_per_key()
    if rows.ndim == 1 and len(ids) and len(rows) % len(ids) == 0:
        rows = rows.reshape(len(ids), -1)
    if len(rows) != len(ids):
        raise RequestError(
            f"The KeyedJaggedTensor has {len(ids)} ids, but weights of shape {list(rows.shape)}."
        )
    return [
        {"table": key, "ids": ids[start:end], "values": rows[start:end]}
        for key, start, end in zip(table.keys(), bounds, bounds[1:], strict=False)
    ]

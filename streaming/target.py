"""The Client or Predictor that a Streamer writes to, and what it says of the served tables."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from tierserve.common.errors import RequestError, shown
from tierserve.streaming.slots import IdRule
from tierserve.streaming.upserts import RowUpsert


class Target(Protocol):
    """The part of a Client or a Predictor that a Streamer uses."""

    def describe(self) -> dict[str, Any]: ...

    def apply(self, *, upsert: list[RowUpsert], id: str, export: str) -> int: ...


class ServedTable(NamedTuple):
    weight: str  # its key in the exported model's state dict
    rows: int  # that it was exported with
    capacity: int  # the most rows that it can hold; only a key-value table has spare ones
    dim: int
    shape: tuple[int, ...] | None  # of one id's value, if it is a data table
    dtype: str
    id_rule: IdRule
    writable: bool
    scanned: bool = False  # whether the model multiplies by its rows
    vocabulary: str | None = None  # the table that keeps its names, if they are text


class TargetDescription(NamedTuple):
    export: str  # the id of the export being served
    tables: dict[str, ServedTable]


def describe_target(target: Target) -> TargetDescription:
    """Ask the target which export and tables it serves."""
    if not hasattr(target, "describe") or not hasattr(target, "apply"):
        raise RequestError(f"Streamer sends to a Client or a Predictor, not to {shown(target)}.")
    description = target.describe()
    tables = {name: _served_table(fields) for name, fields in description["tables"].items()}
    return TargetDescription(description["export"], tables)


def _served_table(fields: Mapping[str, Any]) -> ServedTable:
    id_map = fields["keys"]
    if not id_map:
        id_map = {"rule": "exact", "capacity": fields["rows"]}
    keeper = None
    vocabulary = fields.get("vocabulary")  # A server of the first release has no such field.
    if vocabulary and vocabulary["dtype"] == "str":
        keeper = vocabulary["table"]
    return ServedTable(
        weight=fields["weight"],
        rows=fields["rows"],
        capacity=id_map["capacity"],
        dim=fields["dim"],
        shape=tuple(fields["shape"]) if "shape" in fields else None,
        dtype=fields["dtype"],
        id_rule=id_map["rule"],
        writable=fields["writable"],
        scanned=fields.get("scanned", False),  # a server of the first release doesn't say
        vocabulary=keeper,
    )

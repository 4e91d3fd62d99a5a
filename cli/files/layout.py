"""What the user says of a file whose columns don't speak for themselves: their names, uses and gaps."""

import re
from typing import NamedTuple

from tierserve.common.errors import RequestError, shown

MAX_COLUMNS_IN_RANGE = 100_000

_RANGE = re.compile(r"(?P<stem>.*?)(?P<first>[0-9]{1,9})\.\.(?P=stem)?(?P<last>[0-9]{1,9})")


class FileLayout(NamedTuple):
    header: list[str] | None = None  # the names of the columns, for a file that has no header
    columns: dict[str, list[str]] = {}  # noqa: RUF012  # for some inputs, the columns that hold them
    fill: float | None = None  # what an empty cell of a float input stands for


def parse_layout(header: str | None, mappings: list[str] | None, fill: float | None) -> FileLayout:
    """Read the texts of --header and --column.

    Raises:
        RequestError: One of them is malformed.
    """
    columns: dict[str, list[str]] = {}
    for mapping in mappings or []:
        for name, own_columns in _parse_mapping(mapping):
            if name in columns:
                raise RequestError(f"--column names the input {shown(name)} twice. Keep one.")
            columns[name] = own_columns
    if header is None:
        return FileLayout(None, columns, fill)
    return FileLayout(_parse_names(header), columns, fill)


def _parse_mapping(text: str) -> list[tuple[str, list[str]]]:
    """One input takes all the columns. Several inputs take one each, in order."""
    left, _, right = text.partition("=")
    if not left or not right:
        raise RequestError(f"--column {shown(text)} is not INPUT=COLUMNS. An example is dense=I1..I13.")
    inputs = _parse_names(left)
    columns = _parse_names(right)
    if len(inputs) == 1:
        return [(inputs[0], columns)]
    if len(inputs) != len(columns):
        raise RequestError(
            f"--column {shown(text)} has {len(inputs)} inputs, but {len(columns)} columns. Give one for each."
        )
    return [(name, [column]) for name, column in zip(inputs, columns, strict=True)]


def _parse_names(text: str) -> list[str]:
    """Return `label`, `I1`, `I2` and `I3` for `label,I1..I3`."""
    names = []
    for part in text.split(","):
        name = part.strip()
        match = _RANGE.fullmatch(name)
        if match is None:
            names.append(name)
            continue
        numbers = range(int(match["first"]), int(match["last"]) + 1)
        if not 0 < len(numbers) <= MAX_COLUMNS_IN_RANGE:
            raise RequestError(f"{shown(name)} must count upwards, by at most {MAX_COLUMNS_IN_RANGE:,}.")
        digits = len(match["first"])  # so that f01..f12 keeps its zeros
        names += [f"{match['stem']}{number:0{digits}}" for number in numbers]
    return names

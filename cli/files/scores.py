"""Writes predictions, a row for each example, as JSON Lines or CSV."""

import csv
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, TextIO

import msgspec
import numpy as np
import numpy.typing as npt

from tierserve.common.errors import RequestError

Row = dict[str, Any]

_FORMULA = re.compile(r"(?![+-]?[0-9.]+([eE][+-]?[0-9]+)?\Z)(\s*[=+@-]|[\t\r\n])")


def per_example(specs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The outputs that can be parted by example: a jagged one needs its lengths among them."""
    names = {spec["name"] for spec in specs}
    return [s for s in specs if s["batch"] == "example" or (s["batch"] == "jagged" and _lengths(s) in names)]


def rows_of(outputs: dict[str, npt.NDArray[Any]], specs: list[dict[str, Any]]) -> list[Row]:
    columns = {}
    for spec in specs:
        array = outputs[spec["name"]]
        # Through text, a float32 0.1 is written as 0.1 and not as 0.10000000149011612.
        items = (array.astype(str).astype(float) if array.dtype == np.float32 else array).tolist()
        if spec["batch"] == "jagged":
            bounds = [0, *outputs[_lengths(spec)].cumsum().tolist()]
            items = [items[start:end] for start, end in pairwise(bounds)]
        columns[spec["name"]] = items
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _lengths(spec: dict[str, Any]) -> str:
    return f"{spec['name'].rpartition('.')[0]}.lengths"


def write_json_lines(file: TextIO, rows: Iterable[Row]) -> None:
    file.writelines(f"{_json(row)}\n" for row in rows)


def write_csv(file: TextIO, rows: Iterable[Row]) -> None:
    writer = csv.writer(file)
    for number, row in enumerate(rows):
        if number == 0:
            writer.writerow(map(_cell, row))
        writer.writerow(map(_cell, row.values()))


def _cell(value: Any) -> Any:
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], float):
        return value[0]
    if isinstance(value, list | dict):
        return _json(value)
    return (
        f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value
    )  # stays text in a spreadsheet


def _json(value: Any) -> str:
    return msgspec.json.encode(value, enc_hook=str).decode()


@contextmanager
def open_output(path: Path | None) -> Iterator[TextIO]:
    """Standard output, or a file that appears only once it is complete."""
    if path is None:
        yield sys.stdout
        return
    is_device = path.exists() and not path.is_file()
    partial = path if is_device else path.with_name(f".{path.name}.partial")
    try:
        with partial.open("w", encoding="utf-8", newline="") as file:
            yield file
        if not is_device:
            partial.replace(path)
    except OSError as error:
        raise RequestError(f"Can't write {path}: {error.strerror}.") from None
    finally:
        if not is_device:
            partial.unlink(missing_ok=True)

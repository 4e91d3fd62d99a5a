"""Streams a CSV, JSON or JSON Lines file as records that know their place in it."""

import csv
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from tierserve.cli.files.kinds import open_text
from tierserve.common.errors import LimitError, RequestError, TierserveError
from tierserve.serving.messages import MAX_BODY_BYTES
from tierserve.serving.wire.text import loads

logger = logging.getLogger(__name__)

_HEADER_WITHIN_LINES = 50
_TOTALS = ("total", "totals", "grand total", "subtotal")


class Record(NamedTuple):
    place: str  # "line 7"
    fields: dict[str, Any]


class Sheet(NamedTuple):
    columns: list[str]
    records: Iterator[Record]


@contextmanager
def located(*place: object) -> Iterator[None]:
    """Puts a place before the message of an error in the file."""
    try:
        yield
    except RequestError as error:
        raise placed(error, *place) from None


def placed(error: TierserveError, *place: object) -> TierserveError:
    return type(error)(f"{', '.join(map(str, place))}: {error}")


def read_csv(path: Path, is_known: Callable[[str], bool]) -> Sheet:
    """The header is the line, and the delimiter the one, that shows the most names which `is_known`."""
    csv.field_size_limit(MAX_BODY_BYTES)
    with open_text(path) as file:
        start = [line[: 1 << 20].replace("\0", "") for line in islice(file, _HEADER_WITHIN_LINES)]
    candidates = [
        (number, delimiter, [cell.strip() for cell in cells])
        for number, line in enumerate(start, 1)
        for delimiter in ",;\t|"
        for cells in csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    ]
    number, delimiter, columns = max(
        candidates, key=lambda found: (sum(map(is_known, found[2])), sum(map(bool, found[2])))
    )
    return Sheet(columns, _csv_records(path, number, delimiter, columns))


def _csv_records(path: Path, header_line: int, delimiter: str, columns: list[str]) -> Iterator[Record]:
    width = max((i + 1 for i, column in enumerate(columns) if column), default=0)
    blanks = 0
    for line, cells in _csv_rows(path, header_line, delimiter):
        if not "".join(cells).strip(" \t\xa0\x1a"):
            blanks += len(cells) > 1 or width == 1
        elif len(cells) < width or "".join(cells[len(columns) :]).strip():
            raise RequestError(f"{path}, line {line}: it has {len(cells)} cells, but the header has {width}.")
        elif [
            cell.strip("\ufeff ") for cell in cells
        ] != columns:  # files joined end to end repeat their header
            if cells[0].strip(" :").lower() in _TOTALS:
                logger.warning("%s, line %d looks like a row of totals, but is read as data.", path, line)
            yield Record(f"line {line}", dict(zip(columns, cells, strict=False)))
    if blanks:
        logger.warning("%s: skipped %d blank rows.", path, blanks)


def _csv_rows(path: Path, header_line: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    with open_text(path) as file:
        rows = csv.reader(
            islice(file, header_line, None), delimiter=delimiter, skipinitialspace=True, strict=True
        )
        line = header_line + 1
        try:
            for cells in rows:
                yield line, cells
                line = header_line + rows.line_num + 1
        except csv.Error as error:
            raise RequestError(f"{path}, line {line}: {error}. Check its quotes.") from None


def read_json(path: Path) -> Iterator[Record]:
    """The objects in a file: one a line, or in one list, or just one."""
    with open_text(path) as file:
        lines = ((number, line.strip(" \t\r\n\ufeff\x1a")) for number, line in enumerate(file, 1))
        filled = ((number, line) for number, line in lines if line)
        first = list(islice(filled, 2))
        if len(first) == 2 and first[0][1].startswith("{") and first[0][1].endswith("}"):
            for number, line in chain(first, filled):
                with located(path, f"line {number}"):
                    record = _record(f"line {number}", loads(line.encode()))
                yield record
            return
    yield from _json_document(path)


def _json_document(path: Path) -> Iterator[Record]:
    if path.stat().st_size > MAX_BODY_BYTES:
        raise LimitError(f"{path} is one JSON value of over {MAX_BODY_BYTES:,} bytes. Save it as JSON Lines.")
    with open_text(path) as file, located(path):
        value = loads(file.read().rstrip("\x1a").encode())
    for number, item in enumerate(value if isinstance(value, list) else [value], 1):
        with located(path, f"record {number}"):
            record = _record(f"record {number}", item)
        yield record


def _record(place: str, value: Any) -> Record:
    if not isinstance(value, dict):
        raise RequestError('expected an object with named fields, such as {"id": 7, ...}.')
    return Record(place, value)

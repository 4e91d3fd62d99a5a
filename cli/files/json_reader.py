"""Reads the objects of a JSON or JSON Lines file."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from tierserve.cli.files.lines import END_OF_FILE_MARK, read_lines
from tierserve.cli.files.records import FileRecord, located
from tierserve.common.errors import LimitError, RequestError
from tierserve.common.text import BYTE_ORDER_MARK
from tierserve.serving.messages import MAX_BODY_BYTES
from tierserve.serving.wire.text import loads

_PADDING = " \t\r\n" + BYTE_ORDER_MARK + END_OF_FILE_MARK


class _FilledLine(NamedTuple):
    number: int
    text: str


def read_json(path: Path, encoding: str | None) -> Iterator[FileRecord]:
    """Yield the file's objects, which may be one to a line, in one list, or just one.

    Raises:
        RequestError: The file is not JSON, or holds something other than objects.
        LimitError: The file is a single JSON value, and too large to hold in memory.
    """
    if _is_json_lines(path, encoding):
        return _read_json_lines(path, encoding)
    return _read_document(path, encoding)


def _is_json_lines(path: Path, encoding: str | None) -> bool:
    """It is JSON Lines if the first line is a whole object and another line follows."""
    lines = list(islice(_filled_lines(path, encoding), 2))
    if len(lines) < 2:
        return False
    first = lines[0].text
    return first.startswith("{") and first.endswith("}")


def _filled_lines(path: Path, encoding: str | None) -> Iterator[_FilledLine]:
    for number, line in enumerate(read_lines(path, encoding), 1):
        text = line.strip(_PADDING)
        if text:
            yield _FilledLine(number, text)


def _read_json_lines(path: Path, encoding: str | None) -> Iterator[FileRecord]:
    for line in _filled_lines(path, encoding):
        place = f"line {line.number}"
        with located(path, place):
            record = _record(place, loads(line.text.encode()))
        yield record


def _read_document(path: Path, encoding: str | None) -> Iterator[FileRecord]:
    if path.stat().st_size > MAX_BODY_BYTES:
        raise LimitError(f"{path} is one JSON value of over {MAX_BODY_BYTES:,} bytes. Save it as JSON Lines.")
    text = "".join(read_lines(path, encoding)).rstrip(END_OF_FILE_MARK)
    with located(path):
        items = loads(text.encode())
    if not isinstance(items, list):
        items = [items]
    for number, item in enumerate(items, 1):
        place = f"record {number}"
        with located(path, place):
            record = _record(place, item)
        yield record


def _record(place: str, value: object) -> FileRecord:
    if not isinstance(value, dict):
        raise RequestError('expected an object with named fields, such as {"id": 7, ...}.')
    return FileRecord(place, value)

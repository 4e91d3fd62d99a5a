"""Reads delimited text: it finds the delimiter and the first row, and then streams the rows.

`csv.Sniffer` can't do the finding. It knows nothing of title lines above the header, and it takes decimal
commas, or the bars within a bag of ids, for delimiters. The names that the caller expects settle both.
"""

import csv
import logging
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from tierserve.cli.files.lines import END_OF_FILE_MARK, read_lines
from tierserve.cli.files.records import FileRecord, FileTable
from tierserve.common.errors import RequestError
from tierserve.common.text import BYTE_ORDER_MARK
from tierserve.serving.messages import MAX_BODY_BYTES

logger = logging.getLogger(__name__)

WHITESPACE = " "  # As a delimiter, it stands for any run of spaces and tabs.

_USUAL_DELIMITERS = (",", ";", "\t", "|")
_SEARCHED_LINES = 50
_SEARCHED_CHARACTERS = 1 << 20  # of each line
_BLANKS = " \t\N{NO-BREAK SPACE}" + END_OF_FILE_MARK
_HEADER_PADDING = " " + BYTE_ORDER_MARK
_NAMES_OF_TOTALS = ("total", "totals", "grand total", "subtotal")


class CsvRow(NamedTuple):
    line: int  # where the row starts, counted from 1
    delimiter: str
    cells: list[str]


def read_csv(path: Path, encoding: str | None, is_known: Callable[[str], bool]) -> FileTable:
    """Read a file that has a header.

    Args:
        path: The file.
        encoding: Its encoding, or None to guess it.
        is_known: Says whether the caller expects a column of a given name. The header is the line, split
            by the delimiter, that shows the most such names. A tie goes to the most filled cells.
    """

    def score(row: CsvRow) -> tuple[int, int]:
        names = _column_names(row)
        known = sum(map(is_known, names))
        filled = len(names) - names.count("")
        return known, filled

    header = max(opening_rows(path, encoding, _USUAL_DELIMITERS), key=score)
    columns = _column_names(header)
    rows = read_csv_rows(path, encoding, header.delimiter, header.line + 1, multiline_cells=True)
    return FileTable(columns, _records(path, columns, rows))


def read_csv_without_header(path: Path, encoding: str | None, columns: list[str]) -> FileTable:
    """Read a file whose columns the user has named. Its delimiter is the one that gives as many cells."""
    rows = (row for row in opening_rows(path, encoding, _USUAL_DELIMITERS) if "".join(row.cells).strip())
    first = min(rows, key=lambda row: (row.line, abs(len(row.cells) - len(columns))), default=None)
    if first is None:
        return FileTable(columns, iter([]))
    records = read_csv_rows(path, encoding, first.delimiter, first.line, multiline_cells=True)
    return FileTable(columns, _records(path, columns, records))


def opening_rows(path: Path, encoding: str | None, delimiters: Sequence[str]) -> Iterator[CsvRow]:
    """Yield each of the first lines split by each delimiter, for the caller to pick its first row from."""
    csv.field_size_limit(MAX_BODY_BYTES)
    lines = islice(read_lines(path, encoding), _SEARCHED_LINES)
    for number, line in enumerate(lines, 1):
        for delimiter in delimiters:
            yield CsvRow(number, delimiter, _split_line(line[:_SEARCHED_CHARACTERS], delimiter))


def read_csv_rows(
    path: Path, encoding: str | None, delimiter: str, first_line: int, multiline_cells: bool
) -> Iterator[CsvRow]:
    """Stream the rows from `first_line` on.

    Args:
        path: The file.
        encoding: Its encoding, or None to guess it.
        delimiter: What parts the cells. With `multiline_cells`, it is a single character.
        first_line: The line to start at, counted from 1.
        multiline_cells: Whether a quoted cell may hold line ends. If so, a stray quote is an error, since
            it would swallow the rows after it. If not, each line is a row, whatever its quotes.

    Raises:
        RequestError: A row's quotes are wrong.
    """
    csv.field_size_limit(MAX_BODY_BYTES)
    lines = islice(read_lines(path, encoding), first_line - 1, None)
    number = first_line
    try:
        if multiline_cells:
            reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
            for cells in reader:
                yield CsvRow(number, delimiter, cells)
                number = first_line + reader.line_num
        else:
            for line in lines:
                yield CsvRow(number, delimiter, _split_line(line, delimiter))
                number += 1
    except csv.Error as error:
        raise RequestError(f"{path}, line {number}: {error}. Check its quotes.") from None


def _split_line(line: str, delimiter: str) -> list[str]:
    line = line.rstrip("\r\n" + END_OF_FILE_MARK).lstrip(BYTE_ORDER_MARK)
    if delimiter == WHITESPACE:
        return line.split()
    if len(delimiter) > 1 or '"' not in line:  # The csv module takes no delimiter such as "::".
        return line.split(delimiter)
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _column_names(header: CsvRow) -> list[str]:
    return [cell.replace("\0", "").strip() for cell in header.cells]


def _records(path: Path, columns: list[str], rows: Iterator[CsvRow]) -> Iterator[FileRecord]:
    width = _named_width(columns)
    blank_rows = 0
    for line, _, cells in rows:
        if not "".join(cells).strip(_BLANKS):
            # An empty line is only spacing, unless the file has one column. Empty cells may be lost data.
            if len(cells) > 1 or width == 1:
                blank_rows += 1
            continue

        beyond_header = "".join(cells[len(columns) :]).strip()
        if len(cells) < width or beyond_header:
            raise RequestError(f"{path}, line {line}: it has {len(cells)} cells, but the header has {width}.")
        if _repeats_header(cells, columns):
            continue
        if cells[0].strip(" :").lower() in _NAMES_OF_TOTALS:
            logger.warning("%s, line %d looks like a row of totals, but is read as data.", path, line)
        yield FileRecord(f"line {line}", dict(zip(columns, cells, strict=False)))
    if blank_rows:
        logger.warning("%s: skipped %d blank rows.", path, blank_rows)


def _named_width(columns: list[str]) -> int:
    """Count the columns up to the last one with a name. Spreadsheets add empty ones after it."""
    width = len(columns)
    while width > 0 and not columns[width - 1]:
        width -= 1
    return width


def _repeats_header(cells: list[str], columns: list[str]) -> bool:
    """Files that were joined end to end repeat their header, and its byte-order mark."""
    if cells[0].strip(_HEADER_PADDING) != columns[0]:  # This settles nearly every row quickly.
        return False
    return [cell.strip(_HEADER_PADDING) for cell in cells] == columns

"""The rows of a MovieTweetings or MovieLens file, with or without a header, however it was saved."""

import csv
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path

from tierserve.cli.files.cells import whole
from tierserve.cli.files.kinds import kind_of, open_text
from tierserve.common.errors import RequestError, shown

_SEPARATORS = ("::", "\t", ";", ",", "|", " ")
_START_WITHIN_LINES = 50
_BLANK = " \t\r\n\xa0\x1a\ufeff"

Columns = Mapping[str, str]  # for each column, in the usual order: the pattern of its names in a header


def read_rows(path: Path, columns: Columns, needed: int) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's line number and its cells by column. The first `needed` columns must be there."""
    if (kind := kind_of(path)) != "csv":
        raise RequestError(f"{path} holds {kind}. Give a text file with rows of {', '.join(columns)}.")
    first, separator, places = _layout(path, columns, needed)
    width = 1 + max(places[name] for name in islice(columns, needed))
    for number, line in islice(_lines(path), first, None):
        cells = _split(line, separator)
        if not any(cells) or (not cells[0].isdigit() and _header(cells, columns) == places):
            continue  # a header comes again where files were joined
        if len(cells) < width:
            raise RequestError(f"{path}, line {number}: {shown(line)} lacks one of {', '.join(places)}.")
        yield number, {name: cells[place] for name, place in places.items() if place < len(cells)}


def _layout(path: Path, columns: Columns, needed: int) -> tuple[int, str, dict[str, int]]:
    """How many lines come before the rows, what parts their cells, and where each column is."""
    above = ""
    for number, line in islice(_lines(path), _START_WITHIN_LINES):
        for separator in _SEPARATORS:
            cells = _split(line, separator)
            if (places := _header(cells, columns)).keys() >= set(islice(columns, needed)):
                return number, separator, places
            if (
                len(cells) >= needed
                and all(cells[:needed])
                and _is_id(cells[0])
                and _is_row(cells, separator)
            ):
                if separator != " " and sum(map(bool, _split(above, separator))) == len(cells):
                    raise RequestError(
                        f"{path}, line {number - 1}: {shown(above)} is neither a row nor a header that names "
                        f"{', '.join(islice(columns, needed))}. Mend or delete it."
                    )
                return number - 1, separator, {name: place for place, name in enumerate(columns)}
        above = line
    raise RequestError(
        f"{path} has no rows of {', '.join(columns)} at its start. "
        "Part the cells by '::', tabs, commas or semicolons."
    )


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            yield number, line.rstrip("\r\n\x1a").lstrip("\ufeff")


def _split(line: str, separator: str) -> list[str]:
    if separator == " ":
        return line.split()
    if '"' in line and len(separator) == 1 and len(line) < csv.field_size_limit():
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    else:
        cells = line.split(separator)
    return [cell.strip(_BLANK) for cell in cells]


def _header(cells: list[str], columns: Columns) -> dict[str, int]:
    names = [re.sub("[^a-z]", "", cell.lower()) for cell in cells]
    return {
        column: place
        for column, pattern in columns.items()
        for place, name in enumerate(names)
        if re.fullmatch(pattern, name)
    }


def _is_row(cells: list[str], separator: str) -> bool:
    """A title such as '2013 film ratings' has spaces too."""
    return separator != " " or _is_id(cells[1])


def _is_id(cell: str) -> bool:
    try:
        whole(cell)
    except RequestError:
        return False
    return True

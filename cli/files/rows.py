"""Streams a file of embedding rows as chunks of ids and values. binary_rows.py has the binary formats."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import cast

import numpy as np

from tierserve.cli.files import binary_rows
from tierserve.cli.files.cells import Numbers, cell_items, exact_value
from tierserve.cli.files.chunks import RowChunk, RowReadOptions, find_row_columns, id_array, read_id
from tierserve.cli.files.columns import normalized
from tierserve.cli.files.csv_reader import read_csv
from tierserve.cli.files.json_reader import read_json
from tierserve.cli.files.kinds import FileKind, kind_of
from tierserve.cli.files.records import FileRecord, with_place
from tierserve.common.errors import RequestError
from tierserve.serving.inputs.values import items_and_shape


def read_rows(path: Path, encoding: str | None, options: RowReadOptions) -> Iterator[RowChunk]:
    """Yield the file's rows, a chunk at a time.

    Args:
        path: A CSV, JSON, JSON Lines, Parquet, npz or safetensors file.
        encoding: The encoding of a text file, or None to guess it.
        options: The columns to look for, the rows' width and the chunks' size.

    Raises:
        RequestError: The file is faulty. The message names the place.
    """
    match kind_of(path, encoding):
        case FileKind.CSV:
            return _from_csv(path, encoding, options)
        case FileKind.JSON:
            return _from_json(path, encoding, options)
        case FileKind.PARQUET:
            return binary_rows.from_parquet(path, options)
        case FileKind.NPZ:
            return binary_rows.from_npz(path, options)
        case FileKind.SAFETENSORS:
            return binary_rows.from_safetensors(path, options)


def _from_csv(path: Path, encoding: str | None, options: RowReadOptions) -> Iterator[RowChunk]:
    expected = set(map(normalized, options.id_names))
    expected.add(normalized(options.values_name or "values"))
    if options.data_format:
        expected.update(map(normalized, options.value_names))
    table = read_csv(path, encoding, lambda column: normalized(column) in expected)
    return _from_records(path, table.columns, table.records, options)


def _from_json(path: Path, encoding: str | None, options: RowReadOptions) -> Iterator[RowChunk]:
    records = read_json(path, encoding)
    first = next(records, None)
    if first is not None:
        yield from _from_records(path, list(first.fields), chain([first], records), options)


def _from_records(
    path: Path, names: list[str], records: Iterator[FileRecord], options: RowReadOptions
) -> Iterator[RowChunk]:
    columns = find_row_columns(path, names, options)
    numbers = Numbers()
    first_row = 1
    while True:
        ids = []
        rows = []
        places = []
        for place, fields in islice(records, options.chunk_rows):
            try:
                ids.append(read_id(fields[columns.ids], options))
                cells = [fields[column] for column in columns.values]
                rows.append(_parse_row(cells, options, numbers))
            except KeyError as error:
                raise RequestError(f"{path}, {place}: it has no {error}.") from None
            except RequestError as error:
                raise with_place(error, path, place) from None
            places.append(place)
        if not ids:
            return
        yield RowChunk(id_array(ids), np.array(rows), first_row, places)
        first_row += len(ids)


def _parse_row(cells: list[object], options: RowReadOptions, numbers: Numbers) -> Sequence[float]:
    """Read a row from one cell of text, from one JSON list, or from a cell for each dimension."""
    dim = options.dim
    takes_whole_numbers = options.data_format is not None and not options.data_format.holds_floats
    values: Sequence[object]
    match cells:
        case [str() as text] if takes_whole_numbers or (options.data_format and dim == 1):
            values = cell_items(text, dim)
        case [str() as text]:
            values = numbers.vector(text, dim)
        case [list() as listed] if options.data_format and len(options.data_format.shape) > 1:
            values = _flattened(listed, options.data_format.shape)
        case [list() as listed]:
            values = listed
        case _:
            values = cells
    if len(values) != dim:
        raise RequestError(f"it has {len(values)} values, but the table's rows have {dim}.")
    if takes_whole_numbers:
        return list(map(exact_value, values))
    if set(map(type, values)) == {float}:
        return cast("list[float]", values)
    return numbers.each(list(map(str, values)))


def _flattened(listed: list[object], shape: tuple[int, ...]) -> list[object]:
    """A value of several axes is nested lists of its own shape, or one flat list."""
    items, given_shape = items_and_shape(listed, "values")
    if len(given_shape) > 1 and tuple(given_shape) != shape:
        raise RequestError(f"its values have the shape {given_shape}, but the table's have {list(shape)}.")
    return items

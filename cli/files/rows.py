"""Streams a file of embedding rows as chunks of ids and values."""

import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from tierserve.cli.files import cells
from tierserve.cli.files.columns import folded, named, numbered, stem
from tierserve.cli.files.kinds import kind_of, open_parquet
from tierserve.cli.files.records import Record, located, placed, read_csv, read_json
from tierserve.common.errors import RequestError, choices, shown
from tierserve.serving.inputs.values import to_numpy

_VALUE_NAMES = ("values", "value", "embedding", "embeddings", "vector", "vectors", "weight", "weights")

Array = npt.NDArray[Any]


class Wanted(NamedTuple):
    id_names: Sequence[str]
    values_name: str | None
    dim: int
    chunk_rows: int


class Chunk(NamedTuple):
    ids: Array  # integers, or Python ints where no one dtype holds them all
    values: Array
    first_row: int  # counted from 1
    places: Sequence[str] = ()

    def place(self, index: int) -> str:
        return self.places[index] if self.places else f"row {self.first_row + index}"


def read_rows(path: Path, wanted: Wanted) -> Iterator[Chunk]:
    return _READERS[kind_of(path)](path, wanted)


def _pick(path: Path, columns: Sequence[str], wanted: Wanted) -> tuple[str, list[str]]:
    """The column of ids, and those of the values: one holding whole rows, or one for each dimension."""
    with located(path):
        ids = {column for name in wanted.id_names if (column := named(columns, name)) is not None}
        if len(ids) != 1:
            listed = ", ".join(shown(column, 30) for column in sorted(ids) or columns[:10])
            raise RequestError(f"can't tell which holds the ids among {listed}. Name it with --ids.")
        others = [column for column in columns if column not in ids]
        names = [wanted.values_name] if wanted.values_name else _VALUE_NAMES
        found = [[column] for name in names if (column := named(others, name))]
        stems = [wanted.values_name] if wanted.values_name else {stem(column) for column in others}
        found = found or [group for name in stems if name is not None and (group := numbered(others, name))]
        if len(found) > 1:
            found = [group for group in found if len(group) == wanted.dim]
        if len(found) != 1:
            raise RequestError(
                f"can't tell which holds the values: a column of lists, or {wanted.dim} like v0, v1. "
                f"Name it with --values. {choices(wanted.values_name or 'values', others)}"
            )
    return ids.pop(), found[0]


def _chunk(path: Path, ids: Array, values: Array, first_row: int, wanted: Wanted) -> Chunk:
    """From a binary format's arrays."""
    if values.shape != (len(ids), wanted.dim) or values.dtype.kind not in "fiu" or ids.ndim != 1:
        raise RequestError(
            f"{path} must hold one id and {wanted.dim} numbers a row, but holds ids of shape "
            f"{('N', *ids.shape[1:])} and {values.dtype} values of shape {('N', *values.shape[1:])}."
        )
    if ids.dtype.kind == "f" and np.abs(ids).max() >= 2 ** (np.finfo(ids.dtype).nmant + 1):
        raise RequestError(f"{path} holds ids too large for {ids.dtype} to keep exactly. Save them as int64.")
    if ids.dtype.kind not in "iu":
        exact = []
        for row, item in enumerate(ids.tolist(), first_row):
            with located(path, f"row {row}"):
                exact.append(cells.whole(item))
        ids = _id_array(exact)
    return Chunk(ids, values, first_row)


def _id_array(ids: list[int]) -> Array:
    return np.array(ids, np.int64 if min(ids) >= -(2**63) and max(ids) < 2**63 else object)


def _from_records(
    path: Path, columns: Sequence[str], records: Iterable[Record], wanted: Wanted
) -> Iterator[Chunk]:
    id_column, value_columns = _pick(path, columns, wanted)
    numbers, stream, first_row = cells.Numbers(), iter(records), 1
    while True:
        ids, rows, places = [], [], []
        for place, fields in islice(stream, wanted.chunk_rows):
            try:
                ids.append(cells.whole(fields[id_column]))
                rows.append(_row([fields[column] for column in value_columns], wanted.dim, numbers))
            except KeyError as error:
                raise RequestError(f"{path}, {place}: it has no {error}.") from None
            except RequestError as error:
                raise placed(error, path, place) from None
            places.append(place)
        if not ids:
            return
        yield Chunk(_id_array(ids), np.array(rows), first_row, places)
        first_row += len(ids)


def _row(items: list[Any], dim: int, numbers: cells.Numbers) -> list[float]:
    match items:
        case [str() as cell]:
            items = numbers.vector(cell, dim)
        case [list() as listed]:
            items = listed
    if len(items) != dim:
        raise RequestError(f"it has {len(items)} values, but the table's rows have {dim}.")
    return items if set(map(type, items)) == {float} else numbers.each(list(map(str, items)))


def _from_csv(path: Path, wanted: Wanted) -> Iterator[Chunk]:
    known = {folded(name) for name in (*wanted.id_names, wanted.values_name or "values")}
    sheet = read_csv(path, lambda column: folded(column) in known)
    return _from_records(path, sheet.columns, sheet.records, wanted)


def _from_json(path: Path, wanted: Wanted) -> Iterator[Chunk]:
    records = read_json(path)
    if first := next(records, None):
        yield from _from_records(path, list(first.fields), chain([first], records), wanted)


def _from_parquet(path: Path, wanted: Wanted) -> Iterator[Chunk]:
    with open_parquet(path) as file:
        id_column, value_columns = _pick(path, file.schema_arrow.names, wanted)
        first_row = 1
        for batch in file.iter_batches(wanted.chunk_rows, columns=[id_column, *value_columns]):
            for name, column in zip(batch.schema.names, batch.columns, strict=True):
                if column.null_count:
                    row = first_row + column.is_null().index(True).as_py()
                    raise RequestError(f"{path}, row {row}: {shown(name)} is null.")
            parts = [_matrix(path, batch[column], first_row, wanted.dim) for column in value_columns]
            ids = batch[id_column].to_numpy(zero_copy_only=False)
            yield _chunk(path, ids, np.column_stack(parts), first_row, wanted)
            first_row += len(ids)


def _matrix(path: Path, column: Any, first_row: int, dim: int) -> Any:
    if not hasattr(column, "value_lengths"):
        return column.to_numpy(zero_copy_only=False)
    lengths = column.value_lengths().to_numpy()
    for index in np.flatnonzero(lengths != dim)[:1]:
        problem = f"it has {lengths[index]} values, but the table's rows have {dim}"
        raise RequestError(f"{path}, row {first_row + index}: {problem}.")
    return column.flatten().to_numpy(zero_copy_only=False).reshape(-1, dim)


def _from_npz(path: Path, wanted: Wanted) -> Iterator[Chunk]:
    try:
        with zipfile.ZipFile(path) as archive:
            ids_name, value_names = _pick(
                path, [name.removesuffix(".npy") for name in archive.namelist()], wanted
            )
            ids, values = (_Member(archive, name) for name in (ids_name, value_names[0]))
            yield from _from_arrays(path, ids, values, (ids.shape, values.shape), wanted)
    except (zipfile.BadZipFile, zlib.error, ValueError, KeyError, EOFError) as error:
        raise RequestError(f"{path} can't be read as an npz file of numbers: {error}") from None


class _Member:
    """An array in an npz file, sliced from start to end without loading all of it."""

    def __init__(self, archive: zipfile.ZipFile, name: str) -> None:
        self._file = archive.open(f"{name}.npy")
        old = np.lib.format.read_magic(self._file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        self.shape, by_columns, self._dtype = read_header(self._file)
        self._whole = np.lib.format.read_array(archive.open(f"{name}.npy")) if by_columns else None

    def __getitem__(self, rows: slice) -> Array:
        if self._whole is not None:
            return self._whole[rows]
        shape = (rows.stop - rows.start, *self.shape[1:])
        data = self._file.read(int(np.prod(shape)) * self._dtype.itemsize)
        return np.frombuffer(data, self._dtype).reshape(shape)


def _from_safetensors(path: Path, wanted: Wanted) -> Iterator[Chunk]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:  # NumPy has no bfloat16
            ids_name, value_names = _pick(path, file.keys(), wanted)
            ids, values = file.get_slice(ids_name), file.get_slice(value_names[0])
            yield from _from_arrays(path, ids, values, (ids.get_shape(), values.get_shape()), wanted)
    except SafetensorError as error:
        raise RequestError(f"{path} can't be read as safetensors: {error}") from None


def _from_arrays(
    path: Path, ids: Any, values: Any, shapes: tuple[Sequence[int], Sequence[int]], wanted: Wanted
) -> Iterator[Chunk]:
    if not shapes[0] or shapes[0][:1] != shapes[1][:1]:
        raise RequestError(f"{path} has ids of shape {shapes[0]} but values of shape {shapes[1]}.")
    for start in range(0, shapes[0][0], wanted.chunk_rows):
        rows = slice(start, min(start + wanted.chunk_rows, shapes[0][0]))
        yield _chunk(path, to_numpy(ids[rows]), to_numpy(values[rows]), start + 1, wanted)


_READERS = {
    "csv": _from_csv,
    "json": _from_json,
    "parquet": _from_parquet,
    "npz": _from_npz,
    "safetensors": _from_safetensors,
}

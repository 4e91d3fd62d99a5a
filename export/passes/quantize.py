"""Quantize: stream a table's rows into FBGEMM's format, a file for each bucket, and write its id map.

Memory holds one chunk, whatever the table's size. A value that the format can't hold is an error.
"""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tierserve.common.errors import ExportError
from tierserve.export.capture.table_source import TableSource
from tierserve.tables.formats import Bytes, RowFormat, UnfitRowError
from tierserve.tables.kernels import idmap
from tierserve.tables.spec import Keys, Part, bucket_start
from tierserve.tables.store.blobs import Blobs

FILE_BYTES = 64 << 20
_CHUNK_VALUES = 1 << 18  # small enough to stay in the processor's cache
_MEASURED_CHUNKS = 64


class Error(NamedTuple):
    """Of quantization, over evenly spaced chunks of a large table and all of a small one."""

    largest: float = 0.0
    relative: float = 0.0  # root mean square, over that of the values


def write_rows(
    source: TableSource,
    form: RowFormat,
    rows: int,
    buckets: int,
    files: Blobs,
    advance: Callable[[int], None],
) -> tuple[Part, Error]:
    """`rows` may exceed the trained rows: the spare ones are zeros."""
    row_bytes, chunk_rows = form.row_bytes(source.dim), max(1, _CHUNK_VALUES // source.dim)
    every = source.rows // chunk_rows // _MEASURED_CHUNKS + 1
    sums = np.zeros(3)  # the largest error, and the squares of errors and of values

    def chunks() -> Iterator[Bytes]:
        for number, values in enumerate(source.chunks(chunk_rows)):
            stored = _stored(source, form, values, number * chunk_rows)
            if number % every == 0 and not source.quantized:
                error = np.abs(form.dequantize(stored, source.dim) - values, dtype=np.float64)
                sums[:] = (
                    max(sums[0], error.max()),
                    sums[1] + np.square(error).sum(),
                    sums[2] + np.square(values, dtype=np.float64).sum(),
                )
            advance(len(values))
            yield stored
        for start in range(source.rows, rows, chunk_rows):
            yield np.zeros((min(chunk_rows, rows - start), row_bytes), np.uint8)

    part = _write_part(chunks(), rows, row_bytes, buckets, files, "rows")
    return part, Error(float(sums[0]), float(np.sqrt(sums[1] / sums[2])) if sums[2] else 0.0)


def _stored(source: TableSource, form: RowFormat, values: Any, first_row: int) -> Bytes:
    try:
        return form.checked(values) if source.quantized else form.quantize(values)
    except UnfitRowError as error:
        raise ExportError(
            f"Row {first_row + error.row} of table '{source.name}' ({source.weight}) {error}. "
            "Export another checkpoint, or mend the row."
        ) from None


def write_keys(source: TableSource, rows: int, files: Blobs) -> Keys:
    """Without an id map of its own, a table's trained ids are its row numbers."""
    steps = range(0, source.rows, 1 << 20)
    numbered = ((ids := np.arange(start, min(start + steps.step, source.rows)), ids) for start in steps)
    count = idmap.cell_count(rows)
    with tempfile.TemporaryFile(dir=files.folder) as scratch:  # mapped, since it may not fit in memory
        cells = np.asarray(np.memmap(scratch, np.int64, "w+", shape=count))
        cells[idmap.UNUSED] = source.rows
        for keys, slots in source.id_map.owners() if source.id_map else numbered:
            idmap.fill(cells, np.ascontiguousarray(keys), np.ascontiguousarray(slots))
        part = _write_part(
            [cells.view(np.uint8).reshape(count, -1)], count, idmap.CELL_BYTES, 1, files, "keys"
        )
    return (
        Keys(source.id_map.rule, tuple(source.id_map.params), part)
        if source.id_map
        else Keys("exact", (), part)
    )


def _write_part(
    chunks: Iterable[Bytes], rows: int, row_bytes: int, buckets: int, files: Blobs, suffix: str
) -> Part:
    """A bucket over FILE_BYTES takes several files, so that compaction never holds more."""
    count = min(rows, buckets * -(-rows * row_bytes // (buckets * FILE_BYTES)))
    stream, left = iter(chunks), np.zeros((0, row_bytes), np.uint8)

    def take(wanted: int) -> Iterator[Bytes]:
        nonlocal left
        while wanted:
            left = left if len(left) else next(stream)
            piece, left = left[:wanted], left[wanted:]
            wanted -= len(piece)
            yield np.ascontiguousarray(piece)

    sizes = [bucket_start(n + 1, count, rows) - bucket_start(n, count, rows) for n in range(count)]
    return Part(rows, row_bytes, tuple(files.put(take(size), suffix) for size in sizes))

"""Reads Parquet files through PyArrow, which is optional."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from tierserve.cli.files.records import FileRecord
from tierserve.common.errors import RequestError

if TYPE_CHECKING:
    from pyarrow.parquet import ParquetFile

_BATCH_ROWS = 4096


@contextmanager
def open_parquet(path: Path) -> Iterator["ParquetFile"]:
    """Open a Parquet file.

    Raises:
        RequestError: PyArrow is not installed, or it fails on the file, also within the block.
    """
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise RequestError("Reading Parquet needs PyArrow: pip install pyarrow") from None
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            yield file
    except (pyarrow.ArrowException, OSError) as error:
        raise RequestError(f"{path} can't be read as Parquet: {error}") from None


def read_parquet(path: Path) -> Iterator[FileRecord]:
    """Yield the file's rows. A struct's fields become columns with names such as `tags.weights`."""
    with open_parquet(path) as file:
        import pyarrow

        row = 0
        for batch in file.iter_batches(_BATCH_ROWS):
            table = pyarrow.Table.from_batches([batch])
            while any(map(pyarrow.types.is_struct, table.schema.types)):
                table = table.flatten()
            for fields in table.to_pylist():
                row += 1
                yield FileRecord(f"row {row}", fields)

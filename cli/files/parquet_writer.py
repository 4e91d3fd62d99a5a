"""Writes predictions as Parquet, through PyArrow, which is optional."""

import tempfile
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from tierserve.cli.files.scores import ScoreRow
from tierserve.common.errors import RequestError

_GROUP_ROWS = 16_384


def write_parquet(file: BinaryIO, rows: Iterable[ScoreRow]) -> None:
    """Write the rows. A column's type may show only late, so they wait in temporary files until the end.

    Raises:
        RequestError: PyArrow is not installed, or a column has values of several types.
    """
    try:
        import pyarrow
        import pyarrow.parquet as parquet
    except ImportError:
        raise RequestError("Writing Parquet needs PyArrow: pip install pyarrow") from None

    rows = iter(rows)
    with tempfile.TemporaryDirectory() as folder:
        try:
            groups: list[Path] = []
            while group := list(islice(rows, _GROUP_ROWS)):
                groups.append(Path(folder, str(len(groups))))
                parquet.write_table(pyarrow.Table.from_pylist(group), groups[-1])
            schemas = list(map(parquet.read_schema, groups))
            schema = pyarrow.unify_schemas(schemas, promote_options="permissive")
            with parquet.ParquetWriter(file, schema) as writer:
                for path in groups:
                    writer.write_table(parquet.read_table(path).cast(schema))
        except (pyarrow.ArrowException, OverflowError) as error:
            raise RequestError(
                f"Parquet can't hold a column of the output: {error}. End --out with .jsonl or .csv."
            ) from None

"""Tells a file's format by its content, and opens text in whatever encoding it was saved."""

import codecs
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, TextIO

from tierserve.common.errors import RequestError

Kind = Literal["csv", "json", "parquet", "npz", "safetensors"]

_UNREAD = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    b"\x1f\x8b": "compressed. Unpack it with gunzip",
    b"\x93NUMPY": "a single array. Save it with numpy.savez(file, ids=..., values=...)",
}


def _as_cp1252(error: UnicodeError) -> tuple[str, int]:
    """Windows saves CSV in its own code page. That only shows in text, so a guess can't change a number."""
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("tierserve.cp1252", _as_cp1252)


def kind_of(path: Path) -> Kind:
    start = _start(path)
    if start.startswith(b"PAR1"):
        return "parquet"
    if start.startswith(b"PK\x03\x04") and b".npy" in start:
        return "npz"
    if start[5:9] == b"\0\0\0{":
        return "safetensors"
    for magic, what in _UNREAD.items():
        if start.startswith(magic):
            raise RequestError(f"{path} is {what}.")
    if not (first := start.decode(json.detect_encoding(start), "replace").lstrip()[:1]):
        raise RequestError(f"{path} is empty.")
    suffix = path.suffix.lower()
    if suffix in (".json", ".jsonl", ".ndjson") or (first in "[{" and suffix not in (".csv", ".tsv")):
        return "json"
    return "csv"


def open_text(path: Path) -> TextIO:
    return path.open(encoding=json.detect_encoding(_start(path)), errors="tierserve.cp1252", newline="")


@contextmanager
def open_parquet(path: Path) -> Iterator[Any]:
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


def _start(path: Path) -> bytes:
    try:
        if path.exists() and not path.is_file():
            raise RequestError(f"{path} is a folder or a pipe. Give one ordinary file.")
        with path.open("rb") as file:
            return file.read(4096)
    except OSError as error:
        raise RequestError(f"Can't read {path}: {error.strerror}.") from None

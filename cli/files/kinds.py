"""Tells a file's format by its content."""

from enum import StrEnum
from pathlib import Path

from tierserve.cli.files.lines import read_lines
from tierserve.common.errors import RequestError


class FileKind(StrEnum):
    CSV = "csv"
    JSON = "json"  # JSON Lines too
    PARQUET = "parquet"
    NPZ = "npz"
    SAFETENSORS = "safetensors"


_ZIP_MAGIC = b"PK\x03\x04"
# The first bytes of formats that are given by mistake, and what to say of each.
_REFUSED_FORMATS = {
    _ZIP_MAGIC: "a zip archive or an Excel workbook. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    b"\x1f\x8b": "compressed. Unpack it with gunzip",
    b"\x93NUMPY": "a single array. Save it with numpy.savez(file, ids=..., values=...)",
}


def kind_of(path: Path, encoding: str | None) -> FileKind:
    """Return the file's format.

    Raises:
        RequestError: The file is unreadable, empty, or in a format that no command reads.
    """
    start = _first_bytes(path)
    if start.startswith(b"PAR1"):
        return FileKind.PARQUET
    if start.startswith(_ZIP_MAGIC) and b".npy" in start:
        return FileKind.NPZ
    # Safetensors starts with its header's length in eight bytes, the high ones zero, and then JSON.
    if start[5:9] == b"\0\0\0{":
        return FileKind.SAFETENSORS
    for magic, description in _REFUSED_FORMATS.items():
        if start.startswith(magic):
            raise RequestError(f"{path} is {description}.")
    return _kind_of_text(path, encoding)


def _kind_of_text(path: Path, encoding: str | None) -> FileKind:
    first_line = _first_filled_line(path, encoding)
    suffix = path.suffix.lower()
    if suffix in (".json", ".jsonl", ".ndjson"):
        return FileKind.JSON
    if suffix in (".csv", ".tsv"):
        return FileKind.CSV
    if first_line.startswith(("[", "{")):
        return FileKind.JSON
    return FileKind.CSV


def _first_bytes(path: Path) -> bytes:
    try:
        if path.exists() and not path.is_file():
            raise RequestError(f"{path} is a folder or a pipe. Give one ordinary file.")
        with path.open("rb") as file:
            return file.read(4096)
    except OSError as error:
        raise RequestError(f"Can't read {path}: {error.strerror}.") from None


def _first_filled_line(path: Path, encoding: str | None) -> str:
    for line in read_lines(path, encoding):
        if not line.isspace() and line != "":
            return line.lstrip()
    raise RequestError(f"{path} is empty.")

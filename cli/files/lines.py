"""Streams the lines of a text file, in the encoding that the user named or else in a guessed one."""

import io
from collections.abc import Iterator
from pathlib import Path

from tierserve.common.errors import RequestError
from tierserve.common.text import BYTE_ORDER_MARK, guess_encoding

END_OF_FILE_MARK = "\x1a"  # Some Windows programs end a file with Ctrl-Z.
SAMPLE_BYTES = 1 << 20  # how far beyond the first line that is not ASCII the guess looks


def read_lines(path: Path, encoding: str | None) -> Iterator[str]:
    """Yield the file's lines with their line ends, and without the file's byte-order mark.

    ASCII says nothing about the encoding, and a file may start with gigabytes of it. So the guess is put
    off until the first line that holds another byte. UTF-16 shows at once, by its zero bytes.

    Raises:
        RequestError: A part of the file is not text in the named or guessed encoding.
    """
    lines_read = 0
    offset = 0
    if encoding is None:
        # Latin-1 gives one character for each byte.
        with path.open(encoding="latin_1", newline="") as file:
            for line in file:
                if not line.isascii() or (offset == 0 and "\0" in line):
                    encoding = guess_encoding(_sample(path, offset, len(line) + SAMPLE_BYTES))
                    break
                yield line
                lines_read += 1
                offset += len(line)
        if encoding is None:
            return

    with path.open("rb") as binary:
        binary.seek(offset)
        try:
            for line in io.TextIOWrapper(binary, encoding, newline=""):
                if lines_read == 0:
                    line = line.removeprefix(BYTE_ORDER_MARK)
                yield line
                lines_read += 1
        except UnicodeError as error:
            raise RequestError(
                f"{path}, near line {lines_read + _lines_ahead(error) + 1}: it is not {encoding} text. "
                "Name its encoding with --encoding, or save it as UTF-8."
            ) from None


def _sample(path: Path, offset: int, size: int) -> bytes:
    """Read about `size` bytes from `offset`, without cutting a character in two."""
    with path.open("rb") as file:
        file.seek(offset)
        data = file.read(size)
    if len(data) < size:
        return data
    # In UTF-8, UTF-16 and UTF-32, a character ends at a multiple of four bytes if the last two are ASCII.
    end = size - size % 4
    while not data[end - 2 : end].isascii():
        end -= 4
    return data[:end]


def _lines_ahead(error: UnicodeError) -> int:
    """Python decodes a block at a time. Count the lines of that block that come before the bad byte."""
    if isinstance(error, UnicodeDecodeError):
        return error.object.count(b"\n", 0, error.start)
    return 0

"""Many names in three arrays, so that no step makes a Python object for each. It needs only NumPy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from tierserve.common.errors import shown
from tierserve.tables.formats import Bytes, Ints

MAX_NAME_BYTES = 512  # in UTF-8
SPARE_BYTES = 8  # Kernels read whole words, so this many bytes follow the last name.

_FIRST_NOT_ASCII = 128

Strings = npt.NDArray[np.str_]


@dataclass(frozen=True)
class NameList:
    """Name i is the UTF-8 in `text[starts[i] : starts[i] + lengths[i]]`.

    Kernels trust these arrays. They are contiguous and writable, and `text` ends in SPARE_BYTES more bytes.
    """

    text: Bytes
    starts: Ints
    lengths: Ints

    @classmethod
    def from_strings(cls, strings: Sequence[str]) -> Self:
        """Raises TypeError if an item is no str, and UnicodeEncodeError if one holds a lone surrogate."""
        joined = "\0".join(strings).encode()
        text = with_spare_bytes(joined)
        ends = np.flatnonzero(text[: len(joined) + 1] == 0)
        if len(ends) != len(strings):  # There is no name, or one holds the separator.
            encoded = [string.encode() for string in strings]
            return cls.from_joined(b"".join(encoded), np.array(list(map(len, encoded)), np.int64))
        lengths = np.diff(ends, prepend=-1) - 1
        return cls(text, ends - lengths, lengths)

    @classmethod
    def from_array(cls, strings: npt.NDArray[Any]) -> Self:
        """Take an array of any shape, in C order. It raises as `from_strings` does."""
        if strings.dtype.kind != "U":
            return cls.from_strings(strings.reshape(-1).tolist())
        flat = np.ascontiguousarray(strings, strings.dtype.newbyteorder("=")).reshape(-1)
        code_points = flat.view(np.uint32)
        if code_points.size == 0 or code_points.max() >= _FIRST_NOT_ASCII:
            return cls.from_strings(flat.tolist())
        width = code_points.size // flat.size
        lengths = np.char.str_len(flat).astype(np.int64, copy=False)
        return cls(with_spare_bytes(code_points.astype(np.uint8).data), np.arange(flat.size) * width, lengths)

    @classmethod
    def from_joined(cls, joined: bytes | bytearray | memoryview, lengths: Ints) -> Self:
        """Take names that lie end to end. Raises ValueError unless the lengths add up."""
        if ((lengths < 0) | (lengths > len(joined))).any() or lengths.sum() != len(joined):
            raise ValueError("the names' lengths don't add up")
        return cls(with_spare_bytes(joined), lengths.cumsum() - lengths, lengths)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, chosen: slice | Ints) -> "NameList":
        return NameList(self.text, self.starts[chosen], self.lengths[chosen])

    def joined(self) -> Bytes:
        """The names end to end, with nothing between them."""
        return self.text[byte_positions(self.starts, self.lengths)]

    def shown(self, position: int) -> str:
        """One name, for a message."""
        start = self.starts[position]
        name = self.text[start : start + self.lengths[position]].tobytes()
        return shown(name.decode(errors="backslashreplace"))

    def to_array(self) -> Strings:
        """The names as a flat array of str. They must be valid UTF-8 with no NUL, as stored names are."""
        width = max(int(self.lengths.max(initial=0)), 1)
        padded = np.zeros((len(self), width), np.uint8)
        padded[np.arange(width) < self.lengths[:, np.newaxis]] = self.joined()
        if padded.max(initial=0) < _FIRST_NOT_ASCII:
            return padded.astype(np.uint32).view(f"U{width}").reshape(-1)
        return np.char.decode(padded.view(f"S{width}").reshape(-1), "utf-8")

    def first_unfit(self) -> tuple[int, str] | None:
        """The position of a name that a vocabulary can't store, and the end of a sentence that says why."""
        too_long = np.flatnonzero(self.lengths > MAX_NAME_BYTES)
        if len(too_long):
            size = self.lengths[too_long[0]]
            return int(too_long[0]), f"takes {size:,} bytes in UTF-8, over the limit of {MAX_NAME_BYTES}"
        joined = self.joined()
        ends = self.lengths.cumsum()
        if not joined.all():  # NumPy's arrays of str lose a NUL at the end of a name.
            return int(ends.searchsorted(joined.argmin(), side="right")), "holds the character NUL"
        try:
            np.insert(joined, ends, 0).tobytes().decode()  # apart, so that no character spans two names
        except UnicodeDecodeError as error:
            return error.object.count(0, 0, error.start), "is not valid UTF-8"
        return None


def with_spare_bytes(data: bytes | bytearray | memoryview) -> Bytes:
    """A copy of the data that can be a NameList's `text`."""
    text = np.zeros(len(data) + SPARE_BYTES, np.uint8)
    text[: len(data)] = np.frombuffer(data, np.uint8)
    return text


def byte_positions(starts: Ints, lengths: Ints) -> Ints:
    """The position of every byte of some ranges, in order."""
    bytes_before = lengths.cumsum() - lengths
    positions: Ints = np.repeat(starts - bytes_before, lengths)
    positions += np.arange(len(positions))
    return positions

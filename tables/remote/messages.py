"""What a calling host tells a shard's host: which files to hold, and which rows to pool."""

from typing import Any, NamedTuple

import msgspec
import numpy as np
import xxhash
from msgspec.structs import replace

from tierserve.tables.formats import Floats, Ints
from tierserve.tables.kernels.records import JOB, Records
from tierserve.tables.spec import Blob, Shard, Table

_NO_FILE = Blob("", 0)
_DTYPES: list[np.dtype[Any]] = [JOB, np.dtype(np.int64), np.dtype(np.int64), np.dtype(np.float32)]


def host_of(shard: Shard) -> str | None:
    """'remote:a', for a shard in that host's RAM or on its SSD."""
    return ":".join(shard.device.split(":")[:2]) if shard.device_type == "remote" else None


class Share(msgspec.Struct, frozen=True):
    """An export's tables as one host sees them: with its own shards only, on 'cpu' and 'ssd'."""

    tables: tuple[Table, ...]
    cache_bytes: int

    @classmethod
    def of(cls, host: str, tables: tuple[Table, ...], cache_bytes: int) -> "Share":
        tiers = {host: "cpu", f"{host}:ssd": "ssd"}

        def seen(table: Table) -> Table:
            shards = tuple(replace(s, device=tiers[s.device]) for s in table.shards if s.device in tiers)
            data = replace(table.data, files=(_NO_FILE,) * len(table.data.files))  # a Holding names them
            return replace(table, data=data, shards=shards, keys=None, hot_rows=None)

        return cls(tuple(map(seen, tables)), cache_bytes)

    def file_numbers(self) -> list[int]:
        """The files that have rows of its shards. After a reshard, two hosts may share one."""
        numbers, first = set[int](), 0
        for table in self.tables:
            files, rows = len(table.data.files), table.data.rows
            for shard in table.shards:
                ends = shard.row_offset + 1, shard.row_offset + shard.rows
                low, high = (first + (end * files - 1) // rows for end in ends)
                numbers.update(range(low, high + 1))
            first += files
        return sorted(numbers)


class Holding(NamedTuple):
    """A share's files in one snapshot. Its key follows from their contents, so its rows never change."""

    key: str
    share: Share
    files: dict[int, Blob]

    @classmethod
    def of(cls, share: Share, files: dict[int, Blob]) -> "Holding":
        return cls(xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode([share, files])), share, files)


class Question(NamedTuple):
    """Weighted sums of rows. The answer is their float32 values, end to end."""

    jobs: Records
    offsets: Ints
    rows: Ints
    weights: Floats

    def encode(self) -> bytes:
        """Ray passes plain bytes without pickling them."""
        return b"".join(array.tobytes() for array in (np.array(list(map(len, self)), np.int64), *self))

    @classmethod
    def decode(cls, data: bytes) -> "Question":
        buffer, at, arrays = bytearray(data), 32, []
        for count, dtype in zip(np.frombuffer(data, np.int64, 4), _DTYPES, strict=True):
            arrays.append(np.frombuffer(buffer, dtype, count, at))
            at += arrays[-1].nbytes
        return cls(*arrays)

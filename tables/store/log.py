"""The update log: segments of checksummed frames. docs/formats.md has the layout.

A frame is all the requests of one sync, and the next frame is written only after that sync. So a
crash can tear the last frame alone, and a bad frame with a good one after it is damage.
"""

import contextlib
import errno
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from tierserve.common.errors import FolderError, UnavailableError
from tierserve.tables.formats import Ints
from tierserve.tables.store.disk import Buffer, Disk
from tierserve.tables.store.mapping import Mapping

FORMAT = 1
MAX_SEGMENT_BYTES = 1 << 30
_MAGIC = b"TSLG"
_FRAME = struct.Struct("<4sIQQQQ")  # magic, format, version before, last version, size, checksum
_HEADER_BYTES = _FRAME.size + 8  # and a checksum of that header
_RECORD = struct.Struct("<Qd16sQQQ")  # version, time, request id, digest, rows, bytes of rows
NO_ID = bytes(16)


class Stamp(NamedTuple):
    version: int
    time: float
    request: bytes  # a hash of the request's id, or NO_ID
    digest: int  # of the request's content, to tell a retry from a reused id


class LogRecord(NamedTuple):
    """One request, as read back."""

    stamp: Stamp
    keys: Ints
    rows_address: int  # the keys' rows lie end to end from here


def segment_path(folder: Path, after: int) -> Path:
    return folder / f"after-{after:016d}.log"


def segments(folder: Path) -> dict[int, Path]:
    """By the version that each follows, oldest first."""
    return {int(path.stem[6:]): path for path in sorted(folder.glob("after-" + "[0-9]" * 16 + ".log"))}


def encode_record(stamp: Stamp, keys: list[Ints], rows: list[Buffer]) -> bytes:
    size = sum(chunk.nbytes for chunk in rows)
    header = _RECORD.pack(*stamp, sum(map(len, keys)), size + -size % 8)
    pieces: list[Buffer] = [header, *keys, *rows, bytes(-size % 8)]
    return b"".join(pieces)


def _frame_at(fd: int, offset: int, path: Path, limit: int) -> tuple[int, int, int] | None:
    """The version before, the last version and the size of a whole frame that is no newer than `limit`."""
    header = os.pread(fd, _HEADER_BYTES, offset)
    # Seeded by its place, so that a frame's copy inside someone's rows is not taken for one.
    if header[_FRAME.size :] != xxhash.xxh3_64_digest(header[: _FRAME.size], seed=offset):
        return None
    _, version, before, last, size, checksum = _FRAME.unpack_from(header)
    if version > FORMAT:
        raise FolderError(f"{path} has format version {version}; this tierserve reads {FORMAT}. Upgrade it.")
    if last > limit or xxhash.xxh3_64_intdigest(os.pread(fd, size, offset + _HEADER_BYTES)) != checksum:
        return None
    return before, last, size


class LogReader:
    """Follows the log from a version. Its records stay readable for as long as it exists."""

    def __init__(self, folder: Path, after: int) -> None:
        self.version = self.segment = after
        self.offset = self.bytes_read = 0
        self._folder = folder
        self._mappings: dict[int, tuple[Mapping, Buffer]] = {}

    @property
    def path(self) -> Path:
        return segment_path(self._folder, self.segment)

    def read(self, limit: int) -> Iterator[LogRecord]:
        """The records of each whole frame that ends at or before the version `limit`."""
        while True:
            yield from self._read_segment(limit)
            ended = self.version >= limit or self.version == self.segment
            if ended or not segment_path(self._folder, self.version).exists():
                return
            self.segment, self.offset = self.version, 0

    def _read_segment(self, limit: int) -> Iterator[LogRecord]:
        path = self.path
        try:
            fd = os.open(path, os.O_RDONLY)
        except FileNotFoundError:
            return
        try:
            while self.version < limit and (frame := _frame_at(fd, self.offset, path, limit)):
                before, last, size = frame
                if before != self.version:
                    raise self.damage()
                yield from self._records(self.offset + _HEADER_BYTES, size)
                self.version = last
                self.offset += _HEADER_BYTES + size
                self.bytes_read += _HEADER_BYTES + size
        finally:
            os.close(fd)

    def _records(self, offset: int, size: int) -> Iterator[LogRecord]:
        if self.segment not in self._mappings:
            mapping = Mapping(self.path, MAX_SEGMENT_BYTES)  # past its end, so that it never has to move
            self._mappings[self.segment] = mapping, mapping.bytes()
        mapping, data = self._mappings[self.segment]
        end = offset + size
        while offset < end:
            version, time, request, digest, count, row_bytes = _RECORD.unpack_from(data, offset)
            rows_at = offset + _RECORD.size + 8 * count
            keys = data[offset + _RECORD.size : rows_at].view(np.int64)
            yield LogRecord(Stamp(version, time, request, digest), keys, mapping.address + rows_at)
            offset = rows_at + row_bytes

    def check_end(self) -> None:
        """After reading all there is: raise unless what is left is at most one torn frame."""
        later = [after for after in segments(self._folder) if after > self.version]
        if not (later or self._frame_follows()):
            return
        if self.path.exists():  # a running writer may have finished this frame since
            with self.path.open("rb") as file:
                if _frame_at(file.fileno(), self.offset, self.path, 2**63):
                    return
        if self.segment == self.version or not segment_path(self._folder, self.version).exists():
            raise self.damage()

    def _frame_follows(self) -> bool:
        if not self.path.exists() or self.path.stat().st_size <= self.offset:
            return False
        with self.path.open("rb") as file:
            rest = os.pread(file.fileno(), MAX_SEGMENT_BYTES, self.offset)
            at = 0
            while (at := rest.find(_MAGIC, at + 1)) > 0:
                if _frame_at(file.fileno(), self.offset + at, self.path, 2**63):
                    return True
        return False

    def damage(self) -> FolderError:
        return FolderError(
            f"The update log is damaged or incomplete after version {self.version}, "
            f"at byte {self.offset:,} of "
            f"{self.path}. Restore the state folder from a backup; or, to give up all later writes, cut that "
            "file to that size and delete the later .log files and the state's `head` file."
        )


class LogWriter:
    """Appends frames where a reader of the whole log stopped."""

    def __init__(self, folder: Path, end: LogReader, disk: Disk) -> None:
        self._folder, self._disk = folder, disk
        self._segment, self._offset, self.version = end.segment, end.offset, end.version
        self._fd: int | None = None
        self._failure: str | None = None
        if end.path.exists():
            self._open()

    def _open(self) -> int:
        """Drop a torn tail, and make durable whatever a killed writer left whole but unsynced."""
        fd = self._disk.open(segment_path(self._folder, self._segment))
        try:
            self._disk.truncate(fd, self._offset)
            self._disk.sync(fd)
            self._disk.sync_folder(self._folder)
        except OSError:
            os.close(fd)
            raise
        self._fd = fd
        return fd

    def start_segment(self, after: int) -> None:
        """The next frame opens a new segment, which follows this version."""
        self.close()
        self._segment, self._offset, self.version = after, 0, after

    def append(self, records: list[bytes], last: int) -> None:
        """Returns once the records are durable."""
        self.check()
        payload = b"".join(records)
        if self._offset + _HEADER_BYTES + len(payload) > MAX_SEGMENT_BYTES:
            self.start_segment(self.version)
        header = _FRAME.pack(
            _MAGIC, FORMAT, self.version, last, len(payload), xxhash.xxh3_64_intdigest(payload)
        )
        header += xxhash.xxh3_64_digest(header, seed=self._offset)
        try:
            fd = self._open() if self._fd is None else self._fd
            self._disk.write(fd, self._offset, header + payload)
        except OSError as error:
            self.close()  # reopening drops the part that was written
            remedy = "Free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Check the disk"
            raise UnavailableError(
                f"Can't write the update log in {self._folder}: {error.strerror}. Nothing was applied, and "
                f"predictions go on. {remedy}, then send the write again."
            ) from None
        try:
            self._disk.sync(fd)
        except OSError as error:
            self.fail(error)
            self._retract(fd)
            self.check()
        self._offset += _HEADER_BYTES + len(payload)
        self.version = last

    def fail(self, error: OSError) -> None:
        """After a failed sync the page cache may no longer match the disk, so a retry would prove nothing."""
        self._failure = (
            f"A sync in {self._folder} failed: {error.strerror}. Writes are refused, and predictions go on. "
            "Check the disk, then restart the server."
        )

    def check(self) -> None:
        if self._failure:
            raise UnavailableError(self._failure)

    def _retract(self, fd: int) -> None:
        with contextlib.suppress(OSError):
            self._disk.write(fd, self._offset, bytes(_HEADER_BYTES))

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None

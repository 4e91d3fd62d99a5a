"""The update log, a write-ahead log of rows: segment files of frames, with a record for each write request.

A frame holds all the requests of one sync, and the next frame is written only after that sync. So a crash
can tear only the last frame, and a bad frame with a good one after it is damage. docs/formats.md has the
layout.
"""

import contextlib
import errno
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tierserve.common.errors import FolderError, UnavailableError
from tierserve.tables.formats import Ints
from tierserve.tables.store.disk import Buffer, Disk
from tierserve.tables.store.frames import FRAME_HEADER_BYTES, MAGIC, encode_frame, read_frame
from tierserve.tables.store.mapping import Mapping

MAX_SEGMENT_BYTES = 1 << 30
NO_ID = bytes(16)
_KEY_BYTES = 8
_RECORD_HEADER = struct.Struct("<Qd16sQQQ")  # the four fields of a Stamp, number of keys, bytes of rows


class Stamp(NamedTuple):
    """What identifies a write request in the log."""

    version: int
    time: float
    request: bytes  # a hash of the request's id, or NO_ID
    digest: int  # a hash of the request's content, to tell a retry from a reused id


class LogRecord(NamedTuple):
    """One write request, as it is read back. Its keys and rows lie in the reader's mapping of the log."""

    stamp: Stamp
    keys: Ints
    rows_address: int  # the keys' rows lie end to end from here


def segment_path(folder: Path, after: int) -> Path:
    """The path of the segment whose first frame follows the version `after`."""
    return folder / f"after-{after:016d}.log"


def segments(folder: Path) -> dict[int, Path]:
    """The log's segments, oldest first, by the version that each follows."""
    paths = sorted(folder.glob("after-" + "[0-9]" * 16 + ".log"))
    return {int(path.stem.removeprefix("after-")): path for path in paths}


def encode_record(stamp: Stamp, keys: list[Ints], rows: list[Buffer]) -> bytes:
    """The bytes of one request's record. Its keys and its rows may each come in several arrays."""
    key_count = sum(map(len, keys))
    rows_bytes = sum(chunk.nbytes for chunk in rows)
    padding = bytes(-rows_bytes % _KEY_BYTES)  # keeps the next record's keys aligned
    header = _RECORD_HEADER.pack(*stamp, key_count, rows_bytes + len(padding))
    pieces: list[Buffer] = [header, *keys, *rows, padding]
    return b"".join(pieces)


class LogReader:
    """Follows the log from a version on. Its records stay readable for as long as it exists.

    Attributes:
        version: The last version of the last frame that was read whole.
        segment: The version that the current segment follows.
        offset: Where the next frame starts in the current segment.
        bytes_read: The size of all the frames that were read.
    """

    def __init__(self, folder: Path, after: int) -> None:
        self.version = after
        self.segment = after
        self.offset = 0
        self.bytes_read = 0
        self._folder = folder
        self._mappings: dict[int, tuple[Mapping, Buffer]] = {}  # by segment

    @property
    def path(self) -> Path:
        """The current segment's file, which may not exist yet."""
        return segment_path(self._folder, self.segment)

    def read(self, limit: int) -> Iterator[LogRecord]:
        """Yield the records of each further intact frame that ends at or before the version `limit`.

        Raises:
            FolderError: A frame doesn't follow the one before it, or has a newer format.
        """
        while True:
            yield from self._read_segment(limit)
            if self.version >= limit or not self._next_segment_exists():
                return
            self.segment = self.version
            self.offset = 0

    def check_end(self) -> None:
        """Call this after reading all there is, to check that at most one torn frame is left.

        Raises:
            FolderError: The log goes on after a gap.
        """
        has_later_segment = any(after > self.version for after in segments(self._folder))
        if not has_later_segment and not self._has_later_frame():
            return
        # A running writer may have finished the next frame, or begun the next segment, since the last read.
        if self._next_frame_is_intact() or self._next_segment_exists():
            return
        raise self.damage()

    def damage(self) -> FolderError:
        """The error that says that the log can't be read past this reader's place."""
        return FolderError(
            f"The update log is damaged or incomplete after version {self.version}, "
            f"at byte {self.offset:,} of {self.path}. "
            "Restore the state folder from a backup; or, to give up all later writes, cut that "
            "file to that size and delete the later .log files and the state's `head` file."
        )

    def _read_segment(self, limit: int) -> Iterator[LogRecord]:
        path = self.path
        try:
            fd = os.open(path, os.O_RDONLY)
        except FileNotFoundError:
            return
        try:
            while self.version < limit:
                frame = read_frame(fd, self.offset, path, limit)
                if frame is None:
                    return
                if frame.version_before != self.version:
                    raise self.damage()
                yield from self._read_records(self.offset + FRAME_HEADER_BYTES, frame.records_bytes)
                frame_bytes = FRAME_HEADER_BYTES + frame.records_bytes
                self.version = frame.last_version
                self.offset += frame_bytes
                self.bytes_read += frame_bytes
        finally:
            os.close(fd)

    def _read_records(self, offset: int, size: int) -> Iterator[LogRecord]:
        if self.segment not in self._mappings:
            # The mapping reaches past the file's end, so that it never has to move as the file grows.
            mapping = Mapping(self.path, MAX_SEGMENT_BYTES)
            self._mappings[self.segment] = (mapping, mapping.bytes())
        mapping, data = self._mappings[self.segment]
        end = offset + size
        while offset < end:
            version, time, request, digest, key_count, rows_bytes = _RECORD_HEADER.unpack_from(data, offset)
            keys_start = offset + _RECORD_HEADER.size
            rows_start = keys_start + _KEY_BYTES * key_count
            keys = data[keys_start:rows_start].view(np.int64)
            yield LogRecord(Stamp(version, time, request, digest), keys, mapping.address + rows_start)
            offset = rows_start + rows_bytes

    def _next_segment_exists(self) -> bool:
        if self.version == self.segment:  # the segment that follows this version is the current one
            return False
        return segment_path(self._folder, self.version).exists()

    def _next_frame_is_intact(self) -> bool:
        if not self.path.exists():
            return False
        with self.path.open("rb") as file:
            return read_frame(file.fileno(), self.offset, self.path) is not None

    def _has_later_frame(self) -> bool:
        """Whether the current segment has an intact frame anywhere past the one that reading stopped at."""
        if not self.path.exists() or self.path.stat().st_size <= self.offset:
            return False
        with self.path.open("rb") as file:
            rest = os.pread(file.fileno(), MAX_SEGMENT_BYTES, self.offset)
            candidate = rest.find(MAGIC, 1)
            while candidate != -1:
                if read_frame(file.fileno(), self.offset + candidate, self.path) is not None:
                    return True
                candidate = rest.find(MAGIC, candidate + 1)
        return False


class LogWriter:
    """Appends frames to the log.

    Args:
        folder: The folder of the log's segments.
        end: A reader that has read the whole log. The next frame goes where it stopped.
        disk: What every write and sync goes through.

    Attributes:
        version: The version that the next frame will follow.
    """

    def __init__(self, folder: Path, end: LogReader, disk: Disk) -> None:
        self.version = end.version
        self._folder = folder
        self._disk = disk
        self._segment = end.segment
        self._offset = end.offset
        self._fd: int | None = None
        self._failure: str | None = None  # why writes are refused, once a sync has failed
        if end.path.exists():
            self._open_segment()

    def append(self, records: list[bytes], last: int) -> None:
        """Write the records as one frame, and return once they are durable.

        Args:
            records: The results of `encode_record`.
            last: The version of the last of them.

        Raises:
            UnavailableError: The write failed, and may be tried again; or this or an earlier sync failed.
        """
        self.check()
        joined = b"".join(records)
        if self._offset + FRAME_HEADER_BYTES + len(joined) > MAX_SEGMENT_BYTES:
            self.start_segment(self.version)
        frame = encode_frame(joined, self.version, last, self._offset)
        try:
            fd = self._open_segment()
            self._disk.write(fd, self._offset, frame)
        except OSError as error:
            self.close()  # reopening drops the part that was written
            raise self._write_error(error) from None
        try:
            self._disk.sync(fd)
        except OSError as error:
            self.fail(error)
            self._erase_frame_header(fd)
            self.check()  # raises the failure
        self._offset += len(frame)
        self.version = last

    def start_segment(self, after: int) -> None:
        """Have the next frame open a new segment, which follows the version `after`."""
        self.close()
        self._segment = after
        self._offset = 0
        self.version = after

    def fail(self, error: OSError) -> None:
        """Refuse every later write, because a sync has failed.

        After that the page cache may not match the disk, so a retry that succeeded would prove nothing.
        """
        self._failure = (
            f"A sync in {self._folder} failed: {error.strerror}. Writes are refused, and predictions go on. "
            "Check the disk, then restart the server."
        )

    def check(self) -> None:
        """Raise UnavailableError if a sync has failed."""
        if self._failure is not None:
            raise UnavailableError(self._failure)

    def close(self) -> None:
        """Close the current segment. A later `append` opens it again."""
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None

    def _open_segment(self) -> int:
        """The current segment's descriptor.

        Opening it drops a torn last frame, and makes durable what a killed writer left whole but unsynced.
        """
        if self._fd is not None:
            return self._fd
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

    def _write_error(self, error: OSError) -> UnavailableError:
        remedy = "Check the disk"
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            remedy = "Free some space"
        return UnavailableError(
            f"Can't write the update log in {self._folder}: {error.strerror}. Nothing was applied, and "
            f"predictions go on. {remedy}, then send the write again."
        )

    def _erase_frame_header(self, fd: int) -> None:
        """Try to keep readers from applying a frame whose requests are being refused."""
        with contextlib.suppress(OSError):
            self._disk.write(fd, self._offset, bytes(FRAME_HEADER_BYTES))

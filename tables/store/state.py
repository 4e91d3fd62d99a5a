"""The state folder: the writer's lock, the published version, and each export's snapshots.

docs/formats.md lists its files.
"""

import contextlib
import fcntl
import os
import struct
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec
import xxhash

from tierserve.common.errors import ConflictError, UnavailableError
from tierserve.tables.spec import Blob
from tierserve.tables.store.blobs import Blobs, decode_versioned
from tierserve.tables.store.disk import Disk
from tierserve.tables.store.log import LogReader, segments

FORMAT = 1  # of the catalog
LATEST = 2**63  # as a limit on versions, it is above them all
_HEAD_FIELDS = struct.Struct("<Q16sQQQ")
_HEAD_BYTES = _HEAD_FIELDS.size + 8  # the fields, then their checksum
_HEAD_READ_ATTEMPTS = 100


class Head(NamedTuple):
    """The `head` file, by which the writer tells readers what it has made durable.

    The file itself is never synced: after a crash, the log decides.
    """

    version: int = 0  # the latest version, which rises across exports
    export: str = ""  # the export that is being written to
    logged: int = 0  # that export's latest version
    before: int = 0  # that export's version before the last frame of its log
    snapshot: int = 0  # the version of that export's latest snapshot

    def encode(self) -> bytes:
        """The bytes of the file."""
        export = self.export.encode()
        fields = _HEAD_FIELDS.pack(self.version, export, self.logged, self.before, self.snapshot)
        return fields + xxhash.xxh3_64_digest(fields)

    @staticmethod
    def decode(data: bytes) -> "Head | None":
        """The head that these bytes hold, or None if their checksum is wrong."""
        fields = data[: _HEAD_FIELDS.size]
        if data[_HEAD_FIELDS.size :] != xxhash.xxh3_64_digest(fields):
            return None
        version, export, logged, before, snapshot = _HEAD_FIELDS.unpack(fields)
        return Head(version, export.rstrip(b"\0").decode(), logged, before, snapshot)


class HeadReader:
    """Polls the `head` file. Every batch does so, and it costs one system call while nothing changes."""

    def __init__(self, state: Path) -> None:
        self._path = str(state / "head")
        self._file: BinaryIO | None = None
        self._last_data = b""
        self._head = Head()

    def read(self) -> Head:
        """The latest intact head. It is the same object until the writer publishes another."""
        if self._file is None:
            if not os.access(self._path, os.F_OK):
                return self._head
            self._file = Path(self._path).open("rb", buffering=0)  # noqa: SIM115
        for _ in range(_HEAD_READ_ATTEMPTS):  # a read that meets a write is torn
            data = os.pread(self._file.fileno(), _HEAD_BYTES, 0)
            if data == self._last_data:
                return self._head
            head = Head.decode(data)
            if head is not None:
                self._head = head
                break
        self._last_data = data
        return self._head

    def __del__(self) -> None:
        if self._file is not None:
            self._file.close()


class Snapshot(msgspec.Struct, frozen=True):
    """The files that hold one export's updated rows at one version. Later writes are in the log."""

    version: int = 0
    time: float = 0.0  # when that version was written
    rewritten: dict[int, Blob] = {}  # files that replace exported ones, by the file's number
    delta: Blob | None = None  # the updated rows that are in no rewritten file, with their index
    requests: Blob | None = None  # the latest request ids
    undoes: int | None = None  # if it is a rollback: the version at which the log before it ends

    @property
    def blobs(self) -> list[Blob]:
        """Every file that the snapshot names."""
        blobs = list(self.rewritten.values())
        if self.delta is not None:
            blobs.append(self.delta)
        if self.requests is not None:
            blobs.append(self.requests)
        return blobs


class Catalog(msgspec.Struct, frozen=True):
    """The content of `catalog.json`."""

    format: int
    snapshots: list[Snapshot]  # oldest first. Any version from the oldest on can be restored.


class Updates:
    """One export's folder within the state: its catalog, its snapshots' files and its log."""

    def __init__(self, state: Path, export: str, disk: Disk | None = None) -> None:
        self.state = state
        self.export = export
        self.disk = disk or Disk()
        self.folder = state / "updates" / export
        self.blobs = Blobs(self.folder / "files", self.disk)
        self._catalog = self.folder / "catalog.json"

    def snapshots(self) -> list[Snapshot]:
        """Read the catalog, oldest snapshot first. Without one, the exported rows are the only snapshot."""
        try:
            data = self._catalog.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return [Snapshot()]
        return decode_versioned(self._catalog, data, Catalog, FORMAT).snapshots

    def publish(self, snapshots: list[Snapshot]) -> None:
        """Replace the catalog atomically, once the files that it names are durable."""
        self.blobs.sync()
        self.disk.replace_file(self._catalog, msgspec.json.encode(Catalog(FORMAT, snapshots)))

    def unneeded(self, snapshots: list[Snapshot]) -> list[Path]:
        """The files and log segments that can be removed once these snapshots are published."""
        needed: list[Blob] = []
        for snapshot in snapshots:
            needed += snapshot.blobs
        oldest = snapshots[0].version
        old_segments = [path for after, path in segments(self.folder).items() if after < oldest]
        return self.blobs.others(needed) + old_segments

    def log_bytes(self, after: int = 0, until: int = LATEST) -> int:
        """The size of the segments that follow a version from `after` up to, but not including, `until`."""
        size = 0
        for version, path in segments(self.folder).items():
            if after <= version < until:
                with contextlib.suppress(FileNotFoundError):  # compaction has just removed it
                    size += path.stat().st_size
        return size

    def last_version(self) -> int:
        """This export's latest version. Only the last segment is read."""
        latest_snapshot = self.snapshots()[-1]
        start = max([latest_snapshot.version, *segments(self.folder)])
        reader = LogReader(self.folder, start)
        for _ in reader.read(LATEST):
            pass
        return reader.version

    def version_elsewhere(self) -> int:
        """The highest version that any other export has reached. This export's next one must be higher."""
        highest = 0
        for folder in self.folder.parent.glob("*/"):
            if folder.name != self.export:
                highest = max(highest, Updates(self.state, folder.name).last_version())
        return highest


def lock_state(state: Path, disk: Disk) -> BinaryIO:
    """Become the state's one writer, until `unlock_state` or the end of the process.

    Returns:
        The locked file, for `unlock_state`.

    Raises:
        UnavailableError: The folder can't be written to.
        ConflictError: Another writer holds the lock.
    """
    try:
        disk.make_folder(state)
        file = (state / "writer.lock").open("ab")
    except OSError as error:
        raise UnavailableError(
            f"Can't write to the state folder {state}: {error.strerror}. Give a writable one with --state."
        ) from None
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise ConflictError(
            f"Another writer holds {state}. If it is a running server, send the write to its URL instead."
        ) from None
    return file


def unlock_state(file: BinaryIO) -> None:
    """Release the lock that `lock_state` returned."""
    fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough: a forked data loader may share the file
    file.close()

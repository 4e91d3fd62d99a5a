"""The state folder: one writer's lock, the published version, and each export's snapshots."""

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

FORMAT = 1
LATEST = 2**63
_HEAD = struct.Struct("<Q16sQQQ")


class Head(NamedTuple):
    """What the writer has made durable. It is not synced itself: after a crash, the log decides."""

    version: int = 0  # rises across exports
    export: str = ""  # the export that is being written to
    logged: int = 0  # that export's latest version
    before: int = 0  # and the one before its last frame
    snapshot: int = 0  # the version of its latest snapshot

    def encode(self) -> bytes:
        body = _HEAD.pack(self.version, self.export.encode(), *self[2:])
        return body + xxhash.xxh3_64_digest(body)


class HeadReader:
    def __init__(self, state: Path) -> None:
        self._path = str(state / "head")
        self._file: BinaryIO | None = None
        self._raw, self._head = b"", Head()

    def read(self) -> Head:
        """The same object until the writer publishes another."""
        if self._file is None:
            if not os.access(self._path, os.F_OK):
                return self._head
            self._file = Path(self._path).open("rb", buffering=0)  # noqa: SIM115
        for _ in range(100):  # a read that meets a write is torn
            raw = os.pread(self._file.fileno(), _HEAD.size + 8, 0)
            if raw == self._raw:
                return self._head
            if raw[_HEAD.size :] == xxhash.xxh3_64_digest(raw[: _HEAD.size]):
                version, export, *rest = _HEAD.unpack_from(raw)
                self._head = Head(version, export.rstrip(b"\0").decode(), *rest)
                break
        self._raw = raw
        return self._head

    def __del__(self) -> None:
        if self._file:
            self._file.close()


class Snapshot(msgspec.Struct, frozen=True):
    """One export's rows at one version, less the log that follows."""

    version: int = 0
    time: float = 0.0  # of that version's write
    rewritten: dict[int, Blob] = {}
    delta: Blob | None = None  # updated rows that are in no such file
    requests: Blob | None = None  # the latest request ids
    undoes: int | None = None  # if it is a rollback: the version at which the log before it ends

    @property
    def blobs(self) -> list[Blob]:
        return [*self.rewritten.values(), *filter(None, [self.delta, self.requests])]


class Catalog(msgspec.Struct, frozen=True):
    format: int
    snapshots: list[Snapshot]  # oldest first. Any version from the oldest on can be restored.


class Updates:
    """One export's folder within the state."""

    def __init__(self, state: Path, export: str, disk: Disk | None = None) -> None:
        self.state, self.export, self.disk = state, export, disk or Disk()
        self.folder = state / "updates" / export
        self.blobs = Blobs(self.folder / "files", self.disk)
        self._catalog = self.folder / "catalog.json"

    def snapshots(self) -> list[Snapshot]:
        try:
            data = self._catalog.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return [Snapshot()]
        return decode_versioned(self._catalog, data, Catalog, FORMAT).snapshots

    def publish(self, snapshots: list[Snapshot]) -> None:
        self.blobs.sync()
        self.disk.replace_file(self._catalog, msgspec.json.encode(Catalog(FORMAT, snapshots)))

    def unneeded(self, snapshots: list[Snapshot]) -> list[Path]:
        """The files that can go once these snapshots are published."""
        old_log = [path for after, path in segments(self.folder).items() if after < snapshots[0].version]
        return [*self.blobs.others(blob for snapshot in snapshots for blob in snapshot.blobs), *old_log]

    def log_bytes(self, after: int = 0, until: int = LATEST) -> int:
        size = 0
        for at, path in segments(self.folder).items():
            with contextlib.suppress(FileNotFoundError):  # compaction removed it just now
                size += path.stat().st_size if after <= at < until else 0
        return size

    def last_version(self) -> int:
        reader = LogReader(self.folder, max([self.snapshots()[-1].version, *segments(self.folder)]))
        for _ in reader.read(LATEST):
            pass
        return reader.version

    def version_elsewhere(self) -> int:
        """The highest version that another export has reached: versions only rise."""
        others = [path.name for path in self.folder.parent.glob("*/") if path.name != self.export]
        return max((Updates(self.state, name).last_version() for name in others), default=0)


def lock_state(state: Path, disk: Disk) -> BinaryIO:
    """Become the state's one writer, until `unlock_state` or the end of the process."""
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
    fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough: a forked data loader may share the file
    file.close()

"""A folder of files that never change, each named by its checksum."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import msgspec
import xxhash

from tierserve.common.errors import FolderError, shown
from tierserve.tables.spec import Blob
from tierserve.tables.store.disk import Buffer, Disk

T = TypeVar("T")
_NAME = re.compile(r"[0-9a-f]{32}\.\w+")
RESTORE = "Restore it from a backup, or export the model again."


class Blobs:
    def __init__(self, folder: Path, disk: Disk | None = None) -> None:
        self.folder = folder
        self._disk = disk or Disk()

    def put(self, chunks: Iterable[Buffer], suffix: str) -> Blob:
        """Store a file. Its name is durable after `sync`."""
        digest = xxhash.xxh3_128()

        def hashed() -> Iterator[Buffer]:
            for chunk in chunks:
                digest.update(chunk)
                yield chunk

        draft = self.folder / f"{os.urandom(16).hex()}.tmp"
        size = self._disk.write_file(draft, hashed())
        blob = Blob(f"{digest.hexdigest()}.{suffix}", size)
        self._disk.rename(draft, self.folder / blob.name)
        return blob

    def sync(self) -> None:
        self._disk.sync_folder(self.folder)

    def path(self, blob: Blob) -> Path:
        """The file, once its size is seen to be right."""
        if not _NAME.fullmatch(blob.name):
            raise FolderError(f"{shown(blob.name)} is not the name of a file in {self.folder}. {RESTORE}")
        path = self.folder / blob.name
        try:
            size = path.stat().st_size
        except OSError as error:
            raise FolderError(f"Can't open {path}: {error.strerror}. {RESTORE}") from None
        if size != blob.size:
            raise FolderError(f"{path} is damaged: it has {size:,} bytes, not {blob.size:,}. {RESTORE}")
        return path

    def chunks(self, blob: Blob) -> Iterator[bytes]:
        """The file's bytes. The checksum is checked after the last."""
        path, digest = self.path(blob), xxhash.xxh3_128()
        with path.open("rb", buffering=0) as file:
            while chunk := file.read(4 << 20):
                digest.update(chunk)
                yield chunk
        if not blob.name.startswith(digest.hexdigest()):
            raise FolderError(f"{path} is damaged: its checksum is wrong. {RESTORE}")

    def read(self, blob: Blob) -> bytes:
        return b"".join(self.chunks(blob))

    def verify(self, blob: Blob) -> None:
        for _ in self.chunks(blob):
            pass

    def others(self, keep: Iterable[Blob]) -> list[Path]:
        names = {blob.name for blob in keep}
        return [
            path for path in self.folder.iterdir() if path.name not in names and _NAME.fullmatch(path.name)
        ]

    def sweep(self, keep: Iterable[Blob]) -> None:
        """Remove our other files. A process that has one open goes on reading it."""
        for path in self.others(keep):
            self._disk.remove(path)


class _Versioned(msgspec.Struct):
    format: int


def decode_versioned(path: Path, data: bytes, kind: type[T], newest: int) -> T:
    """A JSON file that states its format's version."""
    try:
        found = msgspec.json.decode(data, type=_Versioned).format
        if found > newest:
            raise FolderError(
                f"{path} has format version {found}, and this tierserve reads up to {newest}. "
                "Upgrade tierserve."
            )
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise FolderError(f"{path} is damaged: {error}. {RESTORE}") from None

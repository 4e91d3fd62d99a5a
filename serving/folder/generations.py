"""A model folder: reading its current generation, and publishing the next one atomically."""

import contextlib
import fcntl
import os
from pathlib import Path
from typing import Self

import msgspec

from tierserve.common.errors import ConflictError, FolderError
from tierserve.serving.folder.manifest import FORMAT, Manifest
from tierserve.tables.store.blobs import Blobs, decode_versioned
from tierserve.tables.store.disk import Disk

CURRENT = "manifest.json"
PREVIOUS = "previous.json"  # the last generation of the export before this one
FILES = "files"


def read_manifest(folder: Path, name: str = CURRENT) -> Manifest:
    path = folder / name
    try:
        data = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        problem = f"has no {name}" if folder.exists() else "doesn't exist"
        raise FolderError(f"{folder} {problem}. Give a folder that `tierserve export` made.") from None
    except OSError as error:
        raise FolderError(f"Can't read {path}: {error.strerror}.") from None
    return decode_versioned(path, data, Manifest, FORMAT)


def manifest_stamp(folder: Path) -> tuple[int, int] | None:
    """Changes whenever a generation is published. Take it before reading the manifest."""
    try:
        status = (folder / CURRENT).stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


def files_of(folder: Path) -> Blobs:
    return Blobs(folder / FILES)


class Draft:
    """The next generation. Until `publish`, what the folder serves is untouched."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.files = folder, files_of(folder)
        self._disk = Disk()

    def __enter__(self) -> Self:
        self._made = not self.folder.exists()
        try:
            self._check_ours()
            self._disk.make_folder(self.folder / FILES)
            self._lock = os.open(self.folder, os.O_RDONLY)
        except OSError as error:
            raise FolderError(
                f"Can't write to {self.folder}: {error.strerror}. Choose another folder."
            ) from None
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.current = self._read(CURRENT)
        except BaseException as error:
            os.close(self._lock)
            if isinstance(error, BlockingIOError):
                raise ConflictError(
                    f"Another command is changing {self.folder}. Wait for it to end."
                ) from None
            raise
        return self

    def publish(self, manifest: Manifest, extras: dict[str, bytes] | None = None) -> Manifest:
        """`extras` are small files to write beside it, by their path in the folder."""
        manifest = msgspec.structs.replace(
            manifest, generation=self.current.generation + 1 if self.current else 1
        )
        self.files.sync()
        for name, data in (extras or {}).items():
            self._disk.make_folder((self.folder / name).parent)
            self._disk.replace_file(self.folder / name, data)
        if self.current and self.current.export != manifest.export:
            self._write(PREVIOUS, self.current)
        self._write(CURRENT, manifest)
        return manifest

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        try:
            with contextlib.suppress(OSError, FolderError):  # leftovers go with the next generation
                self._tidy()
        finally:
            fcntl.flock(self._lock, fcntl.LOCK_UN)
            os.close(self._lock)
        if isinstance(error, OSError) and error.errno:
            raise FolderError(
                f"Can't finish writing {self.folder}: {error}. What it held is unchanged."
            ) from error

    def _tidy(self) -> None:
        kept = [manifest for name in (CURRENT, PREVIOUS) if (manifest := self._read(name))]
        self.files.sweep(blob for manifest in kept for blob in manifest.blobs)
        if not kept:
            self.files.folder.rmdir()
            if self._made:
                self.folder.rmdir()

    def _check_ours(self) -> None:
        """A slip in --out must not scatter a model among someone's files."""
        if self._made or (self.folder / CURRENT).exists():
            return
        strangers = [path for path in self.folder.iterdir() if path.name not in (FILES, "state")]
        strangers = [path for path in strangers if not path.name.startswith((".", "lost+found"))]
        if strangers:
            raise FolderError(
                f"{self.folder} is not a model folder, and it holds {strangers[0].name}. "
                "Choose a new or empty folder."
            )

    def _read(self, name: str) -> Manifest | None:
        return read_manifest(self.folder, name) if (self.folder / name).exists() else None

    def _write(self, name: str, manifest: Manifest) -> None:
        self._disk.replace_file(
            self.folder / name, msgspec.json.format(msgspec.json.encode(manifest), indent=1)
        )

"""Every change to a named file passes through here, so that tests can cut the power at any step."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

Buffer = Any  # bytes, or a contiguous NumPy array
_BLOCK_BYTES = 4 << 20


class Disk:
    bytes_written = 0

    def open(self, path: Path) -> int:
        """For writing; an empty file is made if there is none."""
        return os.open(path, os.O_RDWR | os.O_CREAT, 0o666)

    def write(self, fd: int, offset: int, data: Buffer) -> None:
        rest = _bytes_of(data)
        while rest:
            written = os.pwrite(fd, rest, offset)
            offset, rest = offset + written, rest[written:]
            self.bytes_written += written

    def truncate(self, fd: int, size: int) -> None:
        os.ftruncate(fd, size)

    def sync(self, fd: int) -> None:
        os.fdatasync(fd)

    def rename(self, source: Path, target: Path) -> None:
        source.replace(target)

    def remove(self, path: Path) -> None:
        path.unlink(missing_ok=True)

    def mkdir(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)

    def sync_folder(self, folder: Path) -> None:
        """Make the names in a folder durable."""
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)

    # The rest is built from the steps above.

    def make_folder(self, folder: Path) -> None:
        if not folder.parent.is_dir():
            self.make_folder(folder.parent)
        self.mkdir(folder)
        self.sync_folder(folder.parent)

    def write_file(self, path: Path, chunks: Iterable[Buffer]) -> int:
        """Write and sync a whole file, or leave none. Returns its size."""
        self.remove(path)
        fd, size = self.open(path), 0
        try:
            for block in _in_blocks(chunks):
                self.write(fd, size, block)
                self.sync(fd)  # one large sync at the end would hold up the log's
                size += len(block)
        except BaseException:
            self.remove(path)
            raise
        finally:
            os.close(fd)
        return size

    def replace_file(self, path: Path, data: bytes) -> None:
        """Afterwards, even after a crash, the file holds the old bytes or the new."""
        draft = path.with_name(path.name + ".tmp")
        self.write_file(draft, [data])
        self.rename(draft, path)
        self.sync_folder(path.parent)


def _bytes_of(data: Buffer) -> memoryview:
    view = memoryview(data)
    return view.cast("B") if view.nbytes else memoryview(b"")


def _in_blocks(chunks: Iterable[Buffer]) -> Iterator[bytearray]:
    """Large, aligned writes let the page cache hold a file in huge pages, which makes lookups faster."""
    block = bytearray()
    for rest in map(_bytes_of, chunks):
        while len(block) + len(rest) >= _BLOCK_BYTES:
            room = _BLOCK_BYTES - len(block)
            block += rest[:room]
            yield block
            block, rest = bytearray(), rest[room:]
        block += rest
    yield block

"""Row files, open for a worker: mapped for RAM shards, and read directly for SSD shards."""

import ctypes
import errno
import itertools
import mmap
import os
import resource
import threading
import weakref
from pathlib import Path

import numpy as np

from tierserve.common.errors import FolderError
from tierserve.tables.kernels.records import FILE, Records
from tierserve.tables.spec import Blob, Part, Shard, Table, parts_of
from tierserve.tables.store.blobs import Blobs

PAGE_BYTES = mmap.PAGESIZE
_POPULATE_READ = 22  # from Linux 5.14; an older kernel refuses it, and pages come in when first used

# Python's mmap keeps a file descriptor for each mapping, and can't map beyond a file's end.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_serials = itertools.count(1)


class Mapping:
    """A shared, read-only mapping: one copy in memory for all workers. It lasts while it's referred to."""

    def __init__(self, path: Path, size: int) -> None:
        with path.open("rb") as file:
            self.address: int = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
        if self.address == -1:
            reason = os.strerror(ctypes.get_errno())
            raise FolderError(f"Can't map {path}: {reason}. Raise the vm.max_map_count setting.")
        weakref.finalize(self, _libc.munmap, self.address, size).atexit = False
        self.size = size

    def advise(self, advice: int, start: int, end: int) -> None:
        start -= start % PAGE_BYTES
        _libc.madvise(self.address + start, end - start, advice)

    def bytes(self) -> np.typing.NDArray[np.uint8]:
        """Valid only while the mapping is."""
        return np.frombuffer(memoryview((ctypes.c_uint8 * self.size).from_address(self.address)), np.uint8)


def open_direct(path: Path) -> tuple[int, int, str | None]:
    """A descriptor that bypasses the page cache, and its block size. Or a plain one, and why."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_DIRECT)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
    else:
        for block_bytes in (1, 512, PAGE_BYTES):
            try:
                os.preadv(fd, [memoryview(mmap.mmap(-1, PAGE_BYTES))[:block_bytes]], 0)
            except OSError:
                continue
            if block_bytes > 1:  # tmpfs and others take the flag and ignore it: they allow any size
                return fd, block_bytes, None
            break
        os.close(fd)
    fd = os.open(path, os.O_RDONLY)
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
    return fd, 512, f"the file system of {path.parent} has no direct I/O; use ext4 or XFS on a local disk"


class RowFile(Mapping):
    def __init__(self, path: Path, part: Part, number: int, shards: tuple[Shard, ...]) -> None:
        self.first_row, end_row = part.file_start(number), part.file_start(number + 1)
        super().__init__(path, (end_row - self.first_row) * part.row_bytes)
        if path.stat().st_size != self.size:
            raise FolderError(f"{path} doesn't have the size that its table needs. Export the model again.")
        self.path, self.serial = path, next(_serials)
        self.origin = self.address - self.first_row * part.row_bytes
        self.fd, self.block_bytes, self.not_direct = -1, 512, None
        self.in_ram: list[tuple[int, int]] = []  # byte ranges
        for shard in shards:
            start = max(shard.row_offset, self.first_row) - self.first_row
            end = min(shard.row_offset + shard.rows, end_row) - self.first_row
            if start < end and shard.device == "cpu":
                self.in_ram.append((start * part.row_bytes, end * part.row_bytes))
            elif start < end and shard.device == "ssd" and self.fd < 0:
                self.fd, self.block_bytes, self.not_direct = open_direct(path)
                weakref.finalize(self, os.close, self.fd).atexit = False
        self.advise(mmap.MADV_RANDOM if self.fd >= 0 else mmap.MADV_HUGEPAGE, 0, self.size)


class RowFiles:
    """Every file of every part, numbered in order. Compaction replaces some with its own."""

    def __init__(self, tables: tuple[Table, ...], exported: Blobs, compacted: Blobs) -> None:
        self.exported, self.compacted = exported, compacted
        parts = parts_of(tables)
        shards = [table.shards for table in tables] + [()] * (len(parts) - len(tables))
        self.places = [(p, n, s) for p, s in zip(parts, shards, strict=True) for n in range(len(p.files))]
        self.open: list[RowFile] = []
        self.block_bytes = 512
        self.not_direct: str | None = None
        self._preloading = False
        # SSD shards keep a descriptor for each file, and the usual soft limit is 1,024.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    def source(self, number: int, rewritten: dict[int, Blob]) -> tuple[Blobs, Blob]:
        part, within, _ = self.places[number]
        return (
            (self.compacted, rewritten[number])
            if number in rewritten
            else (self.exported, part.files[within])
        )

    def use(self, rewritten: dict[int, Blob]) -> Records:
        """Open the files of a snapshot, keeping those that are open already."""
        files = []
        for number, place in enumerate(self.places):
            blobs, blob = self.source(number, rewritten)
            unchanged = self.open and self.open[number].path.name == blob.name
            files.append(self.open[number] if unchanged else RowFile(blobs.path(blob), *place))
        self.open = files
        self.block_bytes = max(file.block_bytes for file in files)
        self.not_direct = next((file.not_direct for file in files if file.not_direct), None)
        if self._preloading:
            self.preload()
        return np.array([(file.origin, file.first_row, file.fd, file.serial) for file in files], FILE)

    def preload(self) -> None:
        """Bring RAM shards in, now and after each compaction, without holding up the start."""
        self._preloading = True

        def load(files: list[RowFile]) -> None:
            for file in files:
                while file.in_ram:
                    file.advise(_POPULATE_READ, *file.in_ram.pop())

        self.loader = threading.Thread(target=load, args=(self.open,), name="tierserve-preload", daemon=True)
        self.loader.start()

    def path_of(self, fd: int) -> Path:
        return next(file.path for file in self.open if file.fd == fd)

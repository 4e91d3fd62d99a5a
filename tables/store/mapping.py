"""The two ways to read a file: a shared mapping, and direct I/O that bypasses the page cache."""

import ctypes
import errno
import mmap
import os
import weakref
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tierserve.common.errors import FolderError

PAGE_BYTES = mmap.PAGESIZE
SECTOR_BYTES = 512

# Python's mmap keeps a file descriptor for each mapping, and can't map beyond a file's end.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [
    ctypes.c_void_p,
    ctypes.c_size_t,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_int64,
]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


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
        """The mapped bytes. The array is valid only for as long as the mapping is referred to."""
        return np.frombuffer(memoryview((ctypes.c_uint8 * self.size).from_address(self.address)), np.uint8)


class DirectFile(NamedTuple):
    fd: int
    block_bytes: int  # every read must be aligned to this
    not_direct: str | None  # why reads go through the page cache after all, if they do


def open_direct(path: Path) -> DirectFile:
    """Open a file for direct reads, or for plain ones where its file system has no direct I/O."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_DIRECT)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
    else:
        block_bytes = _smallest_read(fd)
        # tmpfs and others take the flag and ignore it, which shows in their allowing a read of any size.
        if block_bytes is not None and block_bytes > 1:
            return DirectFile(fd, block_bytes, None)
        os.close(fd)
    fd = os.open(path, os.O_RDONLY)
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
    reason = f"the file system of {path.parent} has no direct I/O; use ext4 or XFS on a local disk"
    return DirectFile(fd, SECTOR_BYTES, reason)


def _smallest_read(fd: int) -> int | None:
    aligned = memoryview(mmap.mmap(-1, PAGE_BYTES))
    for size in (1, SECTOR_BYTES, PAGE_BYTES):
        try:
            os.preadv(fd, [aligned[:size]], 0)
        except OSError:
            continue
        return size
    return None

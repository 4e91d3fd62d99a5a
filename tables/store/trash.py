"""Give back the space of removed files a little at a time.

Freeing a large file at once holds up the disk, and so the log's syncs: the device must discard its blocks,
and a virtual machine hands its cached pages back to the host. Freed as fast as other files are written, the
blocks go in small steps, and the pages are used again.
"""

import contextlib
import fcntl
import os
import signal
import threading
import time
from pathlib import Path
from typing import BinaryIO

from tierserve.common.errors import FolderError
from tierserve.tables.store.disk import Disk
from tierserve.tables.store.mapping import PAGE_BYTES, Mapping

MAX_BYTES = 1 << 30  # with more than this waiting, or less than this free, a file is freed at once
STEP_BYTES = 4 << 20
IDLE_STEP_S = 0.25  # between steps, if nothing is being written
_SMALL_BYTES = 1 << 20
_WRITES_POLL_S, _READERS_POLL_S = 0.01, 0.1


class Trash:
    """One thread at a time may call it."""

    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self._files: list[BinaryIO] = []  # they have no names
        self._changing = threading.Lock()
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None
        self._matched = 0  # how many of the bytes written have had their step

    def remove(self, path: Path) -> None:
        """The name goes now, and the space soon, or with this process."""
        with contextlib.ExitStack() as stack:
            file = None
            with contextlib.suppress(OSError):
                file = stack.enter_context(path.open("r+b", buffering=0))
            self._disk.remove(path)
            if file and self._take(file):
                stack.pop_all()

    def close(self) -> None:
        """Free all that is left."""
        self._closed.set()
        if self._thread:
            self._thread.join()

    def _take(self, file: BinaryIO) -> bool:
        status = os.fstat(file.fileno())
        if status.st_nlink or status.st_size < _SMALL_BYTES:  # a backup may have linked to it
            return False
        with self._changing:
            if status.st_size + sum(map(_size, self._files)) > MAX_BYTES:
                return False
            if not self._files:
                thread = threading.Thread(target=self._empty, name="tierserve-trash", daemon=True)
                thread.start()
                self._thread = thread
            self._files.append(file)
        return True

    def _empty(self) -> None:
        with self._changing:
            files = self._files[:]
        while files:
            done = next(filter(self._shrink, files), None)
            if not done:
                self._closed.wait(_READERS_POLL_S)
            with self._changing:
                files = [file for file in self._files if file is not done]
                self._files = files[:]
            if done:
                done.close()

    def _shrink(self, file: BinaryIO) -> bool:
        """Whether the file can be closed now. It never shrinks under a reader, which would die of SIGBUS."""
        with contextlib.suppress(OSError, FolderError):  # no leases here: closing frees it whole
            while not self._closed.is_set() and _has_room(file):
                if _has_readers(file):
                    return False
                size = _size(file)
                self._await_writes(min(size, STEP_BYTES))
                if size <= STEP_BYTES or not _is_safe_to_cut(file):
                    break
                file.truncate(size - STEP_BYTES)
        return True

    def _await_writes(self, size: int) -> None:
        """Until this much more has been written, or it is time anyway."""
        deadline = time.monotonic() + IDLE_STEP_S * size / STEP_BYTES
        while self._disk.bytes_written < self._matched + size and time.monotonic() < deadline:
            if self._closed.wait(_WRITES_POLL_S):
                return
        # Little is carried over, or all that was written while the trash was empty would count.
        written = self._disk.bytes_written
        self._matched = max(min(self._matched + size, written), written - 2 * STEP_BYTES)


def _size(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size


def _has_room(file: BinaryIO) -> bool:
    status = os.fstatvfs(file.fileno())
    return status.f_bavail * status.f_frsize >= MAX_BYTES


def _has_readers(file: BinaryIO) -> bool:
    """In any process: Linux grants a write lease only on a file that is open nowhere else."""
    fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # a broken lease's usual signal would end the process
    try:
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    except BlockingIOError:
        return True
    fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    return False


def _is_safe_to_cut(file: BinaryIO) -> bool:
    """It has no reader, and a mapping would count as one: on overlayfs, a lease doesn't see mappings."""
    mapping = Mapping(Path(f"/proc/self/fd/{file.fileno()}"), PAGE_BYTES)
    counts = _has_readers(file)
    del mapping
    return counts and not _has_readers(file)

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
from collections import deque
from pathlib import Path
from typing import BinaryIO

from tierserve.tables.errors import FolderError
from tierserve.tables.store.disk import Disk
from tierserve.tables.store.files import PAGE_BYTES, Mapping

MAX_BYTES = 1 << 30  # with more than this waiting, or less than this free, a file is freed at once
STEP_BYTES = 4 << 20
IDLE_STEP_S = 0.25  # between steps, if nothing is being written
PATIENCE_S = 2.0  # for a file's readers to move on. After that, the last of them frees it.
_SMALL_BYTES = 1 << 20
_POLL_S = 0.01


class Trash:
    """One thread at a time may call it."""

    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self._files: deque[tuple[BinaryIO, float]] = deque()  # nameless, with when to stop waiting for each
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
            if status.st_size + sum(_size(held) for held, _ in self._files) > MAX_BYTES:
                return False
            self._files.append((file, time.monotonic() + PATIENCE_S))
            if len(self._files) == 1:
                self._thread = threading.Thread(target=self._empty, name="tierserve-trash", daemon=True)
                self._thread.start()
        return True

    def _empty(self) -> None:
        while True:
            file, deadline = self._files[0]
            with contextlib.suppress(OSError, FolderError):  # no leases here: closing frees it whole
                self._shrink(file, deadline)
            with self._changing:
                self._files.popleft()
                last = not self._files
            file.close()
            if last:
                return

    def _shrink(self, file: BinaryIO, deadline: float) -> None:
        """Never under a reader, which would die of SIGBUS."""
        while _has_readers(file):
            if self._closed.wait(_POLL_S) or time.monotonic() > deadline:
                return
        if not _mappings_count_as_readers(file):
            return
        while _has_room(file) and self._await_step() and _size(file) > STEP_BYTES and not _has_readers(file):
            file.truncate(_size(file) - STEP_BYTES)

    def _await_step(self) -> bool:
        """Until a step's worth has been written, or it is time anyway. False once closed."""
        deadline = time.monotonic() + IDLE_STEP_S
        while not self._closed.wait(_POLL_S):
            written = self._disk.bytes_written
            if written >= self._matched + STEP_BYTES or time.monotonic() > deadline:
                # Little is carried over, or all that was written while the trash was empty would count.
                self._matched = max(min(self._matched + STEP_BYTES, written), written - 4 * STEP_BYTES)
                return True
        return False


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


def _mappings_count_as_readers(file: BinaryIO) -> bool:
    """They don't on overlayfs, where a mapping holds the file of the layer below."""
    _held = Mapping(Path(f"/proc/self/fd/{file.fileno()}"), PAGE_BYTES)
    return _has_readers(file)

"""Holds a server to an amount of memory, page cache included, with no cgroup and no system setting.

Run as a program, this is the ballast: it holds memory until its input is closed.
"""

import contextlib
import ctypes
import mmap
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import psutil

_STEP_BYTES = 64 << 20

_libc = ctypes.CDLL(None, use_errno=True)


@contextlib.contextmanager
def ballast(leave_bytes: int, most_bytes: int | None = None) -> Iterator[None]:
    """Hold all the available memory but `leave_bytes`, or only `most_bytes`."""
    if psutil.swap_memory().total:
        raise SystemExit("The ballast could be swapped out. Run this on a machine that has no swap.")
    if most_bytes is None:
        most_bytes = psutil.virtual_memory().total
    command = [sys.executable, "-m", __name__, str(leave_bytes), str(most_bytes)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        if not process.stdout.readline():
            raise SystemExit("The ballast couldn't get its memory.")
        yield
        if process.poll() is not None:
            raise SystemExit("The ballast was ended, so the server needed more memory than it was left.")


def drop_from_page_cache(folder: Path) -> None:
    for path in _files_in([folder]):
        with path.open("rb") as file:
            os.fsync(file.fileno())  # a dirty page would stay
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def used_bytes(server: psutil.Process, folders: Sequence[Path]) -> int:
    """Return the PSS of a server's processes, and all that the page cache has of its folders' files."""
    prefixes = tuple(f"{folder}/" for folder in folders)
    total = 0
    for process in [server, *server.children(recursive=True)]:
        for mapping in process.memory_maps():
            if not mapping.path.startswith(prefixes):
                total += mapping.pss
    for path in _files_in(folders):
        with contextlib.suppress(FileNotFoundError):  # compaction has removed it
            total += _cached_bytes(path)
    return total


def _files_in(folders: Sequence[Path]) -> Iterator[Path]:
    for folder in folders:
        for parent, _, names in os.walk(folder):
            for name in names:
                if Path(parent, name).is_file():
                    yield Path(parent, name)


def _cached_bytes(path: Path) -> int:
    if path.stat().st_size == 0:
        return 0
    mapped = np.memmap(path, mode="r")
    is_cached = np.zeros(len(mapped) // mmap.PAGESIZE + 1, np.uint8)
    arguments = [ctypes.c_void_p(mapped.ctypes.data), ctypes.c_size_t(len(mapped)), is_cached.ctypes]
    if _libc.mincore(*arguments) != 0:
        raise OSError(ctypes.get_errno(), f"mincore failed for {path}")
    return int(np.count_nonzero(is_cached & 1)) * mmap.PAGESIZE


def _hold(leave_bytes: int, most_bytes: int) -> None:
    """It takes memory in steps, since the kernel's figure for what is available is only an estimate."""
    Path("/proc/self/oom_score_adj").write_text("1000")  # if memory runs out, end this and nothing else
    held = []
    while psutil.virtual_memory().available > leave_bytes and (len(held) + 1) * _STEP_BYTES <= most_bytes:
        memory = mmap.mmap(-1, _STEP_BYTES, mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # not every kernel has huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
        np.frombuffer(memory, np.uint8)[:: mmap.PAGESIZE] = 1
        held.append(memory)
    print("held", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    _hold(*map(int, sys.argv[1:]))

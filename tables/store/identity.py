"""Tell whether a path still names the file that a process opened, or has been removed or replaced."""

import os
from pathlib import Path
from typing import NamedTuple


class FileId(NamedTuple):
    """No two files that exist at once have the same id. A file exists for as long as it is open."""

    device: int
    inode: int


def id_of(status: os.stat_result) -> FileId:
    return FileId(status.st_dev, status.st_ino)


def status_at(path: Path | str) -> os.stat_result | None:
    """The status of the file at this path, or None if there is none."""
    try:
        return os.stat(path)  # noqa: PTH116 - every batch calls this, and Path.stat takes twice as long
    except (FileNotFoundError, NotADirectoryError):
        return None


def is_at(fd: int, path: Path) -> bool:
    """Whether this path names the open file."""
    status = status_at(path)
    return status is not None and id_of(status) == id_of(os.fstat(fd))

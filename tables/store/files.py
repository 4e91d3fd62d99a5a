"""Row files, open for a worker: mapped for RAM shards, and read directly for SSD shards."""

import itertools
import mmap
import os
import resource
import threading
import weakref
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tierserve.common.errors import FolderError
from tierserve.tables.devices import CPU, SSD
from tierserve.tables.kernels.records import FILE
from tierserve.tables.spec import Blob, Part, Shard, Table
from tierserve.tables.store.blobs import Blobs
from tierserve.tables.store.mapping import SECTOR_BYTES, DirectFile, Mapping, open_direct

_POPULATE_READ = 22  # from Linux 5.14; an older kernel refuses it, and pages come in when first used
_NOT_ON_SSD = DirectFile(fd=-1, block_bytes=SECTOR_BYTES, not_direct=None)
_serials = itertools.count(1)


class FilePlace(NamedTuple):
    """Which rows one file holds."""

    part: Part
    number: int  # among that part's files
    shards: tuple[Shard, ...]  # of the part's table; an id map has none
    is_id_map: bool

    @property
    def exported(self) -> Blob:
        return self.part.files[self.number]


def file_places(tables: tuple[Table, ...]) -> list[FilePlace]:
    """Every table's files, then every id map's. Snapshots and kernels number the files in this order."""
    places = []
    for table in tables:
        for number in range(len(table.data.files)):
            places.append(FilePlace(table.data, number, table.shards, is_id_map=False))
    for cells in [table.keys.cells for table in tables if table.keys]:
        for number in range(len(cells.files)):
            places.append(FilePlace(cells, number, shards=(), is_id_map=True))
    return places


class RowFile(Mapping):
    """One file of rows. It is always mapped, and also open for direct reads if an SSD shard lies in it."""

    def __init__(self, blobs: Blobs, blob: Blob, place: FilePlace) -> None:
        self.blobs = blobs
        self.blob = blob
        self.path = blobs.path(blob)
        self.is_id_map = place.is_id_map
        self.serial = next(_serials)
        row_bytes = place.part.row_bytes
        self.first_row = place.part.file_start(place.number)
        end_row = place.part.file_start(place.number + 1)

        super().__init__(self.path, (end_row - self.first_row) * row_bytes)
        if self.path.stat().st_size != self.size:
            raise FolderError(
                f"{self.path} doesn't have the size that its table needs. Export the model again."
            )
        self.origin = self.address - self.first_row * row_bytes  # where the part's row 0 would lie

        self._to_preload: list[tuple[int, int]] = []  # the byte ranges of its RAM shards
        on_ssd = False
        for shard in place.shards:
            start = max(shard.row_offset, self.first_row) - self.first_row
            end = min(shard.row_offset + shard.rows, end_row) - self.first_row
            if start >= end:
                continue
            if shard.location == CPU:
                self._to_preload.append((start * row_bytes, end * row_bytes))
            elif shard.location == SSD:
                on_ssd = True

        if on_ssd:
            _allow_many_descriptors()
            self.direct = open_direct(self.path)
            weakref.finalize(self, os.close, self.direct.fd).atexit = False
            self.advise(mmap.MADV_RANDOM, 0, self.size)
        else:
            self.direct = _NOT_ON_SSD
            self.advise(mmap.MADV_HUGEPAGE, 0, self.size)

    def preload(self) -> None:
        """Bring its RAM shards into memory, unless that has been done."""
        while self._to_preload:
            start, end = self._to_preload.pop()
            self.advise(_POPULATE_READ, start, end)


class RowFiles:
    """The open files of one snapshot, by their numbers. A remote host has only those of its own shards."""

    def __init__(self, tables: tuple[Table, ...], files: dict[int, RowFile]) -> None:
        self.open = files
        self.records = np.zeros(len(file_places(tables)), FILE)
        self.block_bytes = SECTOR_BYTES  # an alignment that suits direct reads of every file
        self.not_direct: str | None = None
        self._loader: threading.Thread | None = None
        for number, file in files.items():
            self.records[number] = (file.origin, file.first_row, file.direct.fd, file.serial)
            self.block_bytes = max(self.block_bytes, file.direct.block_bytes)
            self.not_direct = self.not_direct or file.direct.not_direct

    def preload(self) -> threading.Thread:
        """Bring the RAM shards into memory without holding up the start. Returns the thread that does it."""
        if self._loader is None:
            files = list(self.open.values())
            self._loader = threading.Thread(
                target=_preload, args=(files,), name="tierserve-preload", daemon=True
            )
            self._loader.start()
        return self._loader

    def path_of(self, fd: int) -> Path:
        return next(file.path for file in self.open.values() if file.direct.fd == fd)


def open_files(
    tables: tuple[Table, ...],
    exported: Blobs,
    rewritten: dict[int, tuple[Blobs, Blob]] | None = None,
    former: RowFiles | None = None,
) -> RowFiles:
    """Open the exported files, or those that compaction has rewritten. Any open in `former` is reused."""
    files = {}
    for number, place in enumerate(file_places(tables)):
        blobs = exported
        blob = place.exported
        if rewritten and number in rewritten:
            blobs, blob = rewritten[number]
        if former and former.open[number].blob == blob:
            files[number] = former.open[number]
        else:
            files[number] = RowFile(blobs, blob, place)
    return RowFiles(tables, files)


def _preload(files: list[RowFile]) -> None:
    for file in files:
        file.preload()


def _allow_many_descriptors() -> None:
    """SSD shards keep a descriptor for each file, and the usual soft limit is 1,024."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))

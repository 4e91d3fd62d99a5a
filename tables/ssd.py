"""The SSD tier of one worker: a row cache, and direct reads for the rows that it lacks."""

import contextlib
import logging
import mmap
import os
import tempfile
import weakref
from collections import Counter
from pathlib import Path

import numpy as np

from tierserve.common.errors import FolderError
from tierserve.tables.formats import Bytes, Ints
from tierserve.tables.kernels import reads as io
from tierserve.tables.kernels.cache import OVERHEAD_BYTES, REGION, SKETCH, WAYS, Cache, admit, find_cached
from tierserve.tables.kernels.records import Records
from tierserve.tables.spec import Table
from tierserve.tables.store.mapping import PAGE_BYTES, open_direct
from tierserve.tables.store.view import View

log = logging.getLogger("tierserve")
_NO_AIO = "asynchronous reads are unavailable ({}); check the fs.aio-max-nr setting and the seccomp profile"


def probe(folder: Path | str) -> str | None:
    """Why SSD shards in this folder would be read the slow way, or None."""
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        file.write(bytes(PAGE_BYTES))
        file.flush()
        fd, _, reason = open_direct(Path(file.name))
        os.close(fd)
    queue = io.open_queue()
    if queue < 0:
        return reason or _NO_AIO.format(os.strerror(-queue))
    io.close_queue(queue)
    return reason


class SsdTier:
    def __init__(self, view: View, cache_bytes: int) -> None:
        self.hits = self.reads = 0
        self._cache = new_cache(view.tables, cache_bytes)
        widest = max(table.data.row_bytes for table in view.tables)
        self._lanes = _pages(io.DEPTH * (widest // PAGE_BYTES + 2) * PAGE_BYTES).reshape(io.DEPTH, -1)
        self._queue = io.open_queue()
        if self._queue < 0:
            log.warning("SSD rows are read one at a time: %s.", _NO_AIO.format(os.strerror(-self._queue)))
        else:
            weakref.finalize(self, _close_queue, self._queue, os.getpid()).atexit = False
        if reason := view.files.not_direct:
            log.warning("SSD rows are read through the page cache: %s.", reason)

    def fetch(self, view: View, jobs: Records, rows: Ints, addresses: Ints) -> tuple[Records, Bytes]:
        """Give every SSD row an address. Hand the result to `keep` once the rows are pooled."""
        reads, buffer, hits = find_cached(view.layout, self._cache, jobs, rows, addresses)
        self.hits, self.reads = self.hits + hits, self.reads + len(reads)
        if len(reads):
            block = view.files.block_bytes
            if self._queue < 0:
                failed, error = io.read_in_turn(reads, buffer, self._lanes, block)
            else:
                failed, error = io.read_at_once(reads, buffer, self._lanes, block, self._queue)
            if error:
                path = view.files.path_of(int(reads[failed]["fd"]))
                raise FolderError(
                    f"Can't read a row of {path}: {os.strerror(error)}. The file may have been cut short: "
                    "run `tierserve doctor` on the model folder, and restore or export it again."
                )
        return reads, buffer

    def keep(self, reads: Records, buffer: Bytes) -> None:
        admit(self._cache, reads, buffer)


def _close_queue(queue: int, owner: int) -> None:
    if os.getpid() == owner:  # a fork inherits no queue, and may open its own under the same number
        io.close_queue(queue)


def new_cache(tables: tuple[Table, ...], cache_bytes: int) -> Cache:
    """Share the bytes among the row sizes, in proportion to what each has on SSD."""
    stored: Counter[int] = Counter()
    for table in tables:
        stored[table.data.row_bytes] += table.bytes_on("ssd")
    regions, ways, size = np.zeros(len(stored), REGION), 0, 0
    for number, (row_bytes, on_ssd) in enumerate(stored.items()):
        fits = cache_bytes * on_ssd // stored.total() // (row_bytes + OVERHEAD_BYTES)
        sets = max(1, min(fits, 2 * on_ssd // row_bytes) // WAYS)
        regions[number] = (ways, sets, size, row_bytes, 0, 0)
        ways, size = ways + sets * WAYS, size + sets * WAYS * row_bytes
    region_of = np.array([list(stored).index(table.data.row_bytes) for table in tables], np.int64)
    tags = _pages(8 * ways).view(np.int64)
    return Cache(region_of, regions, tags, _pages(ways), _pages(SKETCH * ways), _pages(size))


def _pages(size: int) -> Bytes:
    """Zeroed, page-aligned memory that costs nothing until it is touched."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # not every kernel has huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)

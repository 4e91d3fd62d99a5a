"""Table-batched lookups on the host: every RAM and SSD shard of a step, in one pass."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from tierserve.common.errors import LimitError, UnknownIdError
from tierserve.common.sizes import format_size
from tierserve.tables.formats import Floats, Ints
from tierserve.tables.kernels.bags import NO_WEIGHTS, Bags
from tierserve.tables.kernels.locate import read_rows
from tierserve.tables.kernels.pool import locate_and_pool, pool
from tierserve.tables.kernels.records import JOB, POOLING, Records
from tierserve.tables.kernels.resolve import resolve_addresses, resolve_rows
from tierserve.tables.spec import Lookup, Table
from tierserve.tables.ssd import SsdTier
from tierserve.tables.store.view import View

MAX_OUTPUT_BYTES = 2 << 30  # of one step's lookups
_IDS_A_THREAD = 3000  # with fewer, waking a thread costs more than it saves


class Resolved(NamedTuple):
    jobs: Records
    rows: Ints  # each job's, end to end
    outputs: list[list[int]]  # each output's start in one flat array and its rows; then that array's end


class Lookups:
    """A fixed set of lookups. Each group is one output, with its lookups' columns side by side."""

    def __init__(self, view: View, groups: Sequence[Sequence[Lookup]], sources: Sequence[int]) -> None:
        """`sources` says, for each lookup in turn, which feature of the bags holds its ids."""
        self._view = view
        self._lookups = [lookup for group in groups for lookup in group]
        self.widths = [sum(view.table(lookup.table).dim for lookup in group) for group in groups]
        self._jobs = np.zeros(len(self._lookups), JOB)
        jobs = iter(self._jobs)
        for output, group in enumerate(groups):
            column = 0
            for lookup, job in zip(group, jobs, strict=False):
                table = view.table(lookup.table)
                job["table"], job["bits"], job["dim"] = view.numbers[table.name], table.format.bits, table.dim
                job["pooling"], job["weighted"] = POOLING[lookup.pooling], lookup.weighted
                job["direct"] = lookup.kernel == "ssd"
                job["padded"], job["padding_id"] = lookup.padding_id is not None, lookup.padding_id or 0
                job["output"], job["column"], job["width"] = output, column, self.widths[output]
                column += table.dim
        self._jobs["source"] = sources
        self._outputs = np.zeros((len(groups) + 1, 2), np.int64)

    def resolve(self, bags: Bags) -> Resolved:
        """Check every id and find its row. The result holds until the next call."""
        jobs = self._jobs
        rows, refused, key = resolve_rows(
            self._view.layout, jobs, bags.ids, bags.offsets, bags.spans, self._outputs
        )
        if refused >= 0:
            lookup = self._lookups[refused]
            raise UnknownIdError(f"'{lookup.feature}': {_no_row(self._view.table(lookup.table), key)}")
        outputs = self._outputs.tolist()
        if 4 * outputs[-1][0] > MAX_OUTPUT_BYTES:
            raise LimitError(
                f"This request's embeddings would take {format_size(4 * outputs[-1][0])}, over the limit of "
                f"{format_size(MAX_OUTPUT_BYTES)}. Send fewer examples or ids at a time."
            )
        return Resolved(jobs, rows, outputs)


def _no_row(table: Table, key: int) -> str:
    if table.keys:
        return (
            f"table '{table.name}' has no id {key}. Write its row first, or export the table with "
            "missing='zeros'."
        )
    return (
        f"id {key} is out of range for table '{table.name}', whose ids are 0 to {table.data.rows - 1}. "
        "To accept other ids, export the table as key-value, or with missing='zeros' or 'modulo'."
    )


class HostShards:
    """The RAM and SSD shards of one worker. One lookup at a time."""

    def __init__(self, view: View, cache_bytes: int, threads: int = 1) -> None:
        self._view = view
        self._zeros = np.zeros(max(table.data.row_bytes for table in view.tables), np.uint8)
        self._zeros_address = self._zeros.ctypes.data
        self._threads = threads
        self._helpers = ThreadPoolExecutor(max(1, threads - 1), "tierserve-pool")
        on_ssd = any(table.bytes_on("ssd") for table in view.tables)
        self.ssd = SsdTier(view, cache_bytes) if on_ssd else None
        view.files.preload()
        self._compile()
        for table in view.tables:
            self._warm(table)

    def run(self, lookups: Lookups, bags: Bags) -> list[Floats]:
        resolved = lookups.resolve(bags)
        out = self.pool(resolved, bags)
        return [
            out[start : start + rows * width].reshape(rows, width)
            for (start, rows), width in zip(resolved.outputs, lookups.widths, strict=False)
        ]

    def pool(self, resolved: Resolved, bags: Bags) -> Floats:
        jobs, rows, outputs = resolved
        layout, zeros, size = self._view.layout, self._zeros_address, outputs[-1][0]
        if not self.ssd and len(rows) < _IDS_A_THREAD:
            return locate_and_pool(layout, jobs, bags.offsets, bags.weights, rows, zeros, size)
        addresses = resolve_addresses(layout, jobs, rows, zeros)
        fetched = self.ssd.fetch(jobs, rows, addresses) if self.ssd else None
        out = np.empty(size, np.float32)
        arguments = bags.offsets, bags.weights, rows, addresses, out
        threads = min(self._threads, len(rows) // _IDS_A_THREAD, len(jobs))
        if threads < 2:
            pool(jobs, *arguments)
        else:
            first, *rest = np.split(
                jobs, np.searchsorted(jobs["start"], len(rows) * np.arange(1, threads) // threads)
            )
            others = [self._helpers.submit(pool, share, *arguments) for share in rest]
            pool(first, *arguments)
            for other in others:
                other.result()
        if self.ssd and fetched:
            self.ssd.keep(*fetched)
        return out

    def _compile(self) -> None:
        """Small and large batches take different calls. Neither may wait for the compiler."""
        for count in (0, _IDS_A_THREAD):
            self.pool(
                Resolved(np.zeros(0, JOB), np.zeros(count, np.int64), [[0, 0]]),
                one_bag(np.zeros(0, np.int64)),
            )

    def _warm(self, table: Table) -> None:
        if not (self.ssd and table.hot_rows):
            return
        rows = np.frombuffer(self._view.files.exported.read(table.hot_rows), np.int64).copy()
        job = np.zeros(1, JOB)
        job["table"], job["direct"] = self._view.numbers[table.name], True
        for chunk in np.array_split(rows, len(rows) // 65536 + 1):
            job["ids"] = len(chunk)
            addresses = resolve_addresses(self._view.layout, job, chunk, self._zeros_address)
            self.ssd.keep(*self.ssd.fetch(job, chunk, addresses))
        self.ssd.hits = self.ssd.reads = 0


def one_bag(ids: Ints) -> Bags:
    return Bags(ids, NO_WEIGHTS, np.array([0, len(ids)]), np.array([[0, 1]]))


def rows_of(view: View, table: Table, ids: Ints) -> Ints:
    """Each id's row number, or ZEROS or DROPPED."""
    return Lookups(view, [[Lookup(table.name, "ids", "none")]], [0]).resolve(one_bag(ids)).rows


def read(view: View, table: Table, ids: Ints) -> Floats:
    """The rows that a lookup of these ids gives, from any tier."""
    rows = rows_of(view, table, ids)
    stored = read_rows(view.layout, view.numbers[table.name], np.maximum(rows, 0))
    stored[rows < 0] = 0
    return table.format.dequantize(stored, table.dim)

"""The first half of a lookup: check each id, and find its row and that row's address."""

import numpy as np

from tierserve.tables.fallback import fallback_slot
from tierserve.tables.formats import Ints
from tierserve.tables.kernels.idmap import find_slots
from tierserve.tables.kernels.locate import apply_updates, in_files
from tierserve.tables.kernels.native import kernel, non_allocating_kernel
from tierserve.tables.kernels.records import (
    DROPPED,
    ELSEWHERE,
    GIVE_MODULO,
    GIVE_TRAINED,
    GIVE_ZEROS,
    NOT_POOLED,
    REFUSED,
    SEQUENCE,
    SSD,
    ZEROS,
    Layout,
    Record,
    Records,
)
from tierserve.tables.kernels.simd import AHEAD

ON_SSD = 0  # in place of an address: the row has yet to be fetched


@non_allocating_kernel
def size_jobs(jobs: Records, offsets: Ints, spans: Ints, outputs: Ints) -> int:
    """Fill in the jobs for these bags, and each output's (start, rows). Returns the ids in all.

    An output has as many rows as its longest job. A job with one bag gives it to every row.
    """
    outputs[:] = 0
    total = 0
    for job in jobs:
        job["first_bag"], job["bags"] = spans[job["source"], 0], spans[job["source"], 1]
        job["first_id"] = offsets[job["first_bag"]]
        job["ids"] = offsets[job["first_bag"] + job["bags"]] - job["first_id"]
        job["start"] = total
        total += job["ids"]
        rows = job["ids"] if job["pooling"] == SEQUENCE else job["bags"]
        outputs[job["output"], 1] = max(outputs[job["output"], 1], rows)
    for job in jobs:
        start, rows = outputs[job["output"], 0], outputs[job["output"], 1]
        job["out_start"], job["out_rows"] = start + job["column"], rows
        outputs[job["output"] + 1, 0] = start + rows * job["width"]
    return total


@non_allocating_kernel
def _rows_of(layout: Layout, job: Record, ids: Ints, rows: Ints) -> int:
    """Returns the position of the first id that the table refuses, or -1."""
    table, size = layout.tables[job["table"]], layout.parts[job["table"]]["rows"]
    if table["cells"] >= 0:
        find_slots(layout, layout.parts[table["cells"]], ids, rows)
        signs = -1
    else:
        signs = 0
        for i in range(len(ids)):  # with no branch, so that it is vectorized
            row = ids[i] if np.uint64(ids[i]) < np.uint64(size) else -1
            rows[i], signs = row, signs | row
    for i in range(len(ids) if signs < 0 or job["padded"] else 0):
        if job["padded"] and ids[i] == job["padding_id"]:
            rows[i] = DROPPED
        elif rows[i] < 0:
            rows[i] = _missing_row(table, layout.params, size, ids[i])
            if rows[i] == REFUSED:
                return i
    return -1


@non_allocating_kernel
def _missing_row(table: Record, params: Ints, size: int, key: int) -> int:
    if table["missing"] == GIVE_ZEROS:
        return ZEROS
    if table["missing"] == GIVE_MODULO:
        return key % size
    if table["missing"] == GIVE_TRAINED:
        first = table["first_param"]
        return int(fallback_slot(table["rule"], params[first : first + table["params"]], key))
    return REFUSED


@kernel
def resolve_rows(
    layout: Layout, jobs: Records, ids: Ints, offsets: Ints, spans: Ints, outputs: Ints
) -> tuple[Ints, int, int]:
    """Each job's rows, end to end; then the job and the id that were refused, or -1."""
    rows = np.empty(size_jobs(jobs, offsets, spans, outputs), np.int64)
    refused, key = _fill_rows(layout, jobs, ids, rows)
    return rows, refused, key


@non_allocating_kernel
def _fill_rows(layout: Layout, jobs: Records, ids: Ints, rows: Ints) -> tuple[int, int]:
    for number in range(len(jobs)):
        job = jobs[number]
        mine = ids[job["first_id"] : job["first_id"] + job["ids"]]
        bad = _rows_of(layout, job, mine, rows[job["start"] : job["start"] + job["ids"]])
        if bad >= 0:
            return number, mine[bad]
    return -1, 0


@non_allocating_kernel
def shard_of(shards: Records, first_shard: int, row: int) -> int:
    while row >= shards[first_shard]["end_row"]:
        first_shard += 1
    return first_shard


@kernel
def resolve_addresses(layout: Layout, jobs: Records, shards: Records, rows: Ints, zeros: int) -> Ints:
    """Each row's address, or ON_SSD. A row that another device pools gets the row of zeros."""
    addresses = np.empty(len(rows) + AHEAD, np.int64)
    addresses[len(rows) :] = zeros
    _fill_addresses(layout, jobs, shards, rows, zeros, addresses)
    return addresses


@non_allocating_kernel
def _fill_addresses(
    layout: Layout, jobs: Records, shards: Records, rows: Ints, zeros: int, addresses: Ints
) -> None:
    for job in jobs:
        part = layout.parts[job["table"]]
        mine = rows[job["start"] : job["start"] + job["ids"]]
        found = addresses[job["start"] : job["start"] + job["ids"]]
        first = job["first_shard"]
        in_files(layout.files, part, mine, zeros, found)
        for i in range(len(mine) if job["direct"] else 0):
            if mine[i] >= 0 and shards[shard_of(shards, first, mine[i])]["tier"] == SSD:
                found[i] = ON_SSD
        apply_updates(layout.tail, layout.delta, part, mine, found)
        for i in range(len(mine) if job["elsewhere"] else 0):
            if mine[i] >= 0 and shards[shard_of(shards, first, mine[i])]["tier"] == ELSEWHERE:
                found[i] = zeros


@kernel
def resolve_offsets(layout: Layout, jobs: Records, shards: Records, rows: Ints, origins: Records) -> Ints:
    """Each row's first byte in one GPU's buffer, or ZEROS or DROPPED. `origins` has each shard's ORIGIN."""
    places = rows.copy()
    for job in jobs:
        row_bytes = layout.parts[job["table"]]["row_bytes"]
        for i in range(job["start"], job["start"] + job["ids"]):
            if rows[i] < 0:
                continue
            number = shards[shard_of(shards, job["first_shard"], rows[i])]["number"]
            if number != NOT_POOLED and origins[number]["held"]:
                places[i] = origins[number]["origin"] + rows[i] * row_bytes
            else:
                places[i] = ZEROS
    return places

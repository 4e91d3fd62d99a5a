"""The SSD row cache: fixed in size, 16-way set-associative, admitting by frequency.

A row gets in only if it was asked for more often than the least used row of its set, as in
TinyLFU. So a scan, whose rows come once each, leaves the busy rows where they are.
Rows of each size have a region of their own in the same arrays.
"""

from typing import NamedTuple

import numpy as np

from tierserve.tables.formats import Bytes, Ints
from tierserve.tables.kernels.index import find, new_index, put
from tierserve.tables.kernels.locate import file_of
from tierserve.tables.kernels.native import (
    address_of,
    copy_bytes,
    kernel,
    mix,
    non_allocating_kernel,
    prefetch,
    scale_hash,
)
from tierserve.tables.kernels.records import Layout, Record, Records, record
from tierserve.tables.kernels.resolve import ON_SSD

WAYS = 16
SKETCH = 3  # counters of missed rows, for each row held
OVERHEAD_BYTES = 8 + 1 + SKETCH  # a row's tag and count, and its share of the sketch

REGION = record("first_way sets first_byte row_bytes asked missed")
READ = record("tag region fd offset size target asked")


class Cache(NamedTuple):
    region_of: Ints  # by table
    regions: Records
    tags: Ints  # a file's serial and a row within it; 0 is empty
    counts: Bytes
    sketch: Bytes
    rows: Bytes


@non_allocating_kernel
def _first_way(region: Record, tag: int) -> int:
    return int(region["first_way"] + WAYS * scale_hash(mix(tag), region["sets"]))


@non_allocating_kernel
def _way_address(rows: Bytes, region: Record, way: int) -> int:
    return int(address_of(rows) + region["first_byte"] + (way - region["first_way"]) * region["row_bytes"])


@kernel
def find_cached(
    layout: Layout, cache: Cache, jobs: Records, rows: Ints, addresses: Ints
) -> tuple[Records, Bytes, int]:
    """Give each ON_SSD row an address: in the cache, or in a buffer that the reads will fill.

    Returns those reads, one for each distinct row, the buffer, and the number of hits.
    """
    tags, counts = cache.tags, cache.counts
    wanted = np.zeros(len(rows), np.int64)
    for job in jobs:
        part, region = layout.parts[job["table"]], cache.regions[cache.region_of[job["table"]]]
        for i in range(job["start"], job["start"] + job["ids"]):
            if addresses[i] == ON_SSD:
                file = layout.files[file_of(part, rows[i])]
                wanted[i] = (file["serial"] << 36) + rows[i] - file["first_row"]
                first = _first_way(region, wanted[i])
                prefetch(address_of(tags) + 8 * first)
                prefetch(address_of(tags) + 8 * (first + WAYS - 1))
                prefetch(address_of(counts) + first)
    reads, read_of = np.empty(np.count_nonzero(wanted), READ), new_index(64)
    read_count = buffer_bytes = hits = 0
    for job in jobs:
        part, region = layout.parts[job["table"]], cache.regions[cache.region_of[job["table"]]]
        for i in range(job["start"], job["start"] + job["ids"]):
            if not wanted[i]:
                continue
            region["asked"] += 1
            first, way = _first_way(region, wanted[i]), -1
            for other in range(first, first + WAYS):
                way = other if tags[other] == wanted[i] else way
            if way >= 0:
                counts[way] += counts[way] < 255
                addresses[i], wanted[i] = _way_address(cache.rows, region, way), 0
                hits += 1
                continue
            at = find(read_of, wanted[i])
            read = reads[read_of[at] if at else read_count]
            if not at:
                file = layout.files[file_of(part, rows[i])]
                read["tag"], read["region"], read["fd"] = wanted[i], cache.region_of[job["table"]], file["fd"]
                read["offset"], read["size"] = (
                    (rows[i] - file["first_row"]) * part["row_bytes"],
                    part["row_bytes"],
                )
                read["target"], read["asked"] = buffer_bytes, 0
                read_of = put(read_of, wanted[i], read_count)
                read_count, buffer_bytes = read_count + 1, buffer_bytes + part["row_bytes"]
            read["asked"] += 1
            addresses[i] = read["target"]
    buffer = np.empty(buffer_bytes, np.uint8)
    for i in range(len(rows)):
        addresses[i] += address_of(buffer) if wanted[i] else 0
    return reads[:read_count], buffer, hits


@non_allocating_kernel
def _count_miss(sketch: Bytes, region: Record, tag: int, times: int) -> int:
    """How often this row has been missed lately, from the lower of its two counters."""
    first, size = SKETCH * region["first_way"], SKETCH * WAYS * region["sets"]
    one, other = first + scale_hash(mix(~tag), size), first + scale_hash(mix(tag + (1 << 62)), size)
    count = min(255, min(sketch[one], sketch[other]) + times)
    sketch[one], sketch[other] = max(sketch[one], count), max(sketch[other], count)
    return int(count)


@non_allocating_kernel
def _halve(counters: Bytes) -> None:
    for i in range(len(counters)):
        counters[i] >>= 1


@non_allocating_kernel
def admit(cache: Cache, reads: Records, buffer: Bytes) -> None:
    """Offer the rows just read. Only after pooling, since they may evict this batch's hits."""
    tags, counts = cache.tags, cache.counts
    for read in reads:
        region = cache.regions[read["region"]]
        region["missed"] += 1
        count = _count_miss(cache.sketch, region, read["tag"], read["asked"])
        victim = first = _first_way(region, read["tag"])
        for way in range(first, first + WAYS):
            victim = way if counts[way] < counts[victim] else victim
        if count > counts[victim]:
            tags[victim], counts[victim] = read["tag"], count
            copy_bytes(
                _way_address(cache.rows, region, victim), address_of(buffer) + read["target"], read["size"]
            )
    for region in cache.regions:  # forget by halves, so that yesterday's busy rows make room
        first, ways = region["first_way"], WAYS * region["sets"]
        if region["missed"] >= 2 * ways:
            region["missed"] = 0
            _halve(cache.sketch[SKETCH * first : SKETCH * (first + ways)])
        if region["asked"] >= 64 * ways:
            region["asked"] = 0
            _halve(counts[first : first + ways])

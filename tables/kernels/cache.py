"""The SSD row cache: fixed in size, 16-way set-associative, and admitting rows by frequency.

A row's hash picks a set of 16 ways, and each way holds one row. A row gets in only if it was asked for more
often than the least used row of its set, as in TinyLFU. So a scan, whose rows come once each, leaves the busy
rows where they are. Rows of each size have a region of their own in the same arrays.

A row's tag is its key, and its way also has the serial of the file that it was read from. An update puts the
row in another file, so the cache never serves its former bytes; and once read again, it keeps its way.
"""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from tierserve.tables.formats import Bytes, Ints
from tierserve.tables.kernels.index import NOT_FOUND, find, new_index, put
from tierserve.tables.kernels.locate import NO_FILE, place_on_disk
from tierserve.tables.kernels.native import (
    address_of,
    copy_bytes,
    inlined_kernel,
    kernel,
    mix,
    non_allocating_kernel,
    prefetch,
    scale_hash,
)
from tierserve.tables.kernels.reads import READ
from tierserve.tables.kernels.records import Layout, Record, Records, int64_record
from tierserve.tables.kernels.resolve import ON_SSD

WAYS = 16
TAG_BYTES = 8
SKETCH_COUNTERS = 3  # one-byte counters of missed rows, for each way
SERIAL_BYTES = 4
OVERHEAD_BYTES = TAG_BYTES + SERIAL_BYTES + 1 + SKETCH_COUNTERS  # of a cached row. The 1 is its count.

_NO_TAG = 0
_NO_WAY = -1
_MAX_COUNT = 255
# Counts are halved after this many misses or requests for each way, so that rows that were busy make room.
_MISSES_PER_HALVING = 2
_REQUESTS_PER_HALVING = 64

REGION = int64_record(
    "first_way",  # where it starts in `tags` and `counts`
    "sets",
    "first_byte",  # where it starts in `rows`
    "row_bytes",
    "asked",  # rows asked for since its counts were last halved
    "missed",  # rows read since its sketch was last halved
)


class RowCache(NamedTuple):
    """The cache's arrays. `ssd.new_cache` makes them."""

    region_of: Ints  # the number of each table's region
    regions: Records
    tags: Ints  # the tag of the row in each way, or 0
    serials: npt.NDArray[np.int32]  # of the file that the row in each way was read from
    counts: Bytes  # how often the row in each way has been asked for lately
    sketch: Bytes  # a count-min sketch of how often other rows have been missed lately
    rows: Bytes


@kernel
def find_cached(
    layout: Layout, cache: RowCache, jobs: Records, rows: Ints, addresses: Ints
) -> tuple[Records, Bytes, int]:
    """Give each ON_SSD row an address: in the cache, or in a buffer that reads have yet to fill.

    Returns:
        A READ record for each distinct row that is not cached, their buffer, and the number of hits.
    """
    wanted = np.zeros(len(rows), np.int64)  # the tag of each row that still needs an address
    _tag_rows(layout, cache, jobs, rows, addresses, wanted)
    hits = _serve_hits(layout, cache, jobs, rows, wanted, addresses)
    reads, buffer = _plan_reads(layout, cache, jobs, rows, wanted, addresses)
    return reads, buffer, hits


@non_allocating_kernel
def admit(cache: RowCache, reads: Records, buffer: Bytes) -> None:
    """Offer the cache the rows just read. Call it only after pooling: they may evict this batch's hits."""
    for read in reads:
        region = cache.regions[read["region"]]
        region["missed"] += 1
        first = _first_way(region, read["tag"])
        way = _way_with(cache.tags, first, read["tag"])
        if way == _NO_WAY:
            count = _count_miss(cache.sketch, region, read["tag"], read["asked"])
            way = _least_used_way(cache.counts, first)
            if count <= cache.counts[way]:
                continue
            cache.tags[way] = read["tag"]
            cache.counts[way] = count
        cache.serials[way] = read["serial"]
        row = address_of(buffer) + read["target"]
        copy_bytes(_way_address(cache.rows, region, way), row, read["size"])
    for region in cache.regions:
        _age(cache.counts, cache.sketch, region)


@non_allocating_kernel
def _tag_rows(
    layout: Layout, cache: RowCache, jobs: Records, rows: Ints, addresses: Ints, wanted: Ints
) -> None:
    """Put each ON_SSD row's tag in `wanted`, and prefetch the set in which it would be."""
    for job in jobs:
        part = layout.parts[job["table"]]
        region = cache.regions[cache.region_of[job["table"]]]
        for i in range(job["start"], job["start"] + job["ids"]):
            if addresses[i] != ON_SSD:
                continue
            tag = part["first_key"] + rows[i] + 1
            wanted[i] = tag
            first = _first_way(region, tag)
            prefetch(address_of(cache.tags) + TAG_BYTES * first)
            prefetch(address_of(cache.tags) + TAG_BYTES * (first + WAYS - 1))
            prefetch(address_of(cache.serials) + SERIAL_BYTES * first)
            prefetch(address_of(cache.counts) + first)


@non_allocating_kernel
def _serve_hits(
    layout: Layout, cache: RowCache, jobs: Records, rows: Ints, wanted: Ints, addresses: Ints
) -> int:
    """Give each wanted row that needs no read its address, and clear its tag. Returns the cache's hits."""
    hits = 0
    for job in jobs:
        part = layout.parts[job["table"]]
        region = cache.regions[cache.region_of[job["table"]]]
        for i in range(job["start"], job["start"] + job["ids"]):
            tag = wanted[i]
            if tag == _NO_TAG:
                continue
            serial, _, _ = place_on_disk(layout, part, rows[i])
            if serial == NO_FILE:
                addresses[i] = layout.zeros
                wanted[i] = _NO_TAG
                continue
            region["asked"] += 1
            way = _way_with(cache.tags, _first_way(region, tag), tag)
            if way == _NO_WAY:
                continue
            cache.counts[way] += cache.counts[way] < _MAX_COUNT  # it stops at the maximum, without a branch
            if cache.serials[way] != serial:
                continue
            addresses[i] = _way_address(cache.rows, region, way)
            wanted[i] = _NO_TAG
            hits += 1
    return hits


@kernel
def _plan_reads(
    layout: Layout, cache: RowCache, jobs: Records, rows: Ints, wanted: Ints, addresses: Ints
) -> tuple[Records, Bytes]:
    """Make one read for each distinct row that is still wanted, and point those rows into a new buffer."""
    reads = np.empty(np.count_nonzero(wanted), READ)
    if len(reads) == 0:
        return reads, np.empty(0, np.uint8)
    read_of_tag = new_index(64)
    read_count = 0
    buffer_bytes = 0
    for job in jobs:
        part = layout.parts[job["table"]]
        for i in range(job["start"], job["start"] + job["ids"]):
            tag = wanted[i]
            if tag == _NO_TAG:
                continue
            position = find(read_of_tag, tag)
            if position != NOT_FOUND:
                read = reads[read_of_tag[position]]
                read["asked"] += 1
            else:
                read = reads[read_count]
                read["serial"], read["fd"], read["offset"] = place_on_disk(layout, part, rows[i])
                read["size"] = part["row_bytes"]
                read["target"] = buffer_bytes
                read["tag"] = tag
                read["region"] = cache.region_of[job["table"]]
                read["asked"] = 1
                read_of_tag = put(read_of_tag, tag, read_count)
                read_count += 1
                buffer_bytes += part["row_bytes"]
            addresses[i] = read["target"]  # an offset, until the buffer exists

    buffer = np.empty(buffer_bytes, np.uint8)
    for i in range(len(wanted)):
        if wanted[i] != _NO_TAG:
            addresses[i] += address_of(buffer)
    return reads[:read_count], buffer


@non_allocating_kernel
def _first_way(region: Record, tag: int) -> int:
    """The first way of the set that a row belongs in."""
    return int(region["first_way"] + WAYS * scale_hash(mix(tag), region["sets"]))


@inlined_kernel
def _way_with(tags: Ints, first: int, tag: int) -> int:
    """The way of one set that has this tag, or _NO_WAY."""
    set_tags = tags[first : first + WAYS]  # Numba needn't check the indexes 0 to 15 for being negative
    found = _NO_WAY
    for i in range(WAYS):  # with no early exit, so that it compiles to no branch
        if set_tags[i] == tag:
            found = first + i
    return found


@inlined_kernel
def _least_used_way(counts: Bytes, first: int) -> int:
    least = first
    for way in range(first, first + WAYS):
        if counts[way] < counts[least]:
            least = way
    return least


@non_allocating_kernel
def _way_address(rows: Bytes, region: Record, way: int) -> int:
    offset = (way - region["first_way"]) * region["row_bytes"]
    return int(address_of(rows) + region["first_byte"] + offset)


@non_allocating_kernel
def _count_miss(sketch: Bytes, region: Record, tag: int, times: int) -> int:
    """Count a row's misses. Returns how often it has been missed lately: the lower of its two counters."""
    first = SKETCH_COUNTERS * region["first_way"]
    size = SKETCH_COUNTERS * WAYS * region["sets"]
    # The tag is varied, so that these two hashes are independent of each other and of the set's.
    one = first + scale_hash(mix(~tag), size)
    other = first + scale_hash(mix(tag + (1 << 62)), size)
    count = min(_MAX_COUNT, min(sketch[one], sketch[other]) + times)
    sketch[one] = max(sketch[one], count)
    sketch[other] = max(sketch[other], count)
    return int(count)


@non_allocating_kernel
def _age(counts: Bytes, sketch: Bytes, region: Record) -> None:
    """Halve a region's sketch and its counts, if that is due."""
    ways = WAYS * region["sets"]
    first = region["first_way"]
    end = first + ways
    if region["missed"] >= _MISSES_PER_HALVING * ways:
        region["missed"] = 0
        _halve(sketch[SKETCH_COUNTERS * first : SKETCH_COUNTERS * end])
    if region["asked"] >= _REQUESTS_PER_HALVING * ways:
        region["asked"] = 0
        _halve(counts[first:end])


@non_allocating_kernel
def _halve(counters: Bytes) -> None:
    for i in range(len(counters)):
        counters[i] >>= 1

"""The second half of a lookup: dequantize and pool every table's rows, in request order."""

import numpy as np

from tierserve.tables.formats import Floats, Ints
from tierserve.tables.kernels.native import (
    CACHE_LINE_BYTES,
    address_of,
    copy_bytes,
    inlined_kernel,
    kernel,
    non_allocating_kernel,
    prefetch,
)
from tierserve.tables.kernels.records import DROPPED, MEAN, SEQUENCE, Layout, Record, Records
from tierserve.tables.kernels.resolve import resolve_addresses, result_rows
from tierserve.tables.kernels.simd import AHEAD, pool_bag

_FLOAT_BYTES = 4
_ADDRESS_BYTES = 8
_WEIGHT_OF_ONE = np.ones(1, np.float32)


@non_allocating_kernel
def pool(jobs: Records, offsets: Ints, weights: Floats, rows: Ints, addresses: Ints, out: Floats) -> None:
    """Pool each job's bags into its columns of `out`.

    Args:
        jobs: The JOB records, filled in for these bags by `resolve_rows`.
        offsets: The bags' offsets.
        weights: The bags' weights. Only weighted jobs read them.
        rows: Each job's rows, end to end.
        addresses: The address of each of those rows, then AHEAD spare entries.
        out: Every output, end to end.
    """
    if len(jobs) == 0:
        return
    _prefetch_first_rows(addresses, jobs[0]["start"])
    for job in jobs:
        format_number = job["format"]
        dim = job["dim"]
        id_to_row = job["start"] - job["first_id"]  # from a position among the ids to one among the rows
        if job["weighted"]:
            all_weights = address_of(weights)
            weight_stride = _FLOAT_BYTES
        else:
            all_weights = address_of(_WEIGHT_OF_ONE)
            weight_stride = 0
        first_out = address_of(out) + _FLOAT_BYTES * job["out_start"]
        out_stride = _FLOAT_BYTES * job["width"]

        bags = result_rows(job)
        for bag in range(bags):
            first, count = ids_of_bag(job, offsets, bag)
            divisor = bag_divisor(job, rows, first + id_to_row, count)
            bag_addresses = address_of(addresses) + _ADDRESS_BYTES * (first + id_to_row)
            bag_weights = all_weights + weight_stride * first
            bag_out = first_out + bag * out_stride
            pool_bag(format_number, dim, bag_addresses, count, bag_weights, weight_stride, divisor, bag_out)

        for row in range(bags, job["out_rows"]):  # a job with one bag gives it to every row of its output
            copy_bytes(first_out + row * out_stride, first_out, _FLOAT_BYTES * dim)


@kernel
def locate_and_pool(
    layout: Layout, jobs: Records, shards: Records, offsets: Ints, weights: Floats, rows: Ints, size: int
) -> Floats:
    """`resolve_addresses` and `pool` in one call, for when no row lies on SSD. Returns `size` floats.

    For a small batch, the calls from Python are most of the cost.
    """
    out = np.empty(size, np.float32)
    addresses = resolve_addresses(layout, jobs, shards, rows)
    pool(jobs, offsets, weights, rows, addresses, out)
    return out


@non_allocating_kernel
def ids_of_bag(job: Record, offsets: Ints, bag: int) -> tuple[int, int]:
    """Where one of a job's bags starts among the ids, and its length. In a sequence, each id is a bag."""
    if job["pooling"] == SEQUENCE:
        return job["first_id"] + bag, 1
    first = offsets[job["first_bag"] + bag]
    end = offsets[job["first_bag"] + bag + 1]
    return first, end - first


@inlined_kernel
def bag_divisor(job: Record, rows: Ints, first: int, count: int) -> int:
    """What the sum of `count` rows from `first` on is divided by: for a mean, those that are not dropped."""
    if job["pooling"] != MEAN:
        return 1
    kept = 0
    for i in range(first, first + count):
        kept += rows[i] != DROPPED
    return max(kept, 1)


@non_allocating_kernel
def _prefetch_first_rows(addresses: Ints, first: int) -> None:
    """`pool_bag` prefetches AHEAD rows ahead, so it never prefetches these."""
    for i in range(AHEAD):
        prefetch(addresses[first + i])
        prefetch(addresses[first + i] + CACHE_LINE_BYTES)

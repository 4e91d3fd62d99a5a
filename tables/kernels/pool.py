"""The second half of a lookup: dequantize and pool every table's rows, in request order."""

import numpy as np

from tierserve.tables.formats import Floats, Ints
from tierserve.tables.kernels.native import address_of, copy_bytes, kernel, non_allocating_kernel, prefetch
from tierserve.tables.kernels.records import DROPPED, MEAN, SEQUENCE, Layout, Records
from tierserve.tables.kernels.resolve import resolve_addresses
from tierserve.tables.kernels.simd import AHEAD, pool_bag

_ONE = np.ones(1, np.float32)


@non_allocating_kernel
def pool(jobs: Records, offsets: Ints, weights: Floats, rows: Ints, addresses: Ints, out: Floats) -> None:
    for i in range(AHEAD if len(jobs) else 0):  # the loop prefetches only the rows after these
        prefetch(addresses[jobs[0]["start"] + i])
        prefetch(addresses[jobs[0]["start"] + i] + 64)
    for job in jobs:
        bits, dim, pooling = job["bits"], job["dim"], job["pooling"]
        shift = job["start"] - job["first_id"]  # from a place among the ids to one among the rows
        weight_step = 4 if job["weighted"] else 0
        first_weight = address_of(weights) if job["weighted"] else address_of(_ONE)
        first_out, out_step = address_of(out) + 4 * job["out_start"], 4 * job["width"]
        bags = job["ids"] if pooling == SEQUENCE else job["bags"]
        for bag in range(bags):
            if pooling == SEQUENCE:
                first, count = job["first_id"] + bag, 1
            else:
                first = offsets[job["first_bag"] + bag]
                count = offsets[job["first_bag"] + bag + 1] - first
            divisor = 0
            for i in range(first + shift, first + shift + (count if pooling == MEAN else 0)):
                divisor += rows[i] != DROPPED
            listed, weighed = address_of(addresses) + 8 * (first + shift), first_weight + weight_step * first
            pool_bag(
                bits, dim, listed, count, weighed, weight_step, max(divisor, 1), first_out + bag * out_step
            )
        for row in range(bags, job["out_rows"]):
            copy_bytes(first_out + row * out_step, first_out, 4 * dim)


@kernel
def locate_and_pool(
    layout: Layout,
    jobs: Records,
    shards: Records,
    offsets: Ints,
    weights: Floats,
    rows: Ints,
    zeros: int,
    size: int,
) -> Floats:
    """With no SSD to wait for, one call does both: for a small batch, calls are most of the cost."""
    out = np.empty(size, np.float32)
    pool(jobs, offsets, weights, rows, resolve_addresses(layout, jobs, shards, rows, zeros), out)
    return out

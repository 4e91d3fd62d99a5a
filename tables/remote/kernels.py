"""Part a batch's lookups among hosts, and add up their answers."""

import numpy as np

from tierserve.tables.formats import Bytes, Floats, Ints
from tierserve.tables.kernels.locate import apply_updates, file_of
from tierserve.tables.kernels.native import kernel
from tierserve.tables.kernels.records import DROPPED, MEAN, NOT_POOLED, SEQUENCE, SUM, Layout, Records
from tierserve.tables.kernels.resolve import shard_of
from tierserve.tables.kernels.simd import AHEAD

NO_HOST = -1


@kernel
def route(
    layout: Layout, jobs: Records, shards: Records, rows: Ints, hosts: Ints, read_here: Bytes, zeros: int
) -> tuple[Ints, Ints]:
    """For each row of a remote shard, either its address here or the host to ask; else zeros and NO_HOST.

    `hosts` has each shard's. A row stays here if it has a live update, or if its file is `read_here`.
    """
    addresses, asked = np.zeros(len(rows) + AHEAD, np.int64), np.full(len(rows), NO_HOST)
    addresses[len(rows) :] = zeros
    for job in jobs:
        part = layout.parts[job["table"]]
        start, end = job["start"], job["start"] + job["ids"]
        mine, found = rows[start:end], addresses[start:end]
        apply_updates(layout.tail, layout.delta, part, mine, found)
        for i in range(start, end):
            host = NO_HOST
            if rows[i] >= 0:
                number = shards[shard_of(shards, job["first_shard"], rows[i])]["number"]
                if number != NOT_POOLED:
                    host = hosts[number]
            if host == NO_HOST:
                addresses[i] = zeros
            elif addresses[i] == 0:
                file = file_of(part, rows[i])
                if read_here[file]:
                    addresses[i] = layout.files[file]["origin"] + rows[i] * part["row_bytes"]
                else:
                    addresses[i], asked[i] = zeros, host
    return addresses, asked


@kernel
def question_for(
    host: int, asked: Ints, jobs: Records, offsets: Ints, weights: Floats, rows: Ints
) -> tuple[Records, Ints, Ints, Floats, Ints]:
    """One host's rows as weighted sums: jobs, offsets, rows and weights. Then each sum's bag.

    Bags without a row there are left out, so that more hosts don't mean more bytes. A mean's weights
    are divided by the length of the whole bag.
    """
    count = np.count_nonzero(asked == host)
    sums, own_offsets, bags = jobs.copy(), np.zeros(count + 1, np.int64), np.empty(count, np.int64)
    own_rows, own_weights = np.empty(count, np.int64), np.empty(count, np.float32)
    at = made = size = 0
    for number in range(len(jobs)):
        job, own = jobs[number], sums[number]
        own["first_bag"], own["first_id"], own["start"], own["out_start"] = made, at, at, size
        shift, sequence = job["start"] - job["first_id"], job["pooling"] == SEQUENCE
        for bag in range(job["ids"] if sequence else job["bags"]):
            first = job["first_id"] + bag if sequence else offsets[job["first_bag"] + bag]
            end = first + 1 if sequence else offsets[job["first_bag"] + bag + 1]
            divisor = 0
            for i in range(first, end if job["pooling"] == MEAN else first):
                divisor += rows[i + shift] != DROPPED
            for i in range(first, end):
                if asked[i + shift] == host:
                    own_rows[at] = rows[i + shift]
                    own_weights[at] = (weights[i] if job["weighted"] else 1) / max(divisor, 1)
                    at += 1
            if at > own_offsets[made]:
                bags[made], own_offsets[made + 1] = bag, at
                made += 1
        own["ids"], own["bags"] = at - own["start"], made - own["first_bag"]
        own["pooling"], own["weighted"], own["direct"] = SUM, True, True
        own["width"], own["out_rows"] = job["dim"], own["bags"]
        size += own["bags"] * job["dim"]
    return sums, own_offsets[: made + 1], own_rows, own_weights, bags[:made]


@kernel
def add_answer(out: Floats, jobs: Records, sums: Records, bags: Ints, answer: Floats) -> None:
    for number in range(len(jobs)):
        job, own, dim = jobs[number], sums[number], jobs[number]["dim"]
        shared = (job["ids"] if job["pooling"] == SEQUENCE else job["bags"]) == 1  # it stands for every row
        for n in range(own["bags"]):
            bag, source = bags[own["first_bag"] + n], own["out_start"] + n * dim
            for row in range(bag, job["out_rows"] if shared else bag + 1):
                target = job["out_start"] + row * job["width"]
                into, pooled = out[target : target + dim], answer[source : source + dim]
                for column in range(dim):
                    into[column] += pooled[column]

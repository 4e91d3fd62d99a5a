"""From a row's number to its bytes: a live update if it has one, else its file."""

import numpy as np

from tierserve.tables.formats import Bytes, Ints
from tierserve.tables.kernels.index import ENTRY_COUNT, SLOT_COUNT, find, may_hold, prefetch_slot, probe
from tierserve.tables.kernels.native import (
    SCRATCH,
    address_of,
    copy_bytes,
    kernel,
    non_allocating_kernel,
    scratch,
)
from tierserve.tables.kernels.records import Layout, Record, Records

_AHEAD = 16


@non_allocating_kernel
def file_of(part: Record, row: int) -> int:
    """The inverse of `bucket_start`."""
    if part["files"] == 1:
        return int(part["first_file"])
    within = np.uint64((row + 1) * part["files"] - 1) // np.uint64(part["rows"])
    return int(part["first_file"] + np.int64(within))


@non_allocating_kernel
def address_of_row(files: Records, tail: Ints, delta: Ints, part: Record, row: int) -> int:
    at = find(tail, part["first_key"] + row)
    if at:
        return int(tail[at])
    at = find(delta, part["first_key"] + row)
    if at:
        return int(address_of(delta) + delta[at])
    return int(files[file_of(part, row)]["origin"] + row * part["row_bytes"])


@non_allocating_kernel
def in_files(files: Records, part: Record, rows: Ints, zeros: int, found: Ints) -> None:
    origin, row_bytes = files[part["first_file"]]["origin"], part["row_bytes"]
    if part["files"] == 1:  # vectorized
        for i in range(len(rows)):
            found[i] = origin + rows[i] * row_bytes if rows[i] >= 0 else zeros
    else:
        for i in range(len(rows)):
            found[i] = (
                files[file_of(part, rows[i])]["origin"] + rows[i] * row_bytes if rows[i] >= 0 else zeros
            )


@non_allocating_kernel
def apply_updates(tail: Ints, delta: Ints, part: Record, rows: Ints, addresses: Ints) -> None:
    """Point each row that has a live update at the latest one."""
    _apply_index(delta, address_of(delta), part["first_key"], rows, addresses)
    _apply_index(tail, 0, part["first_key"], rows, addresses)


@non_allocating_kernel
def _apply_index(index: Ints, base: int, first_key: int, rows: Ints, addresses: Ints) -> None:
    """Point each row that `index` holds at its update.

    Rows go in blocks: the filter picks the likely ones, without a branch, and their probes are prefetched.
    """
    likely, words, slots = scratch(), address_of(index), index[SLOT_COUNT]
    for start in range(0, len(rows) if index[ENTRY_COUNT] else 0, SCRATCH):
        block, count = rows[start : start + SCRATCH], 0
        for i in range(len(block)):
            likely[count] = i
            count += may_hold(words, slots, first_key + block[i])
        for n in range(min(count, _AHEAD)):
            prefetch_slot(index, first_key + block[likely[n]])
        for n in range(count):
            if n + _AHEAD < count:
                prefetch_slot(index, first_key + block[likely[n + _AHEAD]])
            i = likely[n]
            at = probe(index, first_key + block[i])
            if index[at] and block[i] >= 0:
                addresses[start + i] = base + index[at + 1]


@kernel
def read_rows(layout: Layout, part_number: int, rows: Ints) -> Bytes:
    """Stored rows as they are now, through the mappings, whatever their tier."""
    part = layout.parts[part_number]
    size, addresses = part["row_bytes"], np.empty(len(rows), np.int64)
    in_files(layout.files, part, rows, 0, addresses)
    apply_updates(layout.tail, layout.delta, part, rows, addresses)
    stored = np.empty((len(rows), size), np.uint8)
    for i in range(len(rows)):
        copy_bytes(address_of(stored) + i * size, addresses[i], size)
    return stored


@kernel
def row_offsets(parts: Records, keys: Ints) -> Ints:
    """Where each key's row starts when the rows lie end to end."""
    offsets, offset, p = np.empty(len(keys), np.int64), 0, 0
    for i in range(len(keys)):
        while not 0 <= keys[i] - parts[p]["first_key"] < parts[p]["rows"]:
            p += 1 if keys[i] > parts[p]["first_key"] else -1
            if not 0 <= p < len(parts):
                raise IndexError("a key outside every table")
        offsets[i] = offset
        offset += parts[p]["row_bytes"]
    return offsets

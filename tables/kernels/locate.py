"""From a row's number to the address of its bytes.

A row's latest bytes are in the first of three places that has it: the tail (the log since the snapshot), the
delta (the snapshot's updated rows), or the row's file.
"""

import numpy as np

from tierserve.tables.formats import Bytes, Ints
from tierserve.tables.kernels.index import (
    EMPTY,
    ENTRY_COUNT,
    NOT_FOUND,
    SLOT_COUNT,
    find,
    may_hold,
    prefetch_slot,
    probe,
)
from tierserve.tables.kernels.native import (
    SCRATCH_WORDS,
    address_of,
    copy_bytes,
    kernel,
    non_allocating_kernel,
    stack_scratch,
)
from tierserve.tables.kernels.records import Layout, Record, Records

_PREFETCH_AHEAD = 16


@non_allocating_kernel
def file_of(part: Record, row: int) -> int:
    """The number, among all files, of the file that holds a row. It is the inverse of `bucket_start`."""
    if part["files"] == 1:
        return int(part["first_file"])
    within_part = np.uint64((row + 1) * part["files"] - 1) // np.uint64(part["rows"])
    return int(part["first_file"] + np.int64(within_part))


@non_allocating_kernel
def address_in_file(files: Records, part: Record, row: int) -> int:
    """The address of a row in its file's mapping, whatever updates it has had."""
    return int(files[file_of(part, row)]["origin"] + row * part["row_bytes"])


@non_allocating_kernel
def address_of_row(files: Records, tail: Ints, delta: Ints, part: Record, row: int) -> int:
    """The address of one row's latest bytes. `locate_in_files` and `apply_updates` do many at once."""
    key = part["first_key"] + row
    position = find(tail, key)
    if position != NOT_FOUND:
        return int(tail[position])
    position = find(delta, key)
    if position != NOT_FOUND:
        return int(address_of(delta) + delta[position])
    return address_in_file(files, part, row)


@non_allocating_kernel
def locate_in_files(files: Records, part: Record, rows: Ints, zeros: int, addresses: Ints) -> None:
    """Fill in each row's address in its file. A negative row gets `zeros`, the address of a row of zeros."""
    if part["files"] == 1:
        origin = files[part["first_file"]]["origin"]
        row_bytes = part["row_bytes"]
        for i in range(len(rows)):  # with one store and no call, so that it is vectorized
            address = origin + rows[i] * row_bytes
            if rows[i] < 0:
                address = zeros
            addresses[i] = address
        return
    for i in range(len(rows)):
        if rows[i] < 0:
            addresses[i] = zeros
        else:
            addresses[i] = address_in_file(files, part, rows[i])


@non_allocating_kernel
def apply_updates(tail: Ints, delta: Ints, part: Record, rows: Ints, addresses: Ints) -> None:
    """Change the address of each row that has a live update to that of its latest one."""
    _apply_index(delta, address_of(delta), part["first_key"], rows, addresses)
    _apply_index(tail, 0, part["first_key"], rows, addresses)


@non_allocating_kernel
def _apply_index(index: Ints, base: int, first_key: int, rows: Ints, addresses: Ints) -> None:
    """Change the address of each row that `index` holds to `base` plus its value there."""
    if index[ENTRY_COUNT] == 0:
        return
    index_address = address_of(index)
    slots = index[SLOT_COUNT]
    candidates = stack_scratch()  # the positions, in a block of rows, that pass the filter
    for start in range(0, len(rows), SCRATCH_WORDS):
        block = rows[start : start + SCRATCH_WORDS]

        # A branch on the filter would be hard to predict. So every position is written, but not all are kept.
        count = 0
        for i in range(len(block)):
            candidates[count] = i
            count += may_hold(index_address, slots, first_key + block[i])

        for n in range(min(count, _PREFETCH_AHEAD)):
            prefetch_slot(index, first_key + block[candidates[n]])
        for n in range(count):
            if n + _PREFETCH_AHEAD < count:
                prefetch_slot(index, first_key + block[candidates[n + _PREFETCH_AHEAD]])
            i = candidates[n]
            pair = probe(index, first_key + block[i])
            if index[pair] != EMPTY and block[i] >= 0:  # a negative row would match another part's key
                addresses[start + i] = base + index[pair + 1]


@kernel
def read_rows(layout: Layout, part_number: int, rows: Ints) -> Bytes:
    """Copy out the latest bytes of some rows of a part. It reads through the mappings, whatever the tier."""
    part = layout.parts[part_number]
    row_bytes = part["row_bytes"]
    addresses = np.empty(len(rows), np.int64)
    locate_in_files(layout.files, part, rows, 0, addresses)
    apply_updates(layout.tail, layout.delta, part, rows, addresses)
    stored = np.empty((len(rows), row_bytes), np.uint8)
    for i in range(len(rows)):
        copy_bytes(address_of(stored) + i * row_bytes, addresses[i], row_bytes)
    return stored


@kernel
def row_offsets(parts: Records, keys: Ints, rows_bytes: int) -> Ints:
    """Where each key's row starts when the rows lie end to end, as they do in a log record.

    Raises:
        IndexError: A key belongs to no part, or the rows take more than `rows_bytes`.
    """
    offsets = np.empty(len(keys), np.int64)
    offset = 0
    number = 0  # keys come in runs of one part, so each search starts at the part of the key before
    for i in range(len(keys)):
        while not 0 <= keys[i] - parts[number]["first_key"] < parts[number]["rows"]:
            if keys[i] > parts[number]["first_key"]:
                number += 1
            else:
                number -= 1
            if not 0 <= number < len(parts):
                raise IndexError("a key outside every table")
        offsets[i] = offset
        offset += parts[number]["row_bytes"]
    if offset > rows_bytes:
        raise IndexError("rows beyond their record")
    return offsets

"""A hash index from row keys to int64 values, in one flat array so that it can be mapped.

The array is [entries, slots, filter..., (key + 1, value)...]. The filter has 8 bits a slot: it
answers for most keys that are absent. Keys index it unhashed, so one table's bits lie together in
the processor's cache.
"""

import numpy as np

from tierserve.tables.formats import Bytes, Ints
from tierserve.tables.kernels.native import (
    address_of,
    kernel,
    load_int64,
    mix,
    non_allocating_kernel,
    prefetch,
    use_huge_pages,
)

# The places of the two words that an index starts with.
ENTRY_COUNT = 0
SLOT_COUNT = 1

_HUGE_BYTES = 4 << 20


def entry_count(index: Ints) -> int:
    """How many keys the index holds. Kernels read `index[ENTRY_COUNT]` instead."""
    return int(index[ENTRY_COUNT])


def index_at_start_of(stored: Bytes) -> Ints:
    """The index that a delta file starts with, as a view of the file's bytes. The rows follow it."""
    whole_words = stored[: len(stored) // 8 * 8].view(np.int64)
    return whole_words[: index_words(int(whole_words[SLOT_COUNT]))]


@kernel
def new_index(entries: int) -> Ints:
    slots = 8
    while slots < 2 * entries:
        slots *= 2
    index = np.empty(index_words(slots), np.int64)
    if index.nbytes > _HUGE_BYTES:
        use_huge_pages(address_of(index), index.nbytes)
    index[:] = 0
    index[SLOT_COUNT] = slots
    return index


def empty_like(index: Ints) -> Ints:
    """As large as a well-filled index: a small one would only grow again, with a pause at each doubling."""
    return new_index(0 if 8 * index[ENTRY_COUNT] < index[SLOT_COUNT] else int(index[SLOT_COUNT]) // 2)


@kernel
def index_words(slots: int) -> int:
    return 2 + slots // 8 + 2 * slots


@non_allocating_kernel
def _filter_bit(slots: int, key: int) -> int:
    return int(key & (8 * slots - 1))


@non_allocating_kernel
def _pair(index: Ints, slot: int) -> int:
    return int(2 + (index[SLOT_COUNT] >> 3) + 2 * (slot & (index[SLOT_COUNT] - 1)))


@non_allocating_kernel
def may_hold(address: int, slots: int, key: int) -> int:
    """1 or 0. It takes the index's address and slots, so that a loop can keep them in registers."""
    bit = _filter_bit(slots, key)
    return int((load_int64(address + 16 + 8 * (bit >> 6)) >> (bit & 63)) & 1)


@non_allocating_kernel
def prefetch_slot(index: Ints, key: int) -> None:
    first = address_of(index) + 8 * _pair(index, mix(key))
    prefetch(first)
    prefetch(first + 32)  # a probe often goes on for a pair or two


@non_allocating_kernel
def probe(index: Ints, key: int) -> int:
    """Where in the array the key is, or the empty pair that it would take."""
    slot = mix(key)
    at = _pair(index, slot)
    while index[at] != 0 and index[at] != key + 1:
        slot += 1
        at = _pair(index, slot)
    return at


@non_allocating_kernel
def find(index: Ints, key: int) -> int:
    """Where in the array the key's value is, or 0."""
    if not may_hold(address_of(index), index[SLOT_COUNT], key):
        return 0
    at = probe(index, key)
    return at + 1 if index[at] else 0


@non_allocating_kernel
def _put(index: Ints, key: int, value: int) -> None:
    at, bit = probe(index, key), _filter_bit(index[SLOT_COUNT], key)
    index[ENTRY_COUNT] += index[at] == 0
    index[at], index[at + 1] = key + 1, value
    index[2 + (bit >> 6)] |= 1 << (bit & 63)


@kernel
def entries(index: Ints) -> tuple[Ints, Ints]:
    keys, values = np.empty(index[ENTRY_COUNT], np.int64), np.empty(index[ENTRY_COUNT], np.int64)
    count = 0
    for at in range(_pair(index, 0), _pair(index, 0) + 2 * index[SLOT_COUNT], 2):
        if index[at]:
            keys[count], values[count] = index[at] - 1, index[at + 1]
            count += 1
    return keys, values


@kernel
def _with_room(index: Ints, more: int) -> Ints:
    if 2 * (index[ENTRY_COUNT] + more) <= index[SLOT_COUNT]:
        return index
    grown = new_index(index[ENTRY_COUNT] + more)
    for at in range(_pair(index, 0), len(index), 2):
        if index[at]:
            _put(grown, index[at] - 1, index[at + 1])
    return grown


@kernel
def put(index: Ints, key: int, value: int) -> Ints:
    """Returns the index, which is a new array when it had to grow."""
    index = _with_room(index, 1)
    _put(index, key, value)
    return index


@kernel
def put_all(index: Ints, keys: Ints, values: Ints) -> Ints:
    """As `put` for each key in turn, so the last value of a repeated key wins."""
    index = _with_room(index, len(keys))
    for i in range(len(keys)):
        if i + 8 < len(keys):
            prefetch_slot(index, keys[i + 8])
        _put(index, keys[i], values[i])
    return index

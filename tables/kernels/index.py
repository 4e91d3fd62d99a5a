"""A hash index from row keys to int64 values, in one flat array so that it can be mapped.

The array is [entries, slots, filter..., (key + 1, value)...]. The filter has 8 bits a slot: it
answers for most keys that are absent. Keys index it unhashed, so one table's bits lie together in
the processor's cache.
"""

import numpy as np

from tierserve.tables.formats import Ints
from tierserve.tables.kernels.native import (
    address_of,
    borrowing,
    kernel,
    load_int64,
    mix,
    prefetch,
    use_huge_pages,
)

_HUGE_BYTES = 4 << 20


@kernel
def new_index(entries: int) -> Ints:
    slots = 8
    while slots < 2 * entries:
        slots *= 2
    index = np.empty(index_words(slots), np.int64)
    if index.nbytes > _HUGE_BYTES:
        use_huge_pages(address_of(index), index.nbytes)
    index[:] = 0
    index[1] = slots
    return index


def empty_like(index: Ints) -> Ints:
    """As large as a well-filled index: a small one would only grow again, with a pause at each doubling."""
    return new_index(0 if 8 * index[0] < index[1] else int(index[1]) // 2)


@kernel
def index_words(slots: int) -> int:
    return 2 + slots // 8 + 2 * slots


@borrowing
def _filter_bit(slots: int, key: int) -> int:
    return int(key & (8 * slots - 1))


@borrowing
def _pair(index: Ints, slot: int) -> int:
    return int(2 + (index[1] >> 3) + 2 * (slot & (index[1] - 1)))


@borrowing
def may_hold(address: int, slots: int, key: int) -> int:
    """1 or 0. It takes the index's address and slots, so that a loop can keep them in registers."""
    bit = _filter_bit(slots, key)
    return int((load_int64(address + 16 + 8 * (bit >> 6)) >> (bit & 63)) & 1)


@borrowing
def prefetch_slot(index: Ints, key: int) -> None:
    first = address_of(index) + 8 * _pair(index, mix(key))
    prefetch(first)
    prefetch(first + 32)  # a probe often goes on for a pair or two


@borrowing
def probe(index: Ints, key: int) -> int:
    """Where in the array the key is, or the empty pair that it would take."""
    slot = mix(key)
    at = _pair(index, slot)
    while index[at] != 0 and index[at] != key + 1:
        slot += 1
        at = _pair(index, slot)
    return at


@borrowing
def find(index: Ints, key: int) -> int:
    """Where in the array the key's value is, or 0."""
    if not may_hold(address_of(index), index[1], key):
        return 0
    at = probe(index, key)
    return at + 1 if index[at] else 0


@borrowing
def _put(index: Ints, key: int, value: int) -> None:
    at, bit = probe(index, key), _filter_bit(index[1], key)
    index[0] += index[at] == 0
    index[at], index[at + 1] = key + 1, value
    index[2 + (bit >> 6)] |= 1 << (bit & 63)


@kernel
def entries(index: Ints) -> tuple[Ints, Ints]:
    keys, values = np.empty(index[0], np.int64), np.empty(index[0], np.int64)
    count = 0
    for at in range(_pair(index, 0), _pair(index, 0) + 2 * index[1], 2):
        if index[at]:
            keys[count], values[count] = index[at] - 1, index[at + 1]
            count += 1
    return keys, values


@kernel
def _with_room(index: Ints, more: int) -> Ints:
    if 2 * (index[0] + more) <= index[1]:
        return index
    grown = new_index(index[0] + more)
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

"""A key-value table's exact map from 64-bit ids to slots, which are its rows' numbers.

The map is stored as a part of its own whose rows are 8-byte cells, so the log, compaction and
rollback carry it with no code of their own. For a table of n slots:

    cell 0          the first freed slot + 1, or 0
    cell 1          the first slot never used
    next n cells    each slot's id; in a freed slot, the next freed slot + 1
    last 2n cells   a linear-probing hash table of slot + 1, with 0 for empty
"""

from tierserve.tables.formats import Ints
from tierserve.tables.kernels.index import find, put
from tierserve.tables.kernels.locate import address_of_row, file_of
from tierserve.tables.kernels.native import (
    kernel,
    load_int64,
    mix,
    non_allocating_kernel,
    prefetch,
    scale_hash,
)
from tierserve.tables.kernels.records import Layout, Record

FREED, UNUSED, OWNERS = 0, 1, 2
CELL_BYTES = 8
DELETE, FIND_OR_ADD, ASSIGN = range(3)
_AHEAD = 8


def cell_count(slots: int) -> int:
    return OWNERS + 3 * slots


@non_allocating_kernel
def _slot_count(cells: int) -> int:
    return (cells - OWNERS) // 3


@non_allocating_kernel
def _home(slots: int, key: int) -> int:
    return int(OWNERS + slots + scale_hash(mix(key), 2 * slots))


@non_allocating_kernel
def _next(slots: int, cell: int) -> int:
    return cell + 1 if cell + 1 < OWNERS + 3 * slots else OWNERS + slots


@kernel
def fill(cells: Ints, keys: Ints, owned: Ints) -> None:
    """Add ids to a map that is being exported."""
    slots = _slot_count(len(cells))
    for i in range(len(keys)):
        cell = _home(slots, keys[i])
        while cells[cell]:
            cell = _next(slots, cell)
        cells[cell], cells[OWNERS + owned[i]] = owned[i] + 1, keys[i]


@non_allocating_kernel
def find_slots(layout: Layout, part: Record, keys: Ints, found: Ints) -> None:
    """Each id's slot, or -1."""
    files, tail, delta = layout.files, layout.tail, layout.delta
    slots = _slot_count(part["rows"])
    for i in range(len(keys)):
        if i + _AHEAD < len(keys):
            ahead = _home(slots, keys[i + _AHEAD])
            prefetch(files[file_of(part, ahead)]["origin"] + ahead * CELL_BYTES)
        cell = _home(slots, keys[i])
        while True:
            slot = load_int64(address_of_row(files, tail, delta, part, cell)) - 1
            if slot < 0 or load_int64(address_of_row(files, tail, delta, part, OWNERS + slot)) == keys[i]:
                break
            cell = _next(slots, cell)
        found[i] = slot


# The writer edits a map without touching it. A draft is (layout, part, earlier, edits): the stored
# cells under two indexes of changed ones, from earlier requests of this sync and from this request.
Draft = tuple[Layout, Record, Ints, list[Ints]]


@kernel
def _get(draft: Draft, cell: int) -> int:
    layout, part, earlier, edits = draft
    for changed in (edits[0], earlier):
        at = find(changed, part["first_key"] + cell)
        if at:
            return int(changed[at])
    return int(load_int64(address_of_row(layout.files, layout.tail, layout.delta, part, cell)))


@kernel
def _set(draft: Draft, cell: int, value: int) -> None:
    _, part, _, edits = draft
    edits[0] = put(edits[0], part["first_key"] + cell, value)


@kernel
def _search(draft: Draft, key: int) -> tuple[int, int]:
    """The id's hash cell and slot, or the empty cell where it belongs and -1."""
    slots = _slot_count(draft[1]["rows"])
    cell = _home(slots, key)
    while True:
        slot = _get(draft, cell) - 1
        if slot < 0 or _get(draft, OWNERS + slot) == key:
            return cell, slot
        cell = _next(slots, cell)


@kernel
def _remove(draft: Draft, key: int, reserved: int) -> None:
    hole, slot = _search(draft, key)
    if slot < 0:
        return
    # Later entries move back into the hole, so probes never lengthen under endless deletes.
    slots = _slot_count(draft[1]["rows"])
    cell = _next(slots, hole)
    while _get(draft, cell):
        entry = _get(draft, cell)
        home = _home(slots, _get(draft, OWNERS + entry - 1))
        if (cell - home) % (2 * slots) >= (cell - hole) % (2 * slots):
            _set(draft, hole, entry)
            hole = cell
        cell = _next(slots, cell)
    _set(draft, hole, 0)
    if slot >= reserved:
        _set(draft, OWNERS + slot, _get(draft, FREED))
        _set(draft, FREED, slot + 1)


@kernel
def _find_or_add(draft: Draft, key: int) -> int:
    cell, slot = _search(draft, key)
    if slot >= 0:
        return slot
    slot = _get(draft, FREED) - 1
    if slot >= 0:
        _set(draft, FREED, _get(draft, OWNERS + slot))
    else:
        slot = _get(draft, UNUSED)
        if slot == _slot_count(draft[1]["rows"]):
            return -1
        _set(draft, UNUSED, slot + 1)
    _set(draft, cell, slot + 1)
    _set(draft, OWNERS + slot, key)
    return slot


@kernel
def _assign(draft: Draft, key: int, slot: int, reserved: int) -> None:
    if _search(draft, key)[1] == slot:
        return
    _remove(draft, key, reserved)
    former = _get(draft, OWNERS + slot)
    if _search(draft, former)[1] == slot:
        _remove(draft, former, reserved)
    _set(draft, _search(draft, key)[0], slot + 1)
    _set(draft, OWNERS + slot, key)


@kernel
def edit(
    layout: Layout, table: int, earlier: Ints, edits: Ints, op: int, keys: Ints, slots: Ints, reserved: int
) -> Ints:
    """Apply `op` to each id, and return `edits` with the cells that it changed.

    ASSIGN reads `slots`; FIND_OR_ADD fills it, with -1 where the table is full.
    """
    draft = (layout, layout.parts[layout.tables[table]["cells"]], earlier, [edits])
    for i in range(len(keys)):
        if op == DELETE:
            _remove(draft, keys[i], reserved)
        elif op == FIND_OR_ADD:
            slots[i] = _find_or_add(draft, keys[i])
        else:
            _assign(draft, keys[i], slots[i], reserved)
    return draft[3][0]

"""A key-value table's exact map from 64-bit ids to slots, which are its rows' numbers.

The map is stored as a part of its own whose rows are 8-byte cells, so the log, compaction and rollback carry
it with no code of their own. For a table of n slots:

    cell 0          the first freed slot + 1, or 0
    cell 1          the first slot never used
    next n cells    each slot's id; in a freed slot, the next freed slot + 1
    last 2n cells   a linear-probing hash table of slot + 1, with 0 for empty
"""

from typing import NamedTuple

from tierserve.tables.formats import Ints
from tierserve.tables.kernels.index import NOT_FOUND, find, put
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

# The cells at the start of a map.
FREED = 0
UNUSED = 1
OWNERS = 2  # the cell with slot 0's id

# What `edit` can do to an id.
DELETE = 0
FIND_OR_ADD = 1
ASSIGN = 2

CELL_BYTES = 8
NO_SLOT = -1  # what an empty cell gives, since cells hold slot + 1
_EMPTY = 0
_PREFETCH_AHEAD = 8


class DamagedMapError(Exception):
    """A cell holds a number that no id map can. Kernels raise this, rather than follow it out of bounds."""


def cell_count(slots: int) -> int:
    """The size of the map of a table with this many slots."""
    return OWNERS + 3 * slots


@non_allocating_kernel
def _slot_count(cells: int) -> int:
    return (cells - OWNERS) // 3


@non_allocating_kernel
def _home_cell(slots: int, key: int) -> int:
    """The cell of the hash table at which the search for an id starts."""
    return OWNERS + slots + scale_hash(mix(key), 2 * slots)


@non_allocating_kernel
def _next_cell(slots: int, cell: int) -> int:
    """The next cell of the hash table, wrapping around."""
    if cell + 1 < OWNERS + 3 * slots:
        return cell + 1
    return OWNERS + slots


@non_allocating_kernel
def _checked_slot(slots: int, slot: int) -> int:
    """A slot that a cell gave, or NO_SLOT."""
    if not NO_SLOT <= slot < slots:
        raise DamagedMapError
    return slot


@non_allocating_kernel
def _next_probe(slots: int, cell: int, first_cell: int) -> int:
    """The next cell of a walk. Half the cells are empty, so a walk that comes round would never end."""
    cell = _next_cell(slots, cell)
    if cell == first_cell:
        raise DamagedMapError
    return cell


@kernel
def fill(cells: Ints, keys: Ints, owned: Ints) -> None:
    """Add ids to a map that is being exported. `owned` has the slot of each."""
    slots = _slot_count(len(cells))
    for i in range(len(keys)):
        cell = _home_cell(slots, keys[i])
        while cells[cell] != _EMPTY:
            cell = _next_cell(slots, cell)
        cells[cell] = owned[i] + 1
        cells[OWNERS + owned[i]] = keys[i]


@non_allocating_kernel
def find_slots(layout: Layout, part: Record, keys: Ints, found: Ints) -> None:
    """Fill `found` with each id's slot, or NO_SLOT. `part` is the map's."""
    files = layout.files
    slots = _slot_count(part["rows"])
    for i in range(len(keys)):
        if i + _PREFETCH_AHEAD < len(keys):
            coming = _home_cell(slots, keys[i + _PREFETCH_AHEAD])
            prefetch(files[file_of(part, coming)]["origin"] + coming * CELL_BYTES)
        home = _home_cell(slots, keys[i])
        cell = home
        while True:
            slot = _checked_slot(slots, load_int64(address_of_row(layout, part, cell)) - 1)
            if slot < 0:
                break
            owner = load_int64(address_of_row(layout, part, OWNERS + slot))
            if owner == keys[i]:
                break
            cell = _next_probe(slots, cell, home)
        found[i] = slot


class _BaseMap(NamedTuple):
    """A map as a write request finds it. The request's own changes lie over this, in the index `edits`."""

    layout: Layout  # where the stored cells are. The writer never touches them.
    part: Record
    slots: int
    earlier: Ints  # an index of the cells that earlier requests of this sync changed


@kernel
def edit(
    layout: Layout, table: int, earlier: Ints, edits: Ints, op: int, keys: Ints, slots: Ints, reserved: int
) -> Ints:
    """Work out which cells of a table's map change when `op` is applied to each id in turn.

    Args:
        layout: Where the stored cells are. They are only read.
        table: The table's number.
        earlier: An index of the cells that earlier requests of this sync changed.
        edits: An index of the cells that this request has changed so far.
        op: DELETE, FIND_OR_ADD or ASSIGN.
        keys: The ids.
        slots: ASSIGN reads each id's slot here. FIND_OR_ADD writes it, or NO_SLOT if the table is full.
        reserved: How many of the first slots only the trainer assigns. They are never freed for other ids.

    Returns:
        `edits` with the changed cells added. It is a new array if it had to grow.
    """
    part = layout.parts[layout.tables[table]["cells"]]
    base = _BaseMap(layout, part, _slot_count(part["rows"]), earlier)
    for i in range(len(keys)):
        if op == DELETE:
            edits = _remove(base, edits, keys[i], reserved)
        elif op == FIND_OR_ADD:
            edits, slots[i] = _find_or_add(base, edits, keys[i])
        else:
            edits = _assign(base, edits, keys[i], slots[i], reserved)
    return edits


# Each kernel below that changes a cell returns `edits`, since the index is a new array if it had to grow.


@kernel
def _remove(base: _BaseMap, edits: Ints, key: int, reserved: int) -> Ints:
    hole, slot = _search(base, edits, key)
    if slot < 0:
        return edits
    # Later entries move back into the hole. Unlike tombstones, that keeps probes short under endless deletes.
    hash_cells = 2 * base.slots
    first_hole = hole
    cell = _next_cell(base.slots, hole)
    entry = _get(base, edits, cell)
    while entry != _EMPTY:
        owner = _get(base, edits, OWNERS + _checked_slot(base.slots, entry - 1))
        steps_from_home = (cell - _home_cell(base.slots, owner)) % hash_cells
        steps_from_hole = (cell - hole) % hash_cells
        if steps_from_home >= steps_from_hole:  # a search for its id passes the hole
            edits = _set(base, edits, hole, entry)
            hole = cell
        cell = _next_probe(base.slots, cell, first_hole)
        entry = _get(base, edits, cell)
    edits = _set(base, edits, hole, _EMPTY)
    if slot >= reserved:  # put the slot first on the list of freed ones
        edits = _set(base, edits, OWNERS + slot, _get(base, edits, FREED))
        edits = _set(base, edits, FREED, slot + 1)
    return edits


@kernel
def _find_or_add(base: _BaseMap, edits: Ints, key: int) -> tuple[Ints, int]:
    """Find the id's slot. A new id takes a freed slot, or else an unused one, or else gets NO_SLOT."""
    cell, slot = _search(base, edits, key)
    if slot >= 0:
        return edits, slot
    slot = _checked_slot(base.slots, _get(base, edits, FREED) - 1)
    if slot >= 0:
        next_freed = _get(base, edits, OWNERS + slot)
        edits = _set(base, edits, FREED, next_freed)
    else:
        slot = _get(base, edits, UNUSED)
        if slot == base.slots:
            return edits, NO_SLOT
        if not 0 <= slot < base.slots:
            raise DamagedMapError
        edits = _set(base, edits, UNUSED, slot + 1)
    edits = _set(base, edits, cell, slot + 1)
    edits = _set(base, edits, OWNERS + slot, key)
    return edits, slot


@kernel
def _assign(base: _BaseMap, edits: Ints, key: int, slot: int, reserved: int) -> Ints:
    """Give an id the slot that the trainer chose, and evict that slot's former owner."""
    _, present_slot = _search(base, edits, key)
    if present_slot == slot:
        return edits
    edits = _remove(base, edits, key, reserved)
    former_owner = _get(base, edits, OWNERS + slot)
    _, former_owners_slot = _search(base, edits, former_owner)
    if former_owners_slot == slot:  # else it has left already, and only its id is still in the cell
        edits = _remove(base, edits, former_owner, reserved)
    cell, _ = _search(base, edits, key)
    edits = _set(base, edits, cell, slot + 1)
    return _set(base, edits, OWNERS + slot, key)


@non_allocating_kernel
def _search(base: _BaseMap, edits: Ints, key: int) -> tuple[int, int]:
    """The id's cell in the hash table, and its slot; or the empty cell where it belongs, and NO_SLOT."""
    home = _home_cell(base.slots, key)
    cell = home
    while True:
        slot = _checked_slot(base.slots, _get(base, edits, cell) - 1)
        if slot < 0 or _get(base, edits, OWNERS + slot) == key:
            return cell, slot
        cell = _next_probe(base.slots, cell, home)


@non_allocating_kernel
def _get(base: _BaseMap, edits: Ints, cell: int) -> int:
    for changed in (edits, base.earlier):
        position = find(changed, base.part["first_key"] + cell)
        if position != NOT_FOUND:
            return int(changed[position])
    return load_int64(address_of_row(base.layout, base.part, cell))


@kernel
def _set(base: _BaseMap, edits: Ints, cell: int, value: int) -> Ints:
    return put(edits, base.part["first_key"] + cell, value)

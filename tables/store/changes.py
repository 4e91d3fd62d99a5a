"""A checked write request, and its routing: from ids to the stored rows that it replaces."""

from typing import NamedTuple

import numpy as np
import xxhash

from tierserve.common.errors import RequestError
from tierserve.tables.formats import Bytes, Ints
from tierserve.tables.kernels import idmap
from tierserve.tables.kernels.index import entries, new_index, put_all
from tierserve.tables.store.disk import Buffer
from tierserve.tables.store.view import View


class Change(NamedTuple):
    """An upsert or a delete of some ids of one table."""

    table: str
    ids: Ints
    rows: Bytes | None  # quantized; None to delete the ids
    slots: Ints | None = None  # for a managed-collision table: where the trainer has these rows


class StreamStamp(NamedTuple):
    """The version and time that a replicas' stream gave a write, which every replica logs it under."""

    version: int
    time: float


class StoredRows(NamedTuple):
    """Rows and id-map cells as the log stores them, so that they need no routing."""

    keys: Ints
    rows: Bytes  # end to end, in the keys' order


class Write(NamedTuple):
    """One request, which is applied whole or not at all.

    Attributes:
        changes: Its upserts and deletes, in the order in which they apply.
        id: The caller's name for it. A request with the same id is applied only once.
        stamp: On a replica, its version and time. Otherwise the writer chooses them.
        stored: What a replica's rollback has in place of `changes`. It must be the last write of its frame.
    """

    changes: list[Change]
    id: str | None = None
    stamp: StreamStamp | None = None
    stored: StoredRows | None = None

    @property
    def row_count(self) -> int:
        """How many rows it upserts."""
        count = 0
        for change in self.changes:
            if change.rows is not None:
                count += len(change.rows)
        return count

    def digest(self) -> int:
        """Returns a hash of the changes, which tells a retry from another write that reuses its id."""
        digest = xxhash.xxh3_64()
        for change in self.changes:
            digest.update(change.table.encode())
            for array in (change.ids, change.rows, change.slots):
                if array is None:
                    digest.update(b"-")
                else:
                    digest.update(array.data)
        return digest.intdigest()


class Router:
    """Finds the stored rows that the writes of one frame replace.

    A key-value table's id map gives each id a slot, and the map's cells are stored as rows too. The view
    has none of the frame yet, so the router keeps the cells that the frame's writes have changed so far:
    each write sees the id maps as those before it left them.
    """

    def __init__(self, view: View) -> None:
        self._view = view
        # These two are indexes from a cell's key to its new content. A refused write's cells are dropped.
        self._frame_cells = new_index(0)
        self._write_cells = new_index(0)

    def warm_up(self) -> None:
        """Has the kernels compiled before a request waits for them."""
        no_ids = np.zeros(0, np.int64)
        deletes = [Change(table.name, no_ids, None) for table in self._view.tables if table.keys]
        self.route(Write(deletes))

    def route(self, write: Write) -> tuple[list[Ints], list[Buffer]]:
        """Returns the keys and the bytes of every row and id-map cell that a write changes, in order.

        Raises:
            RequestError: A key-value table has no room for a new id.
        """
        if write.stored:
            return [write.stored.keys], [write.stored.rows]
        self._write_cells = new_index(0)
        keys: list[Ints] = []
        rows: list[Buffer] = []
        for change in write.changes:
            try:
                row_numbers = self._row_numbers(change)
            except idmap.DamagedMapError:
                raise self._view.id_map_damage() from None
            if change.rows is not None:
                first_key = self._view.layout.parts["first_key"][self._view.numbers[change.table]]
                keys.append(first_key + row_numbers)
                rows.append(change.rows)
        cell_keys, cells = entries(self._write_cells)
        self._frame_cells = put_all(self._frame_cells, cell_keys, cells)
        keys.append(cell_keys)
        rows.append(cells)
        return keys, rows

    def _row_numbers(self, change: Change) -> Ints:
        """Returns the rows of a change's ids. For a key-value table, it edits the id map to match."""
        table = self._view.table(change.table)
        if not table.keys:
            return change.ids
        slots = change.slots
        if slots is None:
            slots = np.zeros_like(change.ids)  # The kernel fills them in, with -1 where the table is full.
        self._write_cells = idmap.edit(
            self._view.layout,
            self._view.numbers[table.name],
            self._frame_cells,
            self._write_cells,
            _id_map_operation(change),
            change.ids,
            slots,
            table.reserved_rows,
        )
        has_no_slot = slots < 0
        if has_no_slot.any():
            raise RequestError(
                f"Table '{table.name}' is full: its capacity is {table.data.rows:,} rows, and id "
                f"{change.ids[has_no_slot][0]} is new. Delete some ids, or export it with a larger capacity."
            )
        return slots


def _id_map_operation(change: Change) -> int:
    if change.rows is None:
        return idmap.DELETE
    if change.slots is None:
        return idmap.FIND_OR_ADD
    return idmap.ASSIGN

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
    table: str
    ids: Ints
    rows: Bytes | None  # quantized. None: delete the ids.
    slots: Ints | None = None  # for a managed-collision table: where the trainer has these rows


class Write(NamedTuple):
    changes: list[Change]
    id: str | None = None
    stamp: tuple[int, float] | None = None  # its version and time, where a replica's stream has set them
    stored: tuple[Ints, Bytes] | None = None  # or keys and rows, routed already: a replica's rollback

    def digest(self) -> int:
        digest = xxhash.xxh3_64()
        for table, *arrays in self.changes:
            digest.update(table.encode())
            for array in arrays:
                digest.update(b"-" if array is None else array.data)
        return digest.intdigest()


class Router:
    """Routes the requests of one sync. Each sees the id maps as those before it left them."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._earlier = new_index(0)

    def warm(self) -> None:
        """Have the kernels compiled before a request waits for them."""
        none = np.zeros(0, np.int64)
        self.route(Write([Change(table.name, none, None) for table in self._view.tables if table.keys]))

    def route(self, write: Write) -> tuple[list[Ints], list[Buffer]]:
        """The keys and bytes of every row and id-map cell that the request changes, in order."""
        if write.stored:  # it must be the last of its sync
            return [write.stored[0]], [write.stored[1]]
        self._edits = new_index(0)
        keys: list[Ints] = []
        rows: list[Buffer] = []
        for change in write.changes:
            slots = self._slots(change)
            if change.rows is not None:
                keys.append(self._view.layout.parts["first_key"][self._view.numbers[change.table]] + slots)
                rows.append(change.rows)
        cells, values = entries(self._edits)
        self._earlier = put_all(self._earlier, cells, values)
        return [*keys, cells], [*rows, values]

    def _slots(self, change: Change) -> Ints:
        table = self._view.table(change.table)
        if not table.keys:
            return change.ids
        op = (
            idmap.DELETE
            if change.rows is None
            else idmap.FIND_OR_ADD
            if change.slots is None
            else idmap.ASSIGN
        )
        slots = np.zeros_like(change.ids) if change.slots is None else change.slots
        number, reserved = self._view.numbers[table.name], table.reserved_rows
        self._edits = idmap.edit(
            self._view.layout, number, self._earlier, self._edits, op, change.ids, slots, reserved
        )
        if (slots < 0).any():
            raise RequestError(
                f"Table '{table.name}' is full: its capacity is {table.data.rows:,} rows, and id "
                f"{change.ids[slots < 0][0]} is new. Delete some ids, or export it with a larger capacity."
            )
        return slots

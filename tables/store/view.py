"""A view: where every row of an export is, at one version. Lookups, reads and compaction all take one."""

from typing import NamedTuple

import numpy as np

from tierserve.common.errors import FolderError
from tierserve.tables.fallback import HASHZCH, MCH
from tierserve.tables.kernels import records
from tierserve.tables.kernels.index import new_index
from tierserve.tables.kernels.records import Layout, Records
from tierserve.tables.spec import Table, parts_of
from tierserve.tables.store.files import RowFiles
from tierserve.tables.store.state import Snapshot

_RULES = {"exact": 0, "mch": MCH, "hashzch": HASHZCH}


class View(NamedTuple):
    """The rows of a snapshot and of the log after it. Nothing that is given a view can change it.

    A follower makes a new view for each write. That view takes over the former's index of the log, since a
    copy would cost milliseconds. So use a follower's view only until the follower's next refresh.
    """

    tables: tuple[Table, ...]
    numbers: dict[str, int]  # each table's place in `tables`
    files: RowFiles
    layout: Layout  # what the kernels read
    snapshot: Snapshot
    log_version: int  # of the latest write in these rows
    time: float  # of that write
    mapped: tuple[object, ...]  # keeps alive the delta and the log that the layout points into

    def table(self, name: str) -> Table:
        return self.tables[self.numbers[name]]

    def id_map_damage(self) -> FolderError:
        """The error for an id map that a kernel found damaged, though it was whole when it was opened."""
        for file in self.files.open.values():
            if file.is_id_map:
                try:
                    file.blobs.verify(file.blob)
                except FolderError as error:
                    return error
        return FolderError("An id map is damaged. Run `tierserve doctor` on the model folder.")


def view_of(tables: tuple[Table, ...], files: RowFiles) -> View:
    """The rows as they lie in these files, with no live update."""
    numbers = {table.name: number for number, table in enumerate(tables)}
    table_records, params = _table_records(tables)
    layout = Layout(
        parts=_part_records(tables),
        tables=table_records,
        files=files.records,
        params=np.array(params, np.int64),
        tail=new_index(0),
        delta=new_index(0),
    )
    return View(tables, numbers, files, layout, Snapshot(), log_version=0, time=0.0, mapped=())


def _part_records(tables: tuple[Table, ...]) -> Records:
    parts = []
    first_key = 0
    first_file = 0
    for part in parts_of(tables):
        parts.append((first_key, part.rows, part.row_bytes, first_file, len(part.files)))
        first_key += part.rows
        first_file += len(part.files)
    return np.array(parts, records.PART)


def _table_records(tables: tuple[Table, ...]) -> tuple[Records, list[int]]:
    """Each table's record, and the parameters of their rules for unseen ids, end to end."""
    table_records = np.zeros(len(tables), records.TABLE)
    params: list[int] = []
    next_id_map = len(tables)  # id maps are the parts that follow every table's rows
    for table, record in zip(tables, table_records, strict=True):
        record["missing"] = records.MISSING[table.missing]
        if table.keys is None:
            record["cells"] = -1
            continue
        record["cells"] = next_id_map
        record["rule"] = _RULES[table.keys.rule]
        record["first_param"] = len(params)
        record["params"] = len(table.keys.params)
        next_id_map += 1
        params += table.keys.params
    return table_records, params

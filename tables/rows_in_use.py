"""Which of a table's rows a scan or a whole read sees."""

from dataclasses import dataclass

import numpy as np

from tierserve.tables.formats import Ints
from tierserve.tables.spec import Table
from tierserve.tables.store.view import View


@dataclass(frozen=True)
class RowsInUse:
    count: int  # the model sees the rows before this one. It is never less than the trained rows.
    unused: Ints  # those among them that belong to no id, in order


def rows_in_use(view: View, table: Table) -> RowsInUse:
    """A table whose ids are its row numbers uses every row."""
    return RowsInUse(table.data.rows, np.zeros(0, np.int64))

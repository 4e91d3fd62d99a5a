"""How often each row was looked up, and which rows are worth warming the SSD cache with."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from tierserve.tables.formats import Ints
from tierserve.tables.kernels.cache import OVERHEAD_BYTES
from tierserve.tables.spec import Table

MAX_HOT_ROWS = 500_000  # a worker reads them all before it takes requests


class Traffic:
    def __init__(self, looked_up: Mapping[str, Ints]) -> None:
        """For each table, the row of every lookup."""
        self._tables = {name: np.unique(rows, return_counts=True) for name, rows in looked_up.items()}

    def between(self, table: str, starts: Ints) -> Ints:
        """The lookups from each of these rows up to the next."""
        rows, counts = self._tables[table]
        return np.diff(np.append(0, counts.cumsum())[np.searchsorted(rows, starts)])

    def hot_rows(self, tables: Sequence[Table], cache_bytes: int) -> dict[str, Ints]:
        """The busiest SSD rows, busiest first, as many as the cache holds."""
        by_size = defaultdict(list)  # the cache has a region for each size of row
        for table in tables:
            if table.bytes_on("ssd"):
                by_size[table.data.row_bytes].append(table)
        on_ssd = sum(table.bytes_on("ssd") for table in tables)
        hot: dict[str, Ints] = {}
        for row_bytes, group in by_size.items():
            share = sum(table.bytes_on("ssd") for table in group) / on_ssd
            room = int(share * min(MAX_HOT_ROWS, cache_bytes / (row_bytes + OVERHEAD_BYTES)))
            rows, counts = zip(*map(self._on_ssd, group), strict=True)
            owners = np.arange(len(group)).repeat([len(each) for each in rows])
            busiest = np.argsort(-np.concatenate(counts), kind="stable")[:room]
            chosen, owners = np.concatenate(rows)[busiest], owners[busiest]
            hot |= {table.name: chosen[owners == number] for number, table in enumerate(group)}
        return {name: rows for name, rows in hot.items() if len(rows)}

    def _on_ssd(self, table: Table) -> tuple[Ints, Ints]:
        rows, counts = self._tables[table.name]
        shard = np.searchsorted([s.row_offset for s in table.shards], rows, "right") - 1
        wanted = np.array([s.device == "ssd" for s in table.shards])[shard]
        return rows[wanted], counts[wanted]

"""The planner: fill the fastest memory first, with the rows that have most lookups per byte."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from tierserve.export.placement.buckets import Tier, bucket_count, shards_of
from tierserve.export.placement.budget import Host, smallest_cache_bytes, title
from tierserve.export.placement.traffic import Traffic
from tierserve.tables.formats import Ints
from tierserve.tables.spec import Table, bucket_start

MAX_RUNS = 16  # of one table: each may become a shard, and a lookup searches shards in turn
_FINEST = 1024  # pieces of one table that are told apart
_BUCKETS_A_BUDGET = 64  # so that whole buckets leave little of a budget unused
_SMALL = 16  # a table that fits so many times in every budget is not worth cutting
_CACHE_SHARE = 4  # SSD caches get at most one part in so many of the RAM that is free for rows
_UNSEEN_LOOKUPS = 1e-3  # that each feature is taken to have. It ranks what no sample does.


class _Run(NamedTuple):
    """Neighbouring buckets that are about equally busy."""

    table: Table
    first: int
    end: int
    lookups_per_byte: float


class Planner:
    def __init__(
        self, host: Host, tables: Sequence[Table], buckets: Mapping[str, int | None], traffic: Traffic | None
    ) -> None:
        """It places the tables that have no shards, around those that have. `buckets` are as asked."""
        self._host, self._tables, self._asked, self._traffic = host, tables, buckets, traffic
        self._free = [table for table in tables if not table.shards]
        gpus = sorted(host.limits.keys() - {"cpu"}, key=lambda gpu: (gpu != host.dense_device, gpu))
        self._devices = [*gpus, "cpu", "ssd"]  # fastest first
        needs = host.needs(tables, 0)
        self._room = {device: limit - needs[device].total() for device, limit in host.limits.items()}
        self._buckets = {table.name: self._fine_buckets(table) for table in self._free}
        runs = [run for table in self._free for run in self._runs(table)]
        self._ranked = sorted(runs, key=lambda run: -run.lookups_per_byte)

    def cache_bytes(self, most: int) -> int:
        """A cache that the RAM budget can afford for every worker."""
        if "cpu" not in self._room or not any(table.bytes_on("ssd") for table in self._fill(0)):
            return most
        size = min(most, self._room["cpu"] // (self._host.workers * (_CACHE_SHARE if self._free else 1)))
        return max(
            size - size % (1 << 20 if size > 16 << 20 else 1 << 10), smallest_cache_bytes(self._tables)
        )

    def place(self, cache_bytes: int) -> list[Table]:
        """Every table, with shards. If the budgets can't hold even the least, SSD takes all that it may."""
        tables = self._fill(0)
        return self._fill(cache_bytes) if any(table.bytes_on("ssd") for table in tables) else tables

    def reasons(self, placed: Sequence[Table]) -> dict[str, str]:
        return {t.name: self._where(t) + self._share_of_traffic(t) for t in placed if t.name in self._buckets}

    def _fill(self, cache_bytes: int) -> list[Table]:
        room: dict[str, float] = dict.fromkeys(self._devices, math.inf) | self._room
        room["cpu"] -= self._host.workers * cache_bytes
        homes: dict[str, list[str]] = {name: [""] * count for name, count in self._buckets.items()}
        full = set()  # what is left of these is not worth cutting another table for
        for table, first, end, _ in self._ranked:
            buckets = self._buckets[table.name]
            for device in self._devices:
                count, cost = self._fitting(table, first, end, device, room[device])
                if device in full and count < buckets:
                    continue
                homes[table.name][first : first + count] = [device] * count
                room[device], first = room[device] - cost, first + count
                if count and first < end:
                    full.add(device)
        return [self._with_shards(t, homes[t.name]) if t.name in homes else t for t in self._tables]

    def _fitting(self, table: Table, first: int, end: int, device: str, room: float) -> tuple[int, int]:
        """How many of these buckets, from the first, fit in `room`; and what they cost."""
        buckets, rows = self._buckets[table.name], table.data.rows

        def cost(count: int) -> int:
            taken = bucket_start(first + count, buckets, rows) - bucket_start(first, buckets, rows)
            return self._host.cost(device, taken * table.data.row_bytes)

        count = bisect_right(range(1, end - first + 1), room, key=cost)
        return count, cost(count)

    def _with_shards(self, table: Table, homes: list[str]) -> Table:
        if len(set(homes)) == 1:  # fine buckets were only for cutting it
            homes = homes[:1] * self._plain_buckets(table)
        return replace(table, shards=shards_of(homes, table.data.rows))

    def _plain_buckets(self, table: Table) -> int:
        data = table.data
        return bucket_count(
            table.name, [Tier("cpu", None)], self._asked[table.name], data.rows, data.row_bytes
        )

    def _fine_buckets(self, table: Table) -> int:
        rooms = [room for room in self._room.values() if room > 0]
        if self._asked[table.name] is not None or not rooms or table.data.size * _SMALL <= min(rooms):
            return self._plain_buckets(table)
        fine = -(-table.data.size * _BUCKETS_A_BUDGET // min(rooms))
        return max(self._plain_buckets(table), min(fine, _FINEST, table.data.rows))

    def _runs(self, table: Table) -> list[_Run]:
        buckets, data = self._buckets[table.name], table.data
        edges = np.unique(np.arange(_FINEST + 1) * buckets // _FINEST)
        starts = edges * data.rows // buckets
        lookups = (
            self._traffic.between(table.name, starts) if self._traffic else np.zeros(len(edges) - 1, int)
        )
        before = np.append(0, lookups.cumsum())
        unseen = _UNSEEN_LOOKUPS * max(1, len(table.features)) / data.size
        return [
            _Run(
                table,
                int(edges[a]),
                int(edges[b]),
                (before[b] - before[a]) / ((starts[b] - starts[a]) * data.row_bytes) + unseen,
            )
            for a, b in pairwise(_changes(starts, before))
        ]

    def _where(self, table: Table) -> str:
        rows = Counter[str]()
        for shard in table.shards:
            rows[shard.device] += shard.rows
        used = [device for device in self._devices if device in rows]
        faster = " and ".join(map(title, self._devices[: self._devices.index(used[-1])]))
        if len(used) > 1:
            shares = ", ".join(f"{_percent(rows[d] / table.data.rows)} {title(d)}" for d in used)
            return f"{shares}. It is cut, since {faster} can't hold it all beside busier rows."
        if faster:
            return f"whole in {title(used[0])}, since what busier rows leave of {faster} is too small for it."
        return f"whole in {title(used[0])}, the fastest memory on offer, where it fits."

    def _share_of_traffic(self, table: Table) -> str:
        if not self._traffic:
            return ""
        starts = np.array([*(shard.row_offset for shard in table.shards), table.data.rows])
        lookups = Counter[str]()
        for shard, count in zip(table.shards, self._traffic.between(table.name, starts), strict=True):
            lookups[shard.device] += int(count)
        total = lookups.total()
        shares = [f"{_percent(lookups[d] / total)} to {title(d)}" for d in self._devices if lookups[d]]
        where = f": {', '.join(shares)}" if len(table.shards) > 1 and total else ""
        density = np.format_float_positional(1024 * total / table.data.size, 3, fractional=False, trim="-")
        return f" The sample has {total:,} lookups of it, {density} a KB{where}."


def _changes(rows: Ints, lookups: Ints) -> list[int]:
    """The places where lookups per row change by more than chance would, and both ends.

    Both arrays are running totals. The two most alike neighbours are merged, by a likelihood-ratio
    test, until all differ clearly: noise in a sample would scatter a table over many shards for nothing.
    """
    kept = np.arange(len(rows)) if lookups[-1] else np.array([0, len(rows) - 1])
    by_chance = 2 * math.log(len(rows)) + 6

    def likelihood(start: Ints, end: Ints) -> np.typing.NDArray[np.float64]:
        count = lookups[end] - lookups[start]
        return np.asarray(count * np.log(np.maximum(count, 1) / (rows[end] - rows[start])))

    while len(kept) > 2:
        left, middle, right = kept[:-2], kept[1:-1], kept[2:]
        evidence = 2 * (likelihood(left, middle) + likelihood(middle, right) - likelihood(left, right))
        if evidence.min() > by_chance and len(kept) <= MAX_RUNS + 1:
            break
        kept = np.delete(kept, evidence.argmin() + 1)
    return list(kept)


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"

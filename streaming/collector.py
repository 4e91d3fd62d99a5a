"""Read changed rows from the ranks that hold them, and make whole rows of them on rank 0."""

import time
from collections import deque
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from tierserve.common.errors import RequestError
from tierserve.streaming.discovery import TrainerShard, TrainerTable
from tierserve.streaming.ranks import Ranks
from tierserve.streaming.row_set import Ids
from tierserve.streaming.tracker import Changes

Upsert = dict[str, Any]


class ShardRows(NamedTuple):
    """What one shard holds of a table's changed rows: a run of them, and some of their columns."""

    table: int
    start: int
    first_column: int
    values: npt.NDArray[np.float32]
    owners: Ids | None


class Collection(NamedTuple):
    upserts: list[Upsert]  # on rank 0 only
    age_s: float  # of the oldest change among them


def row_bytes(dim: int) -> int:
    return 4 * dim + 16  # float32 values, an id and a slot


class Collector:
    """Making one and `collect` are collective."""

    def __init__(self, changes: list[Changes], served: dict[str, TrainerTable], ranks: Ranks) -> None:
        self._changes = changes
        self._tables = [entry.table for entry in changes]
        self._names = [[name for name in served if served[name] is table] for table in self._tables]
        self._ranks = ranks
        self._shards = _shards_to_read(self._tables, ranks)
        self._turns = deque(range(len(changes)))

    def collect(self, room_bytes: int) -> Collection | None:
        """Take about `room_bytes` of changed rows. None if no rank has any."""
        shares = self._ranks.from_all(lambda: self._take(room_bytes // self._ranks.size))
        wanted = _merged([ids for ids, _ in shares])
        if not wanted:
            return None
        shards = [(number, shard) for number, shard in self._shards if number in wanted]
        for lookup in {shard.lookup for _, shard in shards}:
            lookup.settle()
        ours = [_read(number, self._tables[number], shard, wanted[number]) for number, shard in shards]
        by_table: dict[int, list[ShardRows]] = {}
        for pieces in self._ranks.to_first(ours):
            for piece in pieces:
                by_table.setdefault(piece.table, []).append(piece)
        upserts = [
            {"table": name, **_upsert(self._tables[number], wanted[number], pieces)}
            for number, pieces in by_table.items()
            for name in self._names[number]
        ]
        return Collection(upserts, max(age_s for _, age_s in shares))

    def _take(self, room_bytes: int) -> tuple[dict[int, Ids], float]:
        """Tables take turns, so that a large backlog in one doesn't starve the others."""
        taken: dict[int, Ids] = {}
        now = oldest = time.monotonic()
        for number in list(self._turns):
            changes = self._changes[number]
            self._turns.rotate(-1)
            if changes.landed_since is None:
                continue
            oldest = min(oldest, changes.landed_since)
            size = row_bytes(changes.table.dim) * len(self._names[number])
            taken[number] = changes.take(max(1, room_bytes // size))
            room_bytes -= size * len(taken[number])
            if room_bytes < size:
                break
        return taken, now - oldest


def _shards_to_read(tables: list[TrainerTable], ranks: Ranks) -> list[tuple[int, TrainerShard]]:
    """This rank's shards, less those that a lower rank holds a copy of."""
    ours = {
        (number, shard.first_row, shard.first_column): shard
        for number, table in enumerate(tables)
        for shard in table.shards
        if len(shard.weight)
    }
    everyone = ranks.from_all(lambda: {corner: shard.lookup.fused for corner, shard in ours.items()})
    readers: dict[tuple[int, int, int], int] = {}
    for rank, corners in enumerate(everyone):
        for corner, fused in corners.items():
            if readers.setdefault(corner, rank) != rank and fused:
                raise RequestError(
                    f"Ranks {readers[corner]} and {rank} each train their own copy of table "
                    f"{tables[corner[0]].label!r} with a fused optimizer, so it has no one value to send. "
                    "Shard it with DistributedModelParallel, or name it in `ignore`."
                )
    return [(corner[0], shard) for corner, shard in ours.items() if readers[corner] == ranks.rank]


def _merged(shares: list[dict[int, Ids]]) -> dict[int, Ids]:
    """Each table's ids from all ranks, in order and without repeats."""
    merged = {}
    for number in sorted({number for share in shares for number in share}):
        # The parts are sorted runs already, which a stable sort merges in linear time.
        ids = np.sort(np.concatenate([share[number] for share in shares if number in share]), kind="stable")
        merged[number] = ids[np.diff(ids, prepend=-1) > 0]
    return merged


def _read(number: int, table: TrainerTable, shard: TrainerShard, ids: Ids) -> ShardRows:
    weight = shard.weight.detach()
    start, stop = np.searchsorted(ids, [shard.first_row, shard.first_row + len(weight)])
    local = ids[start:stop] - shard.first_row
    values = weight.index_select(0, torch.from_numpy(local).to(weight.device)).float().cpu().numpy()
    owners = table.slots.owners(local) if table.slots else None
    return ShardRows(number, int(start), shard.first_column, values, owners)


def _upsert(table: TrainerTable, ids: Ids, pieces: list[ShardRows]) -> Upsert:
    values = pieces[0].values
    if len(pieces) > 1:
        values = np.empty((len(ids), table.dim), dtype=np.float32)
        for piece in pieces:
            rows, columns = piece.values.shape
            corner = values[piece.start :, piece.first_column :]
            corner[:rows, :columns] = piece.values
    if table.slots is None:
        return {"ids": ids, "values": values}
    in_order = sorted(pieces, key=lambda piece: piece.start)
    owners = np.concatenate([piece.owners for piece in in_order if piece.owners is not None])
    return {"slots": ids, "ids": owners, "values": values}

"""A shard's host: it keeps the files that it is handed, and pools their rows with the usual kernels.

It knows nothing of the update log, and its folder is only a cache: callers hand it whatever it lacks.
"""

import time
from collections.abc import Callable, Iterable
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np

from tierserve.common.errors import FolderError, UnavailableError
from tierserve.tables.host import HostShards
from tierserve.tables.kernels.bags import Bags
from tierserve.tables.kernels.records import JOB
from tierserve.tables.lookup import Resolved
from tierserve.tables.remote.messages import Holding, Question, Share
from tierserve.tables.shard_map import ShardMap
from tierserve.tables.spec import Blob
from tierserve.tables.store.blobs import Blobs
from tierserve.tables.store.files import RowFile, RowFiles, file_places
from tierserve.tables.store.view import view_of

LEASE_S = 60  # a holding that no caller has renewed for so long is dropped, with its files
_NOTHING = Question(np.zeros(0, JOB), np.zeros(1, np.int64), np.zeros(0, np.int64), np.zeros(0, np.float32))


class _ShareTiers:
    """What the holdings of one share have in common: unchanged files, and the SSD row cache."""

    def __init__(self, share: Share) -> None:
        self.files = WeakValueDictionary[tuple[int, Blob], RowFile]()
        self.shard_map = ShardMap(share.tables, [(table.name, table.shards) for table in share.tables])
        no_files = RowFiles(share.tables, {})
        self.shards = HostShards(view_of(share.tables, no_files), share.cache_bytes)


class _OpenHolding:
    """A holding's files, as a view that has no live updates."""

    def __init__(self, holding: Holding, tiers: _ShareTiers, blobs: Blobs) -> None:
        self._tiers = tiers
        tables = holding.share.tables
        places = file_places(tables)
        files = {}
        for number, blob in holding.files.items():
            files[number] = tiers.files.get((number, blob)) or RowFile(blobs, blob, places[number])
            tiers.files[number, blob] = files[number]
        self._view = view_of(tables, RowFiles(tables, files))
        self._view.files.preload()

    def pool(self, question: Question) -> bytes:
        jobs, offsets, rows, weights = question
        # To the caller these shards are elsewhere. Here each lies in RAM or on the SSD.
        shard_map = self._tiers.shard_map
        jobs["first_shard"] = shard_map.first_shards[jobs["table"]]
        jobs["elsewhere"] = False
        resolved = Resolved(jobs, shard_map.records, rows, output_floats=int(jobs["bags"] @ jobs["dim"]))
        bags = Bags(rows, weights, offsets, spans=offsets[:0])
        return self._tiers.shards.pool(self._view, resolved, bags).tobytes()


class Holder:
    """One thread calls `pool` and `warm`, and another the rest, so that copying holds up no lookup."""

    def __init__(self, folder: Path, clock: Callable[[], float] = time.monotonic) -> None:
        self._blobs, self._clock, self._started = Blobs(folder), clock, clock()
        self._holdings: dict[str, Holding] = {}
        self._renewed: dict[str, float] = {}
        self._opened: dict[str, _OpenHolding] = {}
        self._tiers = WeakValueDictionary[Share, _ShareTiers]()
        self._swept = False
        folder.mkdir(parents=True, exist_ok=True)
        for draft in folder.glob("[0-9a-f]" * 32 + ".tmp"):  # a former actor died while writing it
            draft.unlink()

    def announce(self, holding: Holding) -> list[Blob]:
        """Keep this holding's files from now on. Returns those that it lacks."""
        self._holdings[holding.key], self._renewed[holding.key] = holding, self._clock()
        return [blob for blob in dict.fromkeys(holding.files.values()) if self.lacks(blob)]

    def lacks(self, blob: Blob) -> bool:
        try:
            self._blobs.path(blob)
        except FolderError:
            return True
        return False

    def store(self, data: bytes) -> None:
        self._blobs.put([data], "rows")

    def open(self, key: str) -> None:
        if key not in self._opened:
            holding = self._holdings[key]
            tiers = self._tiers.get(holding.share) or _ShareTiers(holding.share)
            self._tiers[holding.share] = tiers
            self._opened[key] = _OpenHolding(holding, tiers, self._blobs)

    def renew(self, keys: Iterable[str]) -> list[str]:
        """Returns those of the keys that are open. Only this drops files: with no callers, all stay."""
        now = self._clock()
        self._renewed.update((key, now) for key in keys if key in self._holdings)
        for key in [key for key, at in self._renewed.items() if now - at > LEASE_S]:
            del self._renewed[key], self._holdings[key]
            self._opened.pop(key, None)
            self._swept = False
        # After a restart, every caller gets the time to say what it needs.
        if not self._swept and self._holdings and now - self._started > LEASE_S:
            self._blobs.sweep(blob for holding in self._holdings.values() for blob in holding.files.values())
            self._swept = True
        return [key for key in keys if key in self._opened]

    def warm(self, key: str) -> None:
        """Compile the kernels now, so that no lookup waits for them."""
        self.pool(key, _NOTHING.encode())

    def pool(self, key: str, question: bytes) -> bytes:
        if not (opened := self._opened.get(key)):
            raise UnavailableError("it has yet to open its files again")
        return opened.pool(Question.decode(question))

"""A shard's host: it keeps the files that it is handed, and pools their rows with the usual kernels.

It knows nothing of the update log, and its folder is only a cache: callers hand it whatever it lacks.
"""

import time
from collections.abc import Callable, Iterable
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np

from tierserve.common.errors import FolderError, UnavailableError
from tierserve.tables.kernels.bags import Bags
from tierserve.tables.kernels.records import FILE, JOB
from tierserve.tables.lookup import HostShards, Resolved
from tierserve.tables.remote.messages import Holding, Question, Share
from tierserve.tables.spec import Blob
from tierserve.tables.store.blobs import Blobs
from tierserve.tables.store.files import RowFile, RowFiles
from tierserve.tables.store.state import Updates
from tierserve.tables.store.view import View

LEASE_S = 60  # a holding that no caller has renewed for so long is dropped, with its files
_NOTHING = Question(np.zeros(0, JOB), np.zeros(1, np.int64), np.zeros(0, np.int64), np.zeros(0, np.float32))


class _Tiers:
    """What the holdings of one share have in common: unchanged files, and the SSD row cache."""

    def __init__(self, share: Share, blobs: Blobs) -> None:
        self.view = View(share.tables, blobs, Updates(blobs.folder, ""))  # never opened: there is no log
        self.shards = HostShards(self.view, share.cache_bytes)
        self.files = WeakValueDictionary[tuple[int, Blob], RowFile]()


class _Opened:
    def __init__(self, holding: Holding, tiers: _Tiers, blobs: Blobs) -> None:
        self._tiers, self._files = tiers, RowFiles(holding.share.tables, blobs, blobs)
        records = np.zeros(len(self._files.places), FILE)
        for number, blob in holding.files.items():
            file = tiers.files.get((number, blob)) or RowFile(blobs.path(blob), *self._files.places[number])
            tiers.files[number, blob] = file
            records[number] = file.origin, file.first_row, file.fd, file.serial
            self._files.open.append(file)
        self._files.block_bytes = max(file.block_bytes for file in self._files.open)
        self._files.preload()
        self._layout = tiers.view.layout._replace(files=records)

    def pool(self, question: Question) -> bytes:
        jobs, offsets, rows, weights = question
        self._tiers.view.files, self._tiers.view.layout = self._files, self._layout
        resolved = Resolved(jobs, rows, [[int(jobs["bags"] @ jobs["dim"]), 0]])
        return self._tiers.shards.pool(resolved, Bags(rows, weights, offsets, offsets[:0])).tobytes()


class Holder:
    """One thread calls `pool` and `warm`, and another the rest, so that copying holds up no lookup."""

    def __init__(self, folder: Path, clock: Callable[[], float] = time.monotonic) -> None:
        self._blobs, self._clock, self._started = Blobs(folder), clock, clock()
        self._holdings: dict[str, Holding] = {}
        self._renewed: dict[str, float] = {}
        self._opened: dict[str, _Opened] = {}
        self._tiers = WeakValueDictionary[Share, _Tiers]()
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
            tiers = self._tiers.get(holding.share) or _Tiers(holding.share, self._blobs)
            self._tiers[holding.share] = tiers
            self._opened[key] = _Opened(holding, tiers, self._blobs)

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

"""One reader's picture of an export's rows: a snapshot, and the log after it. It takes no lock."""

import contextlib
import copy
import logging
import threading
from collections.abc import Iterator

import numpy as np

from tierserve.common.errors import FolderError
from tierserve.tables.fallback import HASHZCH, MCH
from tierserve.tables.formats import Ints
from tierserve.tables.kernels import records
from tierserve.tables.kernels.index import empty_like, index_at_start_of, new_index, put_all
from tierserve.tables.kernels.locate import row_offsets
from tierserve.tables.kernels.records import Layout
from tierserve.tables.spec import Table, parts_of
from tierserve.tables.store.blobs import Blobs
from tierserve.tables.store.files import Mapping, RowFiles
from tierserve.tables.store.log import LogReader, LogRecord
from tierserve.tables.store.state import LATEST, Head, HeadReader, Snapshot, Updates

log = logging.getLogger("tierserve")
_RULES = {"exact": 0, "mch": MCH, "hashzch": HASHZCH}


class View:
    """Empty until `open` or `open_at`."""

    snapshot: Snapshot
    log: LogReader
    records: int  # requests since the snapshot

    def __init__(self, tables: tuple[Table, ...], exported: Blobs, updates: Updates) -> None:
        self.tables, self.updates = tables, updates
        self.numbers = {table.name: number for number, table in enumerate(tables)}
        self.files = RowFiles(tables, exported, updates.blobs)
        self.layout = _fixed_layout(tables)
        self.version = 0  # rises across exports, so it can be ahead of this export's log
        self.time = 0.0  # of the latest write
        self.head = Head()
        self._heads = HeadReader(updates.state)
        self._mapped: list[object] = []  # all that the layout points into
        self._successor: _Successor | None = None
        self._settled: Head | None = None  # the head, while it leaves nothing more to do

    def table(self, name: str) -> Table:
        return self.tables[self.numbers[name]]

    def open(self) -> "View":
        """Recover the latest version. Only the log knows it: the head may be stale after a power cut."""
        head = self._heads.read()
        self._load_latest(LATEST, first=True)
        if head.export == self.updates.export and self.log.version < head.logged:
            if self.log.version < head.before:
                raise self.log.damage()
            log.warning(
                "The last frame of %s is torn or damaged, so version %d is dropped.",
                self.log.path,
                head.logged,
            )
        self._index(np.zeros(0, np.int64), 0)  # so that the first write doesn't wait for the compiler
        self.head = self._settled = head
        self.version = max(self.log.version, head.version, self.updates.version_elsewhere())
        return self

    def past(self, snapshots: list[Snapshot], version: int) -> "View":
        """Another view, of a version between the first of these snapshots and the log's end."""
        base = [snapshot for snapshot in snapshots if snapshot.version <= version][-1]
        # A version may be another export's. Then the rows are as this export's log left them before it.
        ends = [s.undoes for s in snapshots if s.version > version and s.undoes is not None]
        return View(self.tables, self.files.exported, self.updates).open_at(base, min([version, *ends]))

    def open_at(self, snapshot: Snapshot, version: int) -> "View":
        """A past version, which the log after `snapshot` must reach."""
        self._load(snapshot)
        for record in self.log.read(LATEST):
            if record.stamp.version > version:
                break
            self._add(record)
        else:
            if self.log.version < version:
                raise self.log.damage()
        return self

    def refresh(self, wait: bool = True) -> list[Ints] | None:
        """Catch up with the writer. Returns the keys of the rows that changed, or None for any.

        Compaction changes no row. So without `wait`, its snapshot loads in the background, for a later call.
        """
        head = self._heads.read()
        if head is self._settled:
            return []
        self._settled = None
        changed: list[Ints] | None = [record.keys.copy() for record in self._follow(head.version)]
        reached, mine = self.log.version, head.export == self.updates.export

        def must_wait() -> bool:
            return wait or not mine or self.log.version < head.logged

        if self._successor and (must_wait() or not self._successor.is_alive()):
            self._give_way(self._successor, head.version)
        may_be_old = not mine or head.snapshot != self.snapshot.version or self.log.version < head.logged
        if may_be_old and not self._successor and self.updates.snapshots()[-1] != self.snapshot:
            if must_wait():
                self._load_latest(head.version)
            else:
                self._successor = _Successor(self, head.version)
        if self.log.version != reached:
            changed = None
        if mine and self.log.version < head.logged:
            raise self.log.damage()
        self.head = head
        # Another export's writes are not in these rows, so its versions are not claimed.
        self.version = max(self.version, self.log.version, head.version if mine else 0)
        self._settled = None if self._successor else head
        return changed

    def _give_way(self, successor: "_Successor", limit: int) -> None:
        successor.join()
        if new := successor.loaded:
            new._read_to(limit)  # first, so that an error leaves this view whole
            # No call comes between these, so neither can Ctrl-C.
            former, self._mapped, self._successor = self._mapped, new._mapped, None
            self.files, self.layout, self.log = new.files, new.layout, new.log
            self.snapshot, self.time, self.records = new.snapshot, new.time, new.records
            _unmap(former)
        else:
            self._load_latest(limit)
            self._successor = None

    def _load_latest(self, limit: int, first: bool = False) -> None:
        while True:
            snapshot = self.updates.snapshots()[-1]
            try:
                if first and snapshot.delta:
                    self.updates.blobs.verify(snapshot.delta)
                self._load(snapshot)
                self._read_to(limit)
                if first:
                    self.log.check_end()
            except (FolderError, FileNotFoundError):
                if self.updates.snapshots()[-1] == snapshot:
                    raise
            if self.updates.snapshots()[-1] == snapshot:  # else compaction may have removed files meanwhile
                return

    def _load(self, snapshot: Snapshot) -> None:
        mapping, delta = None, new_index(0)
        if snapshot.delta:
            mapping = Mapping(self.updates.blobs.path(snapshot.delta), snapshot.delta.size)
            delta = index_at_start_of(mapping.bytes()[: snapshot.delta.size])
        files = self.files.use(snapshot.rewritten)
        self.layout = self.layout._replace(files=files, tail=empty_like(self.layout.tail), delta=delta)
        self.snapshot, self.time, self.records = snapshot, snapshot.time, 0
        self.log = LogReader(self.updates.folder, snapshot.version)
        former, self._mapped = self._mapped, [self.files.open, mapping, self.log]
        _unmap(former)

    def _follow(self, limit: int) -> Iterator[LogRecord]:
        for record in self.log.read(limit):
            self._add(record)
            yield record

    def _read_to(self, limit: int) -> None:
        for _ in self._follow(limit):
            pass

    def _add(self, record: LogRecord) -> None:
        self._index(record.keys, record.rows_address)
        self.time, self.records = record.stamp.time, self.records + 1

    def _index(self, keys: Ints, rows_address: int) -> None:
        addresses = rows_address + row_offsets(self.layout.parts, keys)
        self.layout = self.layout._replace(tail=put_all(self.layout.tail, keys, addresses))


class _Successor(threading.Thread):
    """Loads the latest snapshot into a copy of a view, which stays in use meanwhile."""

    def __init__(self, view: View, limit: int) -> None:
        super().__init__(name="tierserve-load", daemon=True)
        self.loaded: View | None = None
        self._copy, self._limit = copy.copy(view), limit
        self._copy.files, self._copy._mapped = copy.copy(view.files), []
        self.start()

    def run(self) -> None:
        with contextlib.suppress(Exception):  # the view then tries for itself, and its caller gets the error
            self._copy._load_latest(self._limit)
            self.loaded = self._copy


def _unmap(mapped: list[object]) -> None:
    if mapped:  # the last to unmap a removed file may wait while the kernel frees it
        threading.Thread(target=mapped.clear, name="tierserve-unmap", daemon=True).start()


def _fixed_layout(tables: tuple[Table, ...]) -> Layout:
    """All that no write changes."""
    parts, key, file = [], 0, 0
    for part in parts_of(tables):
        parts.append((key, part.rows, part.row_bytes, file, len(part.files)))
        key, file = key + part.rows, file + len(part.files)
    entries, cells = [], iter(range(len(tables), len(parts)))
    shards: list[tuple[int, int]] = []
    params: list[int] = []
    for table in tables:
        keys = table.keys
        rule = (_RULES[keys.rule], len(params), len(keys.params)) if keys else (0, 0, 0)
        elsewhere = any(shard.device not in records.TIERS for shard in table.shards)
        entries.append(
            (len(shards), elsewhere, next(cells) if keys else -1, records.MISSING[table.missing], *rule)
        )
        shards += [
            (s.row_offset + s.rows, records.TIERS.get(s.device, records.ELSEWHERE)) for s in table.shards
        ]
        params += keys.params if keys else ()
    return Layout(
        np.array(parts, records.PART),
        np.array(entries, records.TABLE),
        np.array(shards, records.SHARD),
        np.zeros(0, records.FILE),
        np.array(params, np.int64),
        new_index(0),
        new_index(0),
    )

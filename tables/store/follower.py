"""Follow the writer: keep a view of an export's latest rows, without taking a lock."""

import contextlib
import logging
import threading

from tierserve.common.errors import FolderError
from tierserve.tables.formats import Ints
from tierserve.tables.store.log import LogReader
from tierserve.tables.store.replay import LogReplay, RowStore
from tierserve.tables.store.state import LATEST, Head, HeadReader
from tierserve.tables.store.view import View

logger = logging.getLogger("tierserve")


class LogFollower:
    """The only thing that moves a reader from one version to the next. One thread calls it at a time."""

    def __init__(self, store: RowStore, preload: bool = False) -> None:
        """Recover the latest version. With `preload`, each snapshot's RAM shards are brought into memory."""
        self.store = store
        self._preload = preload
        self._heads = HeadReader(store.updates.state)
        self._loader: _SnapshotLoader | None = None

        # Only the log knows the latest version, since the head may be stale after a power cut.
        self.head = self._heads.read()
        self._replay = _load_latest(store, LATEST, None, preload)
        self._check_for_lost_writes()
        self._replay.compile_kernels()

        self._settled: Head | None = self.head  # the head, for as long as it leaves nothing more to do
        # The version that answers carry. It rises across exports, so it can be ahead of this export's log.
        self.version = max(self.log.version, self.head.version, store.updates.version_elsewhere())

    @property
    def view(self) -> View:
        """The rows as of the latest refresh. It may be used until the next one."""
        return self._replay.view

    @property
    def log(self) -> LogReader:
        return self._replay.log

    @property
    def requests_since_snapshot(self) -> int:
        return self._replay.requests

    @property
    def misses_writes(self) -> bool:
        """Whether the latest acknowledged write went to another export, and so is not in these rows."""
        return self.head.version > self.version

    def skip_to(self, version: int) -> None:
        """Take on the version of a write to another export, so that the version callers see never falls."""
        self.version = max(self.version, version)

    def refresh(self, wait: bool = True) -> list[Ints] | None:
        """Catch up with the writer. Returns the keys of the rows that changed, or None if any may have.

        Compaction changes no row. So without `wait`, its snapshot loads in the background, for a later call.
        """
        head = self._heads.read()
        if head is self._settled:
            return []
        self._settled = None

        changed = [record.keys.copy() for record in self._replay.follow(head.version)]
        followed_to = self.log.version
        self._follow_snapshots(head, wait)
        if self._lacks_frames(head):
            raise self.log.damage()

        self.head = head
        self.version = max(self.version, self.log.version)
        if self._is_ours(head):  # another export's writes are not in these rows, so neither are its versions
            self.version = max(self.version, head.version)
        if self._loader is None:
            self._settled = head
        if self.log.version != followed_to:
            return None
        return changed

    def _follow_snapshots(self, head: Head, wait: bool) -> None:
        """Move to the latest snapshot: now if the rows depend on it, and else once it has loaded."""
        if self._loader and (wait or self._needs_snapshot(head) or not self._loader.is_alive()):
            self._take_over(self._loader, head.version)
        if self._loader or not self._has_newer_snapshot(head):
            return
        if wait or self._needs_snapshot(head):
            self._switch_to(_load_latest(self.store, head.version, self.view, self._preload))
        else:
            self._loader = _SnapshotLoader(self.store, head.version, self.view, self._preload)

    def _is_ours(self, head: Head) -> bool:
        return head.export == self.store.updates.export

    def _lacks_frames(self, head: Head) -> bool:
        return self._is_ours(head) and self.log.version < head.logged

    def _needs_snapshot(self, head: Head) -> bool:
        """Whether the log alone may not give the latest rows, as after a rollback."""
        return not self._is_ours(head) or self._lacks_frames(head)

    def _has_newer_snapshot(self, head: Head) -> bool:
        if head.snapshot == self.view.snapshot.version and not self._needs_snapshot(head):
            return False  # which spares each write a read of the catalog
        return self.store.updates.snapshots()[-1] != self.view.snapshot

    def _take_over(self, loader: "_SnapshotLoader", limit: int) -> None:
        loader.join()
        replay = loader.replay
        if replay is None:  # it failed, so try here, where the caller gets the error
            replay = _load_latest(self.store, limit, self.view, self._preload)
        replay.read_to(limit)  # before the switch, so that an error leaves the present view whole
        self._switch_to(replay)

    def _switch_to(self, replay: LogReplay) -> None:
        former = [self._replay]
        # No call comes between these two, so neither can Ctrl-C.
        self._replay = replay
        self._loader = None
        # The last to unmap a removed file may have to wait while the kernel frees it.
        threading.Thread(target=former.clear, name="tierserve-unmap", daemon=True).start()

    def _check_for_lost_writes(self) -> None:
        """A crash can tear the last frame only. If the head shows that more is gone, the log is damaged."""
        if not self._lacks_frames(self.head):
            return
        if self.log.version < self.head.before:
            raise self.log.damage()
        logger.warning(
            "The last frame of %s is torn or damaged, so version %d is dropped.",
            self.log.path,
            self.head.logged,
        )


class _SnapshotLoader(threading.Thread):
    """Loads the latest snapshot while the follower's present view stays in use."""

    def __init__(self, store: RowStore, limit: int, former: View, preload: bool) -> None:
        # A thread lets go of its arguments when it ends, so it doesn't keep the former files mapped.
        arguments = (store, limit, former, preload)
        super().__init__(target=self._load, args=arguments, name="tierserve-load", daemon=True)
        self.replay: LogReplay | None = None
        self.start()

    def _load(self, store: RowStore, limit: int, former: View, preload: bool) -> None:
        with contextlib.suppress(Exception):  # the follower then tries for itself
            self.replay = _load_latest(store, limit, former, preload)


def _load_latest(store: RowStore, limit: int, former: View | None, preload: bool) -> LogReplay:
    """The latest snapshot, and its log up to `limit`. With no `former` view, both are checked too."""
    updates = store.updates
    while True:
        snapshot = updates.snapshots()[-1]
        try:
            if former is None and snapshot.delta:
                updates.blobs.verify(snapshot.delta)
            replay = LogReplay(store, snapshot, former)
            replay.read_to(limit)
            if former is None:
                replay.log.check_end()
        except (FolderError, FileNotFoundError):
            if updates.snapshots()[-1] == snapshot:
                raise
            continue  # compaction removed its files meanwhile
        if updates.snapshots()[-1] == snapshot:
            if preload:
                replay.view.files.preload()
            return replay

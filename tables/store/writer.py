"""The one writer of an export's log: append, sync, and only then publish the version."""

import contextlib
import logging
import os
import struct
import threading
import time
from collections import OrderedDict

import xxhash

from tierserve.common.errors import ConflictError, RequestError, TierserveError, UnavailableError, shown
from tierserve.tables.store.changes import Router, Write
from tierserve.tables.store.compaction import Policy, retained, write_rows
from tierserve.tables.store.follower import LogFollower
from tierserve.tables.store.log import NO_ID, LogReader, LogWriter, Stamp, encode_record
from tierserve.tables.store.replay import RowStore, past_view
from tierserve.tables.store.state import LATEST, Head, Snapshot
from tierserve.tables.store.trash import Trash
from tierserve.tables.store.view import View

log = logging.getLogger("tierserve")
REMEMBERED_REQUESTS = 100_000
_REQUEST = struct.Struct("<16sQQ")  # id's hash, version, digest
_MAX_PRESSURE = 4  # writes wait for compaction once the tail is this many times overdue


class Writer:
    """The caller holds the state's lock, and makes one call at a time. Compaction has its own thread."""

    def __init__(self, store: RowStore, policy: Policy) -> None:
        self._updates, self._disk, self._policy = store.updates, store.updates.disk, policy
        self._disk.make_folder(self._updates.blobs.folder)
        self._disk.make_folder(self._updates.folder)  # its name may be unsynced, if a writer was killed here
        self._disk.make_folder(self._updates.folder.parent)
        self.follower = follower = LogFollower(store)
        self._snapshots = self._updates.snapshots()
        self._updates.publish(self._snapshots)  # likewise
        for path in self._updates.unneeded(self._snapshots):
            self._disk.remove(path)
        self._trash = Trash(self._disk)
        self._log = LogWriter(self._updates.folder, follower.log, self._disk)
        self._requests = self._recall_requests()
        Router(self.view).warm()
        self._compactor: threading.Thread | None = None
        self._compaction_error: Exception | None = None
        self._publishing = threading.Lock()
        self._head = Head(
            follower.version, self._updates.export, follower.log.version, 0, self.view.snapshot.version
        )
        self._head_fd = self._disk.open(self._updates.state / "head")
        self._publish(before=follower.log.version)

    @property
    def view(self) -> View:
        """The rows after the latest commit."""
        return self.follower.view

    def commit(self, writes: list[Write]) -> list[int | TierserveError]:
        """Apply each request whole or not at all, with one sync for them all. Returns their versions."""
        self._make_room()
        router, records = Router(self.view), []
        results: list[int | TierserveError] = []
        requests: dict[bytes, tuple[int, int]] = {}
        version = self._head.version
        for write in writes:
            request = (
                NO_ID if write.id is None else xxhash.xxh3_128_digest(write.id.encode(errors="surrogatepass"))
            )
            digest = 0 if write.id is None else write.digest()
            proposed, written_at = write.stamp or (version + 1, time.time())
            earlier = requests.get(request) or self._requests.get(request)
            try:
                # By version, so that the outcome doesn't depend on batching or restarts.
                if earlier and proposed - earlier[0] <= REMEMBERED_REQUESTS:
                    results.append(_repeated(write, digest, *earlier))
                    continue
                routed = router.route(write)
            except RequestError as error:
                results.append(error)
                continue
            version = proposed
            records.append(encode_record(Stamp(version, written_at, request, digest), *routed))
            results.append(version)
            if write.id is not None:
                requests[request] = version, digest
        if records:
            before = self._log.version
            self._log.append(records, version)
            self._remember(requests)
            self._publish(version=version, logged=version, before=before)
            self.follower.refresh(wait=False)
        return results

    def restorable(self, to: int) -> list[Snapshot]:
        """The snapshots, once no compaction is changing them. Raises unless they reach this version."""
        self._log.check()
        self.wait()
        oldest, now = self._snapshots[0].version, self._head.version
        if not oldest <= to <= now:
            raise RequestError(
                f"Can't roll back to version {to}: the versions kept are {oldest} to {now}. "
                "A larger --rollback-window keeps more."
            )
        return self._snapshots

    def rollback(self, to: int) -> int:
        """Make the rows of an earlier version the next version."""
        self.restorable(to)
        now = self._head.version
        try:
            self._snapshot(
                to, Snapshot(now + 1, time.time(), undoes=self._log.version), self._packed_requests()
            )
        except OSError as error:
            raise UnavailableError(f"Can't roll back: {error}. Free some space or check the disk.") from None
        self._log.start_segment(now + 1)
        self._publish(version=now + 1, logged=now + 1, before=now + 1, snapshot=now + 1)
        self.follower.refresh()
        self._sweep()
        return now + 1

    def compact(self) -> None:
        """Start a compaction in the background, unless one is running or there is nothing to do."""
        if self._compacting or self._log.version == self._snapshots[-1].version:
            return
        self._log.check()
        self._log.start_segment(self._log.version)
        arguments = Snapshot(self._log.version, self.view.time), self._packed_requests()
        self._compactor = threading.Thread(target=self._compact, args=arguments, name="tierserve-compact")
        self._compactor.start()

    def wait(self) -> None:
        """Until no compaction is running."""
        if self._compactor:
            self._compactor.join()
        self.follower.refresh()

    def close(self) -> None:
        if self._compactor:
            self._compactor.join()
        self._trash.close()
        self._log.close()
        os.close(self._head_fd)

    @property
    def _compacting(self) -> bool:
        return self._compactor is not None and self._compactor.is_alive()

    def _make_room(self) -> None:
        self.follower.refresh(wait=False)
        if self._policy.pressure(self.follower) >= _MAX_PRESSURE:
            self.wait()
        if self.view.snapshot.version < self._snapshots[-1].version:
            return  # the tail is shorter than the view knows
        if self._policy.pressure(self.follower) >= (_MAX_PRESSURE if self._compaction_error else 1):
            self.compact()
        if self._policy.pressure(self.follower) >= _MAX_PRESSURE:
            self.wait()
            if self._compaction_error:
                raise UnavailableError(
                    f"Writes are refused, since the log can't be compacted: {self._compaction_error}"
                )

    def _compact(self, snapshot: Snapshot, requests: bytes) -> None:
        with contextlib.suppress(OSError):  # on Linux this lowers one thread: predictions get the cores first
            os.nice(10)
        try:
            self._snapshot(snapshot.version, snapshot, requests)
            self._publish(snapshot=snapshot.version)
            self._compaction_error = None
        except (OSError, TierserveError) as error:
            self._compaction_error = error
            log.warning("Compaction failed, and will be tried again: %s", error)
        self._sweep()

    def _snapshot(self, rows_of: int, new: Snapshot, requests: bytes) -> None:
        """Publish the rows of version `rows_of` as the snapshot `new`."""
        past = past_view(self.follower.store, self._snapshots, min(rows_of, self._log.version))
        rewritten, delta = write_rows(past, self._updates.blobs, self._policy)
        ids = self._updates.blobs.put([requests], "ids") if requests else None
        new = Snapshot(new.version, new.time, rewritten, delta, ids, new.undoes)
        snapshots = retained([*self._snapshots, new], self._updates, self._policy)
        try:
            self._updates.publish(snapshots)
        except OSError as error:
            if self._updates.snapshots() == snapshots:  # renamed but not synced: either may survive a crash
                self._log.fail(error)
            raise
        self._snapshots = snapshots

    def _sweep(self) -> None:
        with contextlib.suppress(OSError, UnavailableError):  # the next sweep will do
            self._log.check()
            for path in self._updates.unneeded(self._snapshots):
                self._trash.remove(path)

    def _publish(self, **fields: int) -> None:
        with self._publishing:
            self._head = self._head._replace(**fields)  # type: ignore[arg-type]
            try:
                self._disk.write(self._head_fd, 0, self._head.encode())
            except OSError as error:
                self._log.fail(error)
                self._log.check()

    def _remember(self, requests: dict[bytes, tuple[int, int]]) -> None:
        for request, outcome in requests.items():
            self._requests[request] = outcome
            self._requests.move_to_end(request)
        while len(self._requests) > REMEMBERED_REQUESTS:
            self._requests.popitem(last=False)

    def _packed_requests(self) -> bytes:
        return b"".join(_REQUEST.pack(request, *rest) for request, rest in self._requests.items())

    def _recall_requests(self) -> OrderedDict[bytes, tuple[int, int]]:
        snapshot = self.view.snapshot
        packed = self._updates.blobs.read(snapshot.requests) if snapshot.requests else b""
        requests = OrderedDict(
            (request, (version, digest)) for request, version, digest in _REQUEST.iter_unpack(packed)
        )
        for stamp, _, _ in LogReader(self._updates.folder, snapshot.version).read(LATEST):
            if stamp.request != NO_ID:
                requests[stamp.request] = stamp.version, stamp.digest
                requests.move_to_end(stamp.request)
        return requests


def _repeated(write: Write, digest: int, version: int, earlier_digest: int) -> int:
    if digest != earlier_digest:
        raise ConflictError(
            f"The id {shown(write.id)} was used for a different write (version {version}). Give each its own."
        )
    return version

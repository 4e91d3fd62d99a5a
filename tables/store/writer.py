"""The one writer of an export's log: it appends, syncs, and only then publishes the version."""

import contextlib
import logging
import os
import threading
import time
from dataclasses import dataclass, field

import msgspec

from tierserve.common.errors import ConflictError, RequestError, TierserveError, UnavailableError, shown
from tierserve.tables.store.changes import Router, Write
from tierserve.tables.store.compaction import Policy, snapshots_to_keep, write_rows
from tierserve.tables.store.follower import LogFollower
from tierserve.tables.store.log import NO_ID, LogReader, LogWriter, Stamp, encode_record
from tierserve.tables.store.replay import RowStore, past_view
from tierserve.tables.store.request_ids import AppliedRequest, RequestMemory, hash_request_id
from tierserve.tables.store.state import LATEST, Head, Snapshot
from tierserve.tables.store.trash import Trash
from tierserve.tables.store.view import View

logger = logging.getLogger("tierserve")
_MAX_PRESSURE = 4  # Writes wait for compaction once the tail is this many times as long as its limit.

WriteResult = int | TierserveError  # A write's version, or the error that says why it has none.


@dataclass
class _PreparedFrame:
    """The writes of one sync, ready to be appended to the log."""

    version: int  # of the last record, or the version before the frame while it has none
    results: list[WriteResult] = field(default_factory=list)  # one for each write, logged or not
    records: list[bytes] = field(default_factory=list)
    requests: dict[bytes, AppliedRequest] = field(default_factory=dict)  # those with an id, by its hash


class Writer:
    """Commits writes to one export's log, rolls it back, and compacts it in a thread of its own.

    The caller holds the state's lock, and makes one call at a time. The constructor recovers from whatever a
    crash or a power cut has left.

    Attributes:
        follower: It reads the log back as any worker does, and so has the latest version and rows.
    """

    def __init__(self, store: RowStore, policy: Policy) -> None:
        self._policy = policy
        self._updates = store.updates
        self._disk = store.updates.disk

        # A writer that was killed may have made these folders or the catalog, and not synced their names.
        self._disk.make_folder(self._updates.blobs.folder)
        self._disk.make_folder(self._updates.folder)
        self._disk.make_folder(self._updates.folder.parent)
        self.follower = LogFollower(store)
        self._snapshots = self._updates.snapshots()
        self._updates.publish(self._snapshots)
        for path in self._updates.unneeded(self._snapshots):
            self._disk.remove(path)

        self._trash = Trash(self._disk)
        self._log = LogWriter(self._updates.folder, self.follower.log, self._disk)
        self._requests = self._recall_requests()
        Router(self.view).warm_up()
        self._compactor: threading.Thread | None = None
        self._compaction_error: Exception | None = None

        self._publishing = threading.Lock()  # Compaction's thread publishes the head too.
        self._head = Head(
            version=self.follower.version,
            export=self._updates.export,
            logged=self._log.version,
            snapshot=self.view.snapshot.version,
        )
        self._head_fd = self._disk.open(self._updates.state / "head")
        self._publish_head(before=self._log.version)

    @property
    def view(self) -> View:
        """The rows after the latest commit. Use it only until the writer's next call."""
        return self.follower.view

    def commit(self, writes: list[Write]) -> list[WriteResult]:
        """Logs writes as one frame, with one sync for them all. Each is applied whole or not at all.

        Returns:
            For each write, its version or the RequestError that refused it. A retry gets the version that
            its id got before.

        Raises:
            UnavailableError: The log can't be written, synced or compacted.
        """
        self._make_room()
        frame = self._prepare_frame(writes)
        if not frame.records:
            return frame.results
        version_before = self._log.version
        self._log.append(frame.records, frame.version)  # It returns once the frame is durable.
        for id_hash, request in frame.requests.items():
            self._requests.add(id_hash, request)
        self._requests.forget_oldest()
        self._publish_head(version=frame.version, logged=frame.version, before=version_before)
        self.follower.refresh(wait=False)
        return frame.results

    def _prepare_frame(self, writes: list[Write]) -> _PreparedFrame:
        frame = _PreparedFrame(self._head.version)
        router = Router(self.view)
        for write in writes:
            try:
                frame.results.append(self._add_to_frame(frame, router, write))
            except RequestError as error:
                frame.results.append(error)
        return frame

    def _add_to_frame(self, frame: _PreparedFrame, router: Router, write: Write) -> int:
        """Adds a write's record to the frame, unless it is a retry. Returns the write's version."""
        if write.stamp is None:
            version = frame.version + 1
            written_at = time.time()
        else:
            version = write.stamp.version
            written_at = write.stamp.time

        id_hash = hash_request_id(write.id)
        digest = 0
        if write.id is not None:
            digest = write.digest()
            earlier = frame.requests.get(id_hash) or self._requests.get(id_hash)
            if earlier is not None and earlier.is_remembered_at(version):
                if earlier.digest != digest:
                    raise ConflictError(
                        f"The id {shown(write.id)} was used for a different write "
                        f"(version {earlier.version}). Give each its own."
                    )
                return earlier.version

        keys, rows = router.route(write)
        frame.records.append(encode_record(Stamp(version, written_at, id_hash, digest), keys, rows))
        frame.version = version
        if write.id is not None:
            frame.requests[id_hash] = AppliedRequest(version, digest)
        return version

    def snapshots_reaching(self, version: int) -> list[Snapshot]:
        """Returns the snapshots from which a version can be restored, once no compaction is changing them.

        Raises:
            RequestError: That version is not kept.
            UnavailableError: An earlier sync failed.
        """
        self._log.check()
        self.wait()
        oldest = self._snapshots[0].version
        latest = self._head.version
        if not oldest <= version <= latest:
            raise RequestError(
                f"Can't roll back to version {version}: the versions kept are {oldest} to {latest}. "
                "A larger --rollback-window keeps more."
            )
        return self._snapshots

    def rollback(self, to: int) -> int:
        """Publishes the rows of an earlier version as a snapshot with the next version, and returns that.

        Raises:
            RequestError: That version is not kept.
            UnavailableError: The snapshot can't be written.
        """
        self.snapshots_reaching(to)
        version = self._head.version + 1
        snapshot = Snapshot(version, time.time(), undoes=self._log.version)
        try:
            self._store_snapshot(snapshot, rows_of=to, packed_requests=self._requests.pack())
        except OSError as error:
            raise UnavailableError(f"Can't roll back: {error}. Free some space or check the disk.") from None
        self._log.start_segment(version)
        self._publish_head(version=version, logged=version, before=version, snapshot=version)
        self.follower.refresh()
        self._remove_unneeded_files()
        return version

    def compact(self) -> None:
        """Starts a compaction in the background, unless one is running or there is nothing to compact."""
        is_running = self._compactor is not None and self._compactor.is_alive()
        if is_running or self._log.version == self._snapshots[-1].version:
            return
        self._log.check()
        self._log.start_segment(self._log.version)
        # The thread gets both as they are at this version, since writes go on while it runs.
        snapshot = Snapshot(self._log.version, self.view.time)
        packed_requests = self._requests.pack()
        self._compactor = threading.Thread(
            target=self._run_compaction, args=(snapshot, packed_requests), name="tierserve-compact"
        )
        self._compactor.start()

    def wait(self) -> None:
        """Waits until no compaction is running, and until the view has the latest snapshot."""
        if self._compactor is not None:
            self._compactor.join()
        self.follower.refresh()

    def close(self) -> None:
        """Waits for any compaction to end, and closes the files. The caller then frees the state's lock."""
        if self._compactor is not None:
            self._compactor.join()
        self._trash.close()
        self._log.close()
        os.close(self._head_fd)

    def _make_room(self) -> None:
        """Starts a compaction if one is due, and holds up the write if the tail has grown far too long."""
        self.follower.refresh(wait=False)
        if self._policy.pressure(self.follower) >= _MAX_PRESSURE:
            self.wait()
        if self.view.snapshot.version < self._snapshots[-1].version:
            return  # The follower is still loading the latest snapshot, so the tail is shorter than it shows.
        due_at_pressure = 1
        if self._compaction_error is not None:  # Trying again at every write would only fail again.
            due_at_pressure = _MAX_PRESSURE
        if self._policy.pressure(self.follower) >= due_at_pressure:
            self.compact()
        if self._policy.pressure(self.follower) >= _MAX_PRESSURE:
            self.wait()
            if self._compaction_error is not None:
                raise UnavailableError(
                    f"Writes are refused, since the log can't be compacted: {self._compaction_error}"
                )

    def _run_compaction(self, snapshot: Snapshot, packed_requests: bytes) -> None:
        with contextlib.suppress(OSError):
            os.nice(10)  # On Linux this lowers only this thread, so predictions get the cores first.
        try:
            self._store_snapshot(snapshot, rows_of=snapshot.version, packed_requests=packed_requests)
            self._publish_head(snapshot=snapshot.version)
            self._compaction_error = None
        except (OSError, TierserveError) as error:
            self._compaction_error = error
            logger.warning("Compaction failed, and will be tried again: %s", error)
        self._remove_unneeded_files()

    def _store_snapshot(self, snapshot: Snapshot, rows_of: int, packed_requests: bytes) -> None:
        """Writes a snapshot's files, and adds it to the catalog.

        Args:
            snapshot: The new snapshot, without its files.
            rows_of: The version whose rows it holds: its own, or an earlier one for a rollback.
            packed_requests: The request ids that it remembers.
        """
        past = past_view(self.follower.store, self._snapshots, min(rows_of, self._log.version))
        rewritten, delta = write_rows(past, self._updates.blobs, self._policy)
        requests = None
        if packed_requests:
            requests = self._updates.blobs.put([packed_requests], "ids")
        snapshot = msgspec.structs.replace(snapshot, rewritten=rewritten, delta=delta, requests=requests)
        snapshots = snapshots_to_keep([*self._snapshots, snapshot], self._updates, self._policy)
        try:
            self._updates.publish(snapshots)
        except OSError as error:
            # If the new catalog is in place but not synced, a crash could leave either, so writing must stop.
            if self._updates.snapshots() == snapshots:
                self._log.fail(error)
            raise
        self._snapshots = snapshots

    def _remove_unneeded_files(self) -> None:
        with contextlib.suppress(OSError, UnavailableError):  # What is left is removed the next time.
            self._log.check()  # After a failed sync, the catalog that survives may still need these files.
            for path in self._updates.unneeded(self._snapshots):
                self._trash.remove(path)

    def _publish_head(self, **changed_fields: int) -> None:
        """Changes these fields of the head, and writes it where every reader looks for new versions."""
        with self._publishing:
            self._head = self._head._replace(**changed_fields)  # type: ignore[arg-type]
            try:
                self._disk.write(self._head_fd, 0, self._head.encode())
            except OSError as error:
                self._log.fail(error)
                self._log.check()  # It raises that failure, as every later write will.

    def _recall_requests(self) -> RequestMemory:
        """Returns the request ids of the latest snapshot and of the log after it."""
        snapshot = self.view.snapshot
        packed = b""
        if snapshot.requests:
            packed = self._updates.blobs.read(snapshot.requests)
        requests = RequestMemory(packed)
        for record in LogReader(self._updates.folder, snapshot.version).read(LATEST):
            stamp = record.stamp
            if stamp.request != NO_ID:
                requests.add(stamp.request, AppliedRequest(stamp.version, stamp.digest))
        return requests

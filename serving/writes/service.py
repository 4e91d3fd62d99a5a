"""The write side: the one writer of a state folder, for whichever export is current."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

from tierserve.common.errors import RequestError, TierserveError, UnavailableError
from tierserve.serving.folder.describe import describe
from tierserve.serving.folder.generations import manifest_stamp, read_manifest
from tierserve.serving.folder.manifest import Manifest
from tierserve.serving.folder.replica_status import check_not_replica
from tierserve.serving.folder.row_store import row_store
from tierserve.serving.inputs.writes import (
    MAX_WRITE_BYTES,
    check_export,
    logged_bytes,
    parse_read,
    parse_rollback,
    parse_write,
)
from tierserve.serving.settings import Settings
from tierserve.tables.formats import Floats
from tierserve.tables.lookup import read
from tierserve.tables.store.changes import Write
from tierserve.tables.store.compaction import Policy
from tierserve.tables.store.disk import Disk
from tierserve.tables.store.state import lock_state, unlock_state
from tierserve.tables.store.writer import Writer


@dataclass
class _Waiting:
    request: Any
    result: int | TierserveError | None = None


class WriteService:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._policy = Policy(settings.rollback_bytes)
        self._busy = threading.Lock()
        self._waiting: list[_Waiting] = []  # at most one call's requests for each thread
        self._state_lock: BinaryIO | None = None
        self._opened: tuple[Manifest, Writer] | None = None
        self._stamp: object = None
        self._rows_written = 0

    def open(self) -> None:
        """Become the writer now, with the kernels that a read needs compiled."""
        with self._busy:
            manifest, writer = self._current()
            read(writer.view, *parse_read(manifest, manifest.tables[0].name, []))

    def apply_many(self, requests: Sequence[Any]) -> list[int | TierserveError]:
        """Each request's version once it is durable, or why none of it was applied."""
        mine = [_Waiting(request) for request in requests]
        self._waiting.extend(mine)
        with self._busy:  # whoever gets here first commits for every waiting thread, with one sync
            taken = self._waiting[:]
            del self._waiting[: len(taken)]
            try:
                self._commit(taken)
            except TierserveError as error:
                for waiting in taken:
                    waiting.result = error if waiting.result is None else waiting.result
        lost = UnavailableError("The write was interrupted, and may not have been applied. Send it again.")
        return [lost if waiting.result is None else waiting.result for waiting in mine]

    def rollback(self, to: Any, export: Any = None) -> int:
        to = parse_rollback(to)
        with self._busy:
            manifest, writer = self._current()
            check_export(manifest, export)
            return writer.rollback(to)

    def read(self, table: Any, ids: Any) -> tuple[Floats, int]:
        with self._busy:
            manifest, writer = self._current()
            return read(writer.view, *parse_read(manifest, table, ids)), writer.follower.version

    def describe(self) -> dict[str, Any]:
        with self._busy:
            manifest, writer = self._current()
            return describe(manifest, writer.follower.version)

    def counters(self) -> dict[str, Any]:
        follower = self._opened[1].follower if self._opened else None
        return {
            "rows_written": self._rows_written,
            "log_bytes": follower.store.updates.log_bytes() if follower else 0,
            "version": follower.version if follower else 0,
        }

    def close(self) -> None:
        with self._busy:
            self._close_writer()
            if self._state_lock:
                unlock_state(self._state_lock)
                self._state_lock = None

    def _commit(self, requests: list[_Waiting]) -> None:
        if not requests:
            return
        manifest, writer = self._current()
        frame: list[tuple[_Waiting, Write]] = []
        size = 0
        for waiting in requests:
            try:
                frame.append((waiting, parse_write(manifest, waiting.request)))
                size += logged_bytes(frame[-1][1])
            except RequestError as error:
                waiting.result = error
            if frame and (size > MAX_WRITE_BYTES or waiting is requests[-1]):
                self._commit_frame(writer, frame)
                frame, size = [], 0

    def _commit_frame(self, writer: Writer, frame: list[tuple[_Waiting, Write]]) -> None:
        before = writer.follower.version
        for (waiting, write), result in zip(frame, writer.commit([write for _, write in frame]), strict=True):
            waiting.result = result
            if isinstance(result, int) and result > before:
                self._rows_written += sum(
                    len(change.rows) for change in write.changes if change.rows is not None
                )

    def _current(self) -> tuple[Manifest, Writer]:
        stamp = manifest_stamp(self._settings.folder_path)
        if self._opened and stamp == self._stamp:
            self._opened[1].follower.refresh(wait=False)
            return self._opened
        manifest = read_manifest(self._settings.folder_path)
        if not self._settings.updates:
            check_not_replica(self._settings.state_path)
        self._state_lock = self._state_lock or lock_state(self._settings.state_path, Disk())
        if self._opened and self._opened[0].export == manifest.export:  # placement is nothing to a writer
            writer = self._opened[1]
        else:
            self._close_writer()
            try:
                writer = Writer(row_store(manifest, self._settings), self._policy)
            except OSError as error:
                raise UnavailableError(
                    f"Can't open the update log: {error}. Free some space or check the disk."
                ) from None
        self._opened, self._stamp = (manifest, writer), stamp
        return self._opened

    def _close_writer(self) -> None:
        if self._opened:
            self._opened[1].close()
            self._opened = None

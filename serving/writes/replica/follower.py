"""The thread that applies the current export's stream to the local log, and knows whether that works."""

import contextlib
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from pathlib import Path

from tierserve.common.errors import TierserveError, UnavailableError
from tierserve.serving.folder.manifest import Manifest
from tierserve.serving.folder.replica_status import STARTING, read_status, update_status
from tierserve.serving.inputs.writes import MAX_WRITE_BYTES, logged_bytes
from tierserve.serving.writes.replica.reader import Position, StreamEntry, StreamReader, check_no_local_writes
from tierserve.serving.writes.replica.stream import TIMEOUT_S, BrokerError, Info, Stream
from tierserve.tables.store.changes import Write
from tierserve.tables.store.writer import Writer

log = logging.getLogger("tierserve")
POLL_S = 0.5  # between looks at a quiet stream, and between tries of a broker that is down
Held = Callable[[], AbstractContextManager[tuple[Manifest, Writer]]]


class StreamFollower:
    """Caught up when constructed, unless the broker is down. `held` lends the current export's writer."""

    def __init__(self, urls: str, state: Path, held: Held) -> None:
        self._urls, self._state, self._held = urls, state, held
        self.tickets: dict[bytes, Future[int | TierserveError]] = {}  # our writes that are on their way
        self.rows_written = 0
        self.trouble: TierserveError | None = None  # what stopped the latest round
        self._stream: Stream | None = None
        self._reader: StreamReader | None = None
        self._usable: tuple[Stream, Info] | None = None
        self._news, self._closed = threading.Event(), threading.Event()
        self._round_ended = threading.Condition()
        try:
            self._catch_up()
        except BaseException:
            self._disconnect()
            raise
        self._thread = threading.Thread(target=self._run, name="tierserve-follow", daemon=True)
        self._thread.start()

    @property
    def lag(self) -> int:
        return self._reader.lag if self._reader else 0

    def stream_for(self, export: str) -> tuple[Stream, Info]:
        """To publish to. It waits only just after a deploy, for the new export's stream."""

        def found() -> tuple[Stream, Info] | None:
            return self._usable if self._usable and self._usable[0].export == export else None

        with self._round_ended:
            if not (self.trouble or found()):
                self._news.set()
                self._round_ended.wait_for(lambda: self.trouble or found(), TIMEOUT_S)
            if usable := found():
                return usable
            raise UnavailableError(f"Nothing was written. {self.trouble or STARTING}")

    def close(self) -> None:
        self._closed.set()
        self._news.set()
        self._thread.join()
        self._disconnect()
        self._conclude(None, UnavailableError("This replica was closed."))

    def _catch_up(self) -> None:
        with self._held() as (manifest, writer):
            check_no_local_writes(self._state, manifest.export, _position(writer))
        former = read_status(self._state).fault
        self._fault: str | None = STARTING
        update_status(self._state, fault=former or STARTING)
        self._try_round()
        while self.lag and not self.trouble:
            self._try_round()
        if isinstance(self.trouble, BrokerError):  # all that is known is what was known before
            self._report(None if former == STARTING else former)
            self.trouble = UnavailableError(self._fault) if self._fault else self.trouble
        if self.trouble and not isinstance(self.trouble, BrokerError):
            raise self.trouble

    def _run(self) -> None:
        while not self._closed.is_set():
            if self.trouble:
                self._closed.wait(POLL_S)
            elif not self.lag:
                self._news.wait(POLL_S)
            self._news.clear()
            self._try_round()

    def _try_round(self) -> None:
        try:
            self._round()
            if self._fault != STARTING or not self.lag:
                self._report(None)
        except Exception as error:  # whatever it is, a replica that stops following must say so
            trouble = error if isinstance(error, TierserveError) else _unexpected(error)
            if isinstance(trouble, BrokerError):
                self._disconnect()
            else:
                self._report(str(trouble))
            if type(trouble) is not type(self.trouble):
                log.warning("%s Until that ends, this replica takes no writes and its rows age.", trouble)
            self._conclude(None, trouble)

    def _round(self) -> None:
        with self._held() as (manifest, writer):
            position = _position(writer)
        if self._reader is None or self._reader.export != manifest.export:
            self._disconnect()
            self._fail_tickets("Another export was deployed here.")
            self._reader = StreamReader(self._state, manifest.export, manifest.tables)
        stream = self._stream = self._stream or Stream(self._urls, manifest.export, self._news.set)
        info = self._reader.locate(stream, position)
        frame: list[StreamEntry] = []
        size = 0
        for entry in self._reader.entries(stream, info, position):
            frame.append(entry)
            if not isinstance(entry.write, Write):
                continue
            size += logged_bytes(entry.write)
            if size > MAX_WRITE_BYTES or entry.write.stored:
                self._apply(manifest.export, frame)
                frame, size = [], 0
        if frame:
            self._apply(manifest.export, frame)
        self._conclude((stream, info), None)

    def _apply(self, export: str, frame: list[StreamEntry]) -> None:
        writes = {entry.stamp: entry.write for entry in frame if isinstance(entry.write, Write)}
        with self._held() as (manifest, writer):
            if manifest.export != export:
                return
            results = dict(zip(writes, writer.commit(list(writes.values())), strict=True))
            if writer.follower.log.version < frame[-1].stamp[0]:  # an empty record keeps our place
                writer.commit([Write([], stamp=frame[-1].stamp)])
        for stamp, write in writes.items():
            if results[stamp] == stamp[0]:
                self.rows_written += sum(len(c.rows) for c in write.changes if c.rows is not None)
        for stamp, ticket, content in frame:
            if waiting := self.tickets.pop(ticket, None):
                waiting.set_result(content if isinstance(content, TierserveError) else results[stamp])

    def _conclude(self, usable: tuple[Stream, Info] | None, trouble: TierserveError | None) -> None:
        with self._round_ended:
            self._usable, self.trouble = usable, trouble
            self._round_ended.notify_all()
        if trouble:
            self._fail_tickets(str(trouble))

    def _fail_tickets(self, why: str) -> None:
        for ticket in list(self.tickets):
            if waiting := self.tickets.pop(ticket, None):
                waiting.set_result(InDoubtError(why))

    def _report(self, fault: str | None) -> None:
        if fault != self._fault:
            with contextlib.suppress(OSError):  # the next round tries again
                update_status(self._state, fault=fault)
                self._fault = fault

    def _disconnect(self) -> None:
        if self._stream:
            self._stream.close()
            self._stream = None


class InDoubtError(UnavailableError):
    """The stream may hold the write. If it does, every replica applies it."""

    def __init__(self, why: str) -> None:
        super().__init__(f"The write may or may not be applied: send it again with the same id. {why}")
        self.why = why


def _position(writer: Writer) -> Position:
    return Position(writer.follower.log.version, writer.view.time, writer.follower.version)


def _unexpected(error: Exception) -> TierserveError:
    return UnavailableError(f"This replica can't apply its stream: {type(error).__name__}: {error}.")

"""Read a stream from where the local log ends, after checking that the one continues the other.

A record's version is its message's number plus the stream's base, and its time is the broker's stamp on
that message. So the log alone says where to go on, and whether the stream still has the same past.
"""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tierserve.common.errors import ConflictError, RequestError, UnavailableError
from tierserve.serving.folder.replica_status import Origin, read_status, update_status
from tierserve.serving.writes.replica.encoding import Envelope, EnvelopeKind, decode, unpack
from tierserve.serving.writes.replica.stream import WINDOW, Info, Message, Stream
from tierserve.tables.spec import Table
from tierserve.tables.store.changes import Write

# A later export's versions start at a multiple of this: above all that replicas still on the former reach.
BASE_STEP = 10**9
_RESEED = "Restart it with a copy of a healthy replica's state; docs/scaling.md has the steps."


class Position(NamedTuple):
    """The end of one export's local log."""

    logged: int
    time: float
    version: int  # of the state, over all its exports


class StreamEntry(NamedTuple):
    """One message, ready to apply. A chunk, or a stranger's message, changes nothing."""

    stamp: tuple[int, float]  # version and time
    ticket: bytes = b""
    write: Write | RequestError | None = None


def check_no_local_writes(state: Path, export: str, position: Position) -> None:
    if position.logged and export not in read_status(state).streams:
        raise ConflictError(
            f"{state} has local writes to export {export}, up to version {position.logged}, which the other "
            "replicas would lack. Give the replica an empty state folder, and send those writes again."
        )


class StreamReader:
    def __init__(self, state: Path, export: str, tables: tuple[Table, ...]) -> None:
        self.export, self._state, self._tables = export, state, tables
        self.lag = 0  # messages, as last seen
        self._origin = read_status(state).streams.get(export)
        self._checked: Stream | None = None  # the connection over which our last message was found
        self._doubted = False

    def locate(self, stream: Stream, position: Position) -> Info:
        """The stream as it is now, made if we are the first to need it. Raises unless it is ours."""
        check_no_local_writes(self._state, self.export, position)
        info = stream.info()
        if info is None and self._origin is None:
            base = position.version and (position.version // BASE_STEP + 1) * BASE_STEP
            stream.create(Origin(os.urandom(16).hex(), base))
            info = stream.info()
        if info is None:
            raise UnavailableError(
                f"The broker has no stream {stream.name}, which this replica follows. Check --updates. "
                "If the stream was deleted, restore it, or export the model again and deploy that."
            )
        if info.origin is None or self._origin not in (None, info.origin):
            raise UnavailableError(
                f"The stream {stream.name} is not the one that this replica follows: it was deleted and made "
                f"anew, or its description was changed. {_RESEED}"
            )
        if position.version > max(position.logged, info.origin.base):
            raise UnavailableError(
                f"{self._state} has reached version {position.version}, and the stream {stream.name} "
                f"would take it back to {max(position.logged, info.origin.base)}. {_RESEED}"
            )
        if self._origin is None:
            update_status(self._state, streams=read_status(self._state).streams | {self.export: info.origin})
            self._origin = info.origin
        return info

    def entries(self, stream: Stream, info: Info, position: Position) -> Iterator[StreamEntry]:
        """The next few. Large writes are fetched only as they are asked for."""
        assert self._origin
        base = self._origin.base
        applied = max(position.logged - base, 0)
        self.lag = max(info.last - applied, 0)
        if info.first > applied + 1:
            raise self._gone(stream, applied + 1)
        messages = self._fetch(stream, range(applied + 1, min(info.last, applied + WINDOW) + 1))
        if applied and (messages or info.last < applied or self._doubted or self._checked is not stream):
            self._check_past(stream, info, applied, position.time)
        if position.logged < base:  # so that replicas agree on the version before the first write, too
            yield StreamEntry((base, time.time()))
        for message in messages:
            yield self._entry(stream, message, (base + message.sequence, message.time))
        self.lag -= len(messages)

    def _check_past(self, stream: Stream, info: Info, applied: int, stamped: float) -> None:
        """A broker that lost messages gives their numbers to new ones."""
        expired = applied < info.first and not self._doubted
        if not expired:
            (found,) = stream.fetch([applied])
            self._doubted = found is None or found.time != stamped
            if self._doubted:
                raise UnavailableError(
                    f"The stream {stream.name} has lost messages that this replica applied: "
                    f"its message {applied} is gone or is another one now. {_RESEED}"
                )
        self._checked = stream

    def _entry(self, stream: Stream, message: Message, stamp: tuple[int, float]) -> StreamEntry:
        envelope = unpack(message.data)
        if envelope is None or envelope.kind not in (EnvelopeKind.WHOLE, EnvelopeKind.COMMIT):
            return StreamEntry(stamp)
        body = (
            envelope.body
            if envelope.kind == EnvelopeKind.WHOLE
            else self._assemble(stream, message, envelope)
        )
        own_messages = 1 if envelope.kind == EnvelopeKind.WHOLE else 1 + len(envelope.sequences)
        try:
            write = decode(body, envelope.checksum, self._tables, after=stamp[0] - own_messages)
        except RequestError as error:
            return StreamEntry(stamp, envelope.ticket, error)
        return StreamEntry(stamp, envelope.ticket, write._replace(stamp=stamp))

    def _assemble(self, stream: Stream, message: Message, commit: Envelope) -> bytes:
        earlier = [sequence for sequence in commit.sequences if 0 < sequence < message.sequence]
        chunks = (unpack(chunk.data) for chunk in self._fetch(stream, earlier))
        return b"".join(chunk.body for chunk in chunks if chunk)

    def _fetch(self, stream: Stream, sequences: range | list[int]) -> list[Message]:
        found = stream.fetch(sequences)
        if None in found:
            raise self._gone(stream, sequences[found.index(None)])
        return [message for message in found if message]

    def _gone(self, stream: Stream, sequence: int) -> UnavailableError:
        return UnavailableError(
            f"This replica has fallen behind the retention of the stream {stream.name}: it needs message "
            f"{sequence}, which is gone. {_RESEED}"
        )

"""The write side of a replica: a write goes to the stream, and is answered when it has come back."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any

from tierserve.common.errors import LimitError, RequestError, TierserveError, UnavailableError
from tierserve.common.sizes import format_size
from tierserve.serving.folder.manifest import Manifest
from tierserve.serving.inputs.writes import check_export, parse_rollback, parse_write
from tierserve.serving.settings import Settings
from tierserve.serving.writes.replica.encoding import HEADER_BYTES, Envelope, encode
from tierserve.serving.writes.replica.follower import InDoubtError, StreamFollower
from tierserve.serving.writes.replica.rollback import undoing
from tierserve.serving.writes.replica.stream import BrokerError, Info, Stream, addresses
from tierserve.serving.writes.service import WriteService
from tierserve.tables.store.writer import Writer

APPLY_S = 30  # how long a stored write may take to come back
_SHARE_OF_STREAM = 4  # a write's first chunks must outlast its commit, among other writers' messages


class ReplicaWriteService(WriteService):
    """It holds the state's lock and follows the stream from its construction until it is closed."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        assert settings.updates
        addresses(settings.updates)
        self._closed = False
        try:
            self._follower = StreamFollower(settings.updates, settings.state_path, self._held)
        except BaseException:
            super().close()
            raise

    def apply_many(self, requests: Sequence[Any]) -> list[int | TierserveError]:
        """Each request's version once JetStream has stored it and this replica has applied it."""
        results: dict[int, int | TierserveError] = {}
        envelopes: dict[int, Envelope] = {}
        try:
            with self._held() as (manifest, _):
                pass
            for number, request in enumerate(requests):
                try:
                    envelopes[number] = encode(parse_write(manifest, request))
                except RequestError as error:
                    results[number] = error
            stream, info = self._follower.stream_for(manifest.export)
        except TierserveError as error:
            return [results.get(number, error) for number in range(len(requests))]
        last_messages = {}
        for number, envelope in envelopes.items():
            try:
                last_messages[number] = _stage(stream, info, envelope)
            except TierserveError as error:
                results[number] = error
        results.update(zip(last_messages, self._send(stream, list(last_messages.values())), strict=True))
        return [results[number] for number in range(len(requests))]

    def rollback(self, to: Any, export: Any = None) -> int:
        with self._held() as (manifest, writer):
            check_export(manifest, export)
            envelope = encode(undoing(writer, parse_rollback(to)), only_after=writer.follower.log.version)
        stream, info = self._follower.stream_for(manifest.export)
        (result,) = self._send(stream, [_stage(stream, info, envelope)])
        if isinstance(result, InDoubtError):  # not a 503: a second try could undo writes made since
            raise TierserveError(f"The rollback may or may not be applied: check the rows. {result.why}")
        if isinstance(result, TierserveError):
            raise result
        return result

    def counters(self) -> dict[str, Any]:
        follower = self._follower
        own = {"lag": follower.lag, "following": int(follower.trouble is None)}
        return super().counters() | own | {"rows_written": follower.rows_written}

    def close(self) -> None:
        self._follower.close()
        self._closed = True
        super().close()

    @contextmanager
    def _held(self) -> Iterator[tuple[Manifest, Writer]]:
        with self._busy:
            if self._closed:  # or it would take the state's lock again
                raise UnavailableError("This replica is closed. Make a new one.")
            yield self._current()

    def _send(self, stream: Stream, envelopes: list[Envelope]) -> list[int | TierserveError]:
        waiting: dict[bytes, Future[int | TierserveError]] = {each.ticket: Future() for each in envelopes}
        self._follower.tickets.update(waiting)
        why = f"It is stored, but this replica hasn't reached it in {APPLY_S} s."
        try:
            stream.publish([envelope.pack() for envelope in envelopes])
            stream.ring()
            wait(waiting.values(), APPLY_S)
        except BrokerError as error:
            why = str(error)
        finally:
            for ticket in waiting:
                self._follower.tickets.pop(ticket, None)
        return [future.result() if future.done() else InDoubtError(why) for future in waiting.values()]


def _stage(stream: Stream, info: Info, envelope: Envelope) -> Envelope:
    """The one message that makes the write happen. If the write is larger, its chunks are stored first."""
    room_bytes = info.message_bytes - HEADER_BYTES
    if len(envelope.body) <= room_bytes:
        return envelope
    limit_bytes = int(min(info.kept_bytes / _SHARE_OF_STREAM, room_bytes // 8 * room_bytes))
    if len(envelope.body) > limit_bytes:
        raise LimitError(
            f"This write takes {format_size(len(envelope.body))}, and the limits of the stream {stream.name} "
            f"allow {format_size(limit_bytes)}. Send it in parts, or raise those limits."
        )
    try:
        return envelope.commit(stream.publish([chunk.pack() for chunk in envelope.chunks(room_bytes)]))
    except BrokerError as error:
        raise UnavailableError(f"Nothing was written. {error}") from None

"""One export's JetStream stream, over one connection, with blocking calls. Nothing else knows NATS.

Messages are fetched by number, so the broker keeps no consumer and the local log is the only position.
A lost connection is never resumed: the broker that comes back may have lost what this one told us.
"""

import asyncio
import contextlib
import threading
from collections.abc import Awaitable, Callable, Iterable, Sequence
from concurrent.futures import CancelledError
from typing import NamedTuple, TypeVar
from urllib.parse import urlsplit

import msgspec
import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js.api import StorageType, StreamConfig
from nats.js.errors import APIError, NotFoundError

from tierserve.common.errors import RequestError, UnavailableError
from tierserve.serving.folder.replica_status import Origin

T = TypeVar("T")
TIMEOUT_S = 5
WINDOW = 32  # messages in flight; with MESSAGE_BYTES, well under the 64 MB at which NATS drops a client
MESSAGE_BYTES = 512 << 10
RETENTION_S = 7 * 24 * 3600  # of a stream that we make
_GLANCE_S = 0.05
_NAME_IN_USE = 10058


class BrokerError(UnavailableError):
    """The broker is down or refuses. That says nothing against the rows that this replica has."""


class Message(NamedTuple):
    sequence: int
    time: float  # the broker's, when it stored it
    data: bytes


class Info(NamedTuple):
    origin: Origin | None  # None if no replica made the stream
    first: int
    last: int
    message_bytes: int  # the most that we put in one
    kept_bytes: float  # the stream's limit, in such messages


def addresses(urls: str) -> str:
    """The servers without their credentials: all that a message or a log may show."""
    try:
        parts = [urlsplit(url.strip()) for url in urls.split(",")]
        if all(p.scheme in ("nats", "tls") and p.hostname and p.port != 0 and not any(p[2:]) for p in parts):
            return ",".join(f"{p.scheme}://{p.netloc.rpartition('@')[2]}" for p in parts)
    except ValueError:
        pass
    raise RequestError(
        "--updates must be nats://HOST:PORT or tls://HOST:PORT, or several with commas between. "
        "USER:PASSWORD@ or TOKEN@ may stand before HOST."
    )


class Stream:
    """Thread-safe. `on_news` is called when a replica has published, and when the connection ends."""

    def __init__(self, urls: str, export: str, on_news: Callable[[], None]) -> None:
        self.export, self.name = export, f"tierserve-{export}"
        self._subject, self._bell = f"tierserve.{export}.writes", f"tierserve.{export}.bell"
        self._shown, self._on_news = addresses(urls), on_news
        self._client, self._last_error = Client(), ""
        self._js = self._client.jetstream(timeout=TIMEOUT_S)
        self._loop = asyncio.new_event_loop()
        self._loop.set_exception_handler(lambda *_: None)  # nats-py's tasks die noisily; our calls report it
        self._open = threading.Lock()  # no call starts once `close` has
        self._closing = False
        self._thread = threading.Thread(target=self._loop.run_forever, name="tierserve-nats", daemon=True)
        self._thread.start()
        try:
            self._call(self._connect, [[url.strip() for url in urls.split(",")]])
        except BaseException:
            self.close()
            raise

    def info(self) -> Info | None:
        """None if there is no such stream."""
        return self._call(self._info, [self.name])[0]

    def create(self, origin: Origin) -> None:
        """Unless another replica has just done so."""
        self._call(self._create, [origin])

    def fetch(self, sequences: Sequence[int]) -> list[Message | None]:
        """None for each that the stream doesn't hold."""
        return self._call(self._fetch, sequences)

    def publish(self, messages: Sequence[bytes]) -> list[int]:
        """In order. Returns their sequence numbers once JetStream has stored them."""
        return self._call(self._publish, messages)

    def ring(self) -> None:
        """Spare the replicas the wait for their next poll."""
        self._on_news()
        with contextlib.suppress(BrokerError):
            self._call(self._client.publish, [self._bell])

    def close(self) -> None:
        with self._open:
            self._closing = True
        asyncio.run_coroutine_threadsafe(self._close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _call(self, step: Callable[..., Awaitable[T]], arguments: Sequence[object]) -> list[T]:
        results: list[T] = []
        try:
            for start in range(0, len(arguments), WINDOW):
                with self._open:
                    if self._closing:
                        raise nats.errors.ConnectionClosedError
                    work = self._together(step, arguments[start : start + WINDOW])
                    future = asyncio.run_coroutine_threadsafe(work, self._loop)
                results += future.result()
        except APIError as error:
            reason = error.description or "JetStream is not enabled, or has no leader"
            raise BrokerError(f"The broker at {self._shown} refuses: {reason}.") from None
        except (nats.errors.Error, OSError, CancelledError) as error:
            reason = self._last_error or str(error) or "no answer"
            raise BrokerError(f"Can't reach the broker at {self._shown} ({reason}).") from None
        return results

    async def _together(self, step: Callable[..., Awaitable[T]], arguments: Iterable[object]) -> list[T]:
        """nats-py would let requests on a dead connection run into their timeouts."""
        tasks = [asyncio.ensure_future(step(argument)) for argument in arguments]
        work, deadline_s = asyncio.gather(*tasks), self._loop.time() + TIMEOUT_S
        try:
            while not (await asyncio.wait([work], timeout=_GLANCE_S))[0]:
                if self._client.is_closed:  # its closed_cb is skipped if the socket was reset
                    raise nats.errors.ConnectionClosedError
                if self._loop.time() > deadline_s:
                    raise nats.errors.TimeoutError
            return work.result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(work, *tasks, return_exceptions=True)

    async def _connect(self, urls: list[str]) -> None:
        async def on_error(error: Exception) -> None:  # the default one logs a traceback
            self._last_error = str(error)

        async def on_end() -> None:
            self._on_news()

        async def on_bell(_: Msg) -> None:
            self._on_news()

        await self._client.connect(
            urls,
            name="tierserve",
            error_cb=on_error,
            closed_cb=on_end,
            allow_reconnect=False,
            connect_timeout=1,
            max_reconnect_attempts=1,  # of each server, in this call
            reconnect_time_wait=0,
        )
        self._last_error = ""
        await self._client.subscribe(self._bell, cb=on_bell)

    async def _close(self) -> None:
        with contextlib.suppress(nats.errors.Error, OSError):
            await asyncio.wait_for(self._client.close(), 1)
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    async def _info(self, name: str) -> Info | None:
        try:
            found = await self._js.stream_info(name)
        except NotFoundError:
            return None
        config, origin = found.config, None
        with contextlib.suppress(msgspec.DecodeError):
            origin = msgspec.json.decode(config.description or "", type=Origin)
        size = int(min(MESSAGE_BYTES, self._client.max_payload, _limit(config.max_msg_size)))
        kept = min(_limit(config.max_bytes), _limit(config.max_msgs) * size)
        return Info(origin, found.state.first_seq, found.state.last_seq, size, kept)

    async def _create(self, origin: Origin) -> None:
        config = StreamConfig(
            name=self.name,
            description=msgspec.json.encode(origin).decode(),
            subjects=[self._subject],
            storage=StorageType.FILE,
            max_age=RETENTION_S,
        )
        try:
            await self._js.add_stream(config)
        except APIError as error:
            if error.err_code != _NAME_IN_USE:
                raise

    async def _fetch(self, sequence: int) -> Message | None:
        try:
            found = await self._js.get_msg(self.name, sequence)  # not "direct": a lagging peer could answer
        except NotFoundError:
            return None
        assert found.time
        return Message(sequence, found.time.timestamp(), found.data or b"")

    async def _publish(self, data: bytes) -> int:
        return (await self._js.publish(self._subject, data)).seq


def _limit(setting: int | None) -> float:
    return setting if setting and setting > 0 else float("inf")

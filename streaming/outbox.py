"""Send writes from a background thread: in order, each once, for as long as the server is away."""

import logging
import threading
import time
import uuid
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from tierserve.common.errors import TierserveError, UnavailableError
from tierserve.serving.messages import MAX_BODY_BYTES
from tierserve.streaming.collector import Collection, Upsert, row_bytes
from tierserve.streaming.quantizing import quantized

REQUEST_BYTES = MAX_BODY_BYTES // 4
FIRST_RETRY_S, LONGEST_RETRY_S = 0.05, 2.0
CLOSE_WAIT_S = 5.0

logger = logging.getLogger("tierserve.streaming")


class Target(Protocol):
    """The part of a Client or a Predictor that a Streamer uses."""

    def describe(self) -> dict[str, Any]: ...

    def apply(self, *, upsert: Any, id: str, export: str) -> int: ...


class PendingWrite(NamedTuple):
    id: str
    upserts: list[Upsert]
    rows: int
    size_bytes: int
    since: float  # when its oldest change landed


class Outbox:
    def __init__(self, target: Target, export: str, dtypes: Mapping[str, str], capacity_bytes: int) -> None:
        self.rows_sent = 0
        self.version: int | None = None
        self._target = target
        self._export, self._dtypes = export, dtypes
        self._capacity_bytes = capacity_bytes
        self._requests: deque[PendingWrite] = deque()  # the first stays here until it is acknowledged
        self._changed = threading.Condition()
        self._closed = threading.Event()
        self._outage: UnavailableError | None = None
        self._failure: TierserveError | None = None
        self._thread = threading.Thread(target=self._run, name="tierserve-streamer", daemon=True)

    def waiting(self) -> list[PendingWrite]:
        with self._changed:
            return list(self._requests)

    def room_bytes(self) -> int:
        """Zero while a request waits behind another: until then, changes coalesce better as ids."""
        with self._changed:
            if self._failure:
                raise self._failure
            if len(self._requests) > 1:
                return 0
            return max(0, self._capacity_bytes - sum(request.size_bytes for request in self._requests))

    def put(self, collection: Collection) -> None:
        since = time.monotonic() - collection.age_s
        with self._changed:
            self._requests.extend(_requests(collection.upserts, since))
            self._changed.notify_all()
            if self._requests and self._thread.ident is None:
                self._thread.start()

    def drain(self, timeout_s: float) -> int:
        """Wait until all is acknowledged, and return the room. The timeout starts anew with each answer."""
        with self._changed:
            while self._requests and not self._failure:
                if not self._changed.wait(timeout_s):
                    cause = f" ({self._outage})" if self._outage else ""
                    raise UnavailableError(
                        f"The server acknowledged nothing for {timeout_s:g} s{cause}. Once it is back, call "
                        "flush() again, or resync() on a new Streamer if this one is closed."
                    )
            return self.room_bytes()

    def close(self) -> None:
        with self._changed:
            self._closed.set()
            self._changed.notify_all()
        if self._thread.is_alive():
            self._thread.join(CLOSE_WAIT_S)

    def _run(self) -> None:
        try:
            while request := self._next():
                self._deliver(request)
        except TierserveError as error:
            self._fail(error)
        except Exception as error:
            failure = TierserveError(f"Sending rows failed: {error!r}")
            failure.__cause__ = error
            self._fail(failure)

    def _next(self) -> PendingWrite | None:
        with self._changed:
            self._changed.wait_for(lambda: self._requests or self._closed.is_set())
            return None if self._closed.is_set() else self._requests[0]

    def _deliver(self, request: PendingWrite) -> None:
        pause_s, upserts = FIRST_RETRY_S, quantized(request.upserts, self._dtypes)
        while not self._closed.is_set():
            try:
                # A lost answer looks like a lost request, so a retry keeps its id.
                version = self._target.apply(upsert=upserts, id=request.id, export=self._export)
            except UnavailableError as error:
                if self._outage is None:
                    logger.warning(
                        "Rows can't be sent for now; training goes on and they will follow: %s", error
                    )
                self._outage = error
                self._closed.wait(pause_s)
                pause_s = min(2 * pause_s, LONGEST_RETRY_S)
            else:
                self._acknowledge(version)
                return

    def _acknowledge(self, version: int) -> None:
        with self._changed:
            self.rows_sent += self._requests.popleft().rows
            self.version = version
            self._outage = None
            self._changed.notify_all()

    def _fail(self, error: TierserveError) -> None:
        with self._changed:
            self._failure = error
            self._changed.notify_all()


def _requests(upserts: list[Upsert], since: float) -> Iterator[PendingWrite]:
    """Pack upserts into requests of at most REQUEST_BYTES, cutting them where needed."""
    parts: list[Upsert] = []
    rows = used_bytes = 0
    for upsert in upserts:
        count, dim = upsert["values"].shape
        start = 0
        while start < count:
            if parts and used_bytes + row_bytes(dim) > REQUEST_BYTES:
                yield PendingWrite(uuid.uuid4().hex, parts, rows, used_bytes, since)
                parts, rows, used_bytes = [], 0, 0
            stop = min(count, start + max(1, (REQUEST_BYTES - used_bytes) // row_bytes(dim)))
            parts.append({key: item if key == "table" else item[start:stop] for key, item in upsert.items()})
            rows += stop - start
            used_bytes += (stop - start) * row_bytes(dim)
            start = stop
    if parts:
        yield PendingWrite(uuid.uuid4().hex, parts, rows, used_bytes, since)

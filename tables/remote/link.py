"""One worker's line to one host. A thread keeps the host supplied with files, so no lookup waits for that."""

import atexit
import logging
import random
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import ray

from tierserve.common.errors import ShardError, UnavailableError
from tierserve.tables.remote.cluster import RELEASE, actor_on, cause, check_joined
from tierserve.tables.remote.messages import Holding
from tierserve.tables.store.blobs import Blobs

log = logging.getLogger("tierserve")
_SUPPLY_TIMEOUT_S = 120  # for an actor to start, store a file, or compile its kernels
_RENEW_S = 1


class Held(NamedTuple):
    """A holding that an actor has open."""

    actor: Any
    holding: Holding


class Link:
    def __init__(self, host: str, holding: Holding, sources: dict[str, Path]) -> None:
        self.host = host
        self.held: Held | None = None  # None while the host can't be used
        self.want(holding, sources)
        self._problem = self._logged = ""
        self._tried, self._stopped = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._supply, name=f"tierserve-{host}", daemon=True)
        self._thread.start()
        atexit.register(self._end)  # before Ray's own handler takes away what the thread is using

    def want(self, holding: Holding, sources: dict[str, Path]) -> None:
        """Have the host hold this next. `sources` has each file's path here, by its name."""
        self.wanted, self._next = holding, (holding, sources)

    def wait(self) -> None:
        """Until the host has its first files."""
        self._tried.wait()
        if not self.held:
            raise self.unavailable()

    def stop(self) -> None:
        self._stopped.set()

    def ask(self, held: Held, question: bytes) -> Callable[[float], bytes]:
        """Start a lookup. The result waits for its answer, until a time of the monotonic clock."""
        try:
            check_joined()
            pending = held.actor.pool.remote(held.holding.key, question)
        except Exception as error:
            raise self._lost(error) from None

        def answer(deadline: float) -> bytes:
            try:
                data: bytes = ray.get(pending, timeout=max(0.001, deadline - time.monotonic()))
            except Exception as error:  # Ray's own, or whatever the actor raised
                raise self._lost(error) from None
            return data

        return answer

    def unavailable(self) -> ShardError:
        return ShardError(
            f"The shard {self.host} is unavailable: {self._problem}. Try again shortly; "
            "if it lasts, check that host and `ray status`."
        )

    def _lost(self, error: Exception) -> ShardError:
        """From now on lookups fail without waiting, until the thread has found the host well again."""
        self._report(error)
        self.held = None
        return self.unavailable()

    def _report(self, error: Exception) -> None:
        self._problem = cause(error)
        if self._logged != self._problem and self._tried.is_set() and not self._stopped.is_set():
            self._logged = self._problem
            log.warning("The shard %s has a problem: %s.", self.host, self._problem)

    def _supply(self) -> None:
        while not self._stopped.is_set():
            try:
                self._renew()
                holding, sources = self._next
                if not self.held or self.held.holding.key != holding.key:
                    self._hand_over(holding, sources)
            except Exception as error:  # a failed hand-over leaves the former holding in use
                self._report(error)
            self._tried.set()
            self._stopped.wait(_RENEW_S)
        atexit.unregister(self._end)

    def _renew(self) -> None:
        if held := self.held:
            try:
                if not self._call(held.actor.renew, [held.holding.key]):
                    raise UnavailableError("it has yet to open its files again")
            except Exception as error:
                self._lost(error)

    def _hand_over(self, holding: Holding, sources: dict[str, Path]) -> None:
        actor = actor_on(self.host)
        if (release := self._call(actor.release)) != RELEASE:
            raise UnavailableError(f"it runs tierserve {release}, and this host {RELEASE}")
        lacking = self._call(actor.announce, holding)
        keys = [holding.key, *([held.holding.key] if (held := self.held) else [])]
        random.Random().shuffle(lacking)  # so that workers share the copying
        for blob in lacking:
            self._call(actor.renew, keys)
            if self._call(actor.lacks, blob):
                self._call(actor.store, Blobs(sources[blob.name].parent).read(blob))
        self._call(actor.open, holding.key)
        self._call(actor.warm, holding.key, group=None)
        self.held, self._logged = Held(actor, holding), ""

    def _call(self, method: Any, *arguments: Any, group: str | None = "files") -> Any:
        check_joined()
        pending = method.options(concurrency_group=group).remote(*arguments)
        deadline = time.monotonic() + _SUPPLY_TIMEOUT_S
        while not self._stopped.is_set() and time.monotonic() < deadline:
            check_joined()
            if ray.wait([pending], timeout=0.2)[0]:
                return ray.get(pending)
        raise ray.exceptions.GetTimeoutError

    def _end(self) -> None:
        self.stop()
        self._thread.join(5)

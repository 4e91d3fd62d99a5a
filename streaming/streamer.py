"""Streamer: keeps a served model's tables in step with a training loop."""

import math
import time
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from numbers import Real
from typing import Any, Self

from torch import nn

from tierserve.common.errors import RequestError, shown
from tierserve.streaming.collector import Collector
from tierserve.streaming.discovery import TrainerTable, find_tables
from tierserve.streaming.matching import match_tables
from tierserve.streaming.outbox import Outbox, Target
from tierserve.streaming.ranks import Ranks
from tierserve.streaming.tracker import Tracker


class Streamer:
    """Sends the rows that training changes to `target`, a Client or a Predictor.

    Rows go out every `every_steps` steps or `every_s` seconds, whichever comes first; with neither, at every
    step. `ignore` holds globs of the trainer's tables to leave out. `buffer_bytes` bounds the rows that have
    been read and not yet acknowledged. `flush` gives up after `timeout_s` without an acknowledgement.

    In a distributed job every rank makes one, and calls `step`, `flush` and `resync` at the same points.
    Only rank 0 uses its `target`.
    """

    def __init__(
        self,
        model: nn.Module,
        target: Target,
        *,
        every_steps: int | None = None,
        every_s: float | None = None,
        ignore: Sequence[str] = (),
        buffer_bytes: int = 128 << 20,
        timeout_s: float = 120.0,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise RequestError(f"Streamer takes the model being trained first, not {shown(model)}.")
        intervals = {"every_steps": every_steps, "every_s": every_s}
        intervals = {name: value for name, value in intervals.items() if value is not None}
        _check_positive(**intervals, buffer_bytes=buffer_bytes, timeout_s=timeout_s)
        self._every_steps = every_steps or (math.inf if every_s else 1)
        self._every_s = every_s or math.inf
        self._timeout_s = timeout_s
        self._steps, self._sent_at = 0, time.monotonic()
        self._closed = False
        with ExitStack() as stack:
            self._ranks = Ranks(timeout_s)
            stack.callback(self._ranks.close)
            served = self._ranks.from_first(lambda: _describe(target))
            tables = self._match(model, served["tables"], [ignore] if isinstance(ignore, str) else ignore)
            self._tracker = Tracker(dict.fromkeys(tables.values()))
            stack.callback(self._tracker.close)
            self._collector = Collector(self._tracker.changes, tables, self._ranks)
            dtypes = {name: table["dtype"] for name, table in served["tables"].items()}
            self._outbox = Outbox(target, served["export"], dtypes, int(buffer_bytes))
            stack.callback(self._outbox.close)
            self._resources = stack.pop_all()

    def step(self) -> None:
        """Call after the optimizer's step. It never waits for the server, and raises what that refused."""
        self._check_open()
        self._tracker.land_manual_updates()
        self._steps += 1
        if room_bytes := self._ranks.from_first(self._room_if_due):
            self._send(room_bytes)

    def flush(self) -> int | None:
        """Send every changed row, and wait. Returns the version that holds them, if any was ever sent."""
        self._check_open()
        self._tracker.land_manual_updates()
        for changes in self._tracker.changes:
            # An update through `.data` leaves no trace. The rows stay marked, in case theirs is to come.
            changes.add_awaiting()
        while self._send(self._ranks.from_first(lambda: self._outbox.drain(self._timeout_s))):
            pass
        return self._ranks.from_first(lambda: self._outbox.version)

    def resync(self) -> None:
        """Count every row as changed. They go out with the following steps, or at once with `flush`."""
        self._check_open()
        for changes in self._tracker.changes:
            changes.add_all()

    def close(self) -> None:
        """Stop without sending what is pending, and leave the model as it was. Not collective."""
        self._closed = True
        self._resources.close()

    @property
    def rows_sent(self) -> int:
        """Rows that the server has acknowledged. Rank 0 counts them all."""
        return self._outbox.rows_sent

    @property
    def rows_pending(self) -> int:
        """Changed rows on this rank that the server has yet to acknowledge."""
        unread = sum(len(changes.landed) for changes in self._tracker.changes)
        return unread + sum(request.rows for request in self._outbox.waiting())

    @property
    def lag_s(self) -> float:
        """How long the oldest of those has waited, at most. Zero if there is none."""
        times = [changes.landed_since for changes in self._tracker.changes]
        times += [request.since for request in self._outbox.waiting()]
        now = time.monotonic()
        return now - min(filter(None, times), default=now)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            # After an exception the other ranks may be anywhere, so nothing collective is safe.
            if error_type is None and not self._closed:
                self.flush()
        finally:
            self.close()

    def _match(
        self, model: nn.Module, served: dict[str, Any], ignore: Sequence[str]
    ) -> dict[str, TrainerTable]:
        tables: dict[str, TrainerTable] = {}

        def match() -> list[str]:
            tables.update(match_tables(find_tables(model), served, ignore))
            return list(tables)

        if any(names != list(tables) for names in self._ranks.from_all(match)):
            raise RequestError("The ranks have different tables. Give each the same model and `ignore`.")
        read_only = [name for name, entry in served.items() if not entry["writable"]]
        absent = [name for name in served if name not in tables and name not in read_only and not ignore]
        groups = {"the server can't write": read_only, "the trainer has no": absent}
        if reasons := [
            f"{reason} {', '.join(map(repr, names))}" for reason, names in groups.items() if names
        ]:
            warnings.warn(f"Some tables won't be streamed: {'; '.join(reasons)}.", stacklevel=3)
        return tables

    def _room_if_due(self) -> int:
        room_bytes = self._outbox.room_bytes()
        due = self._steps >= self._every_steps or time.monotonic() - self._sent_at >= self._every_s
        return room_bytes if due else 0

    def _send(self, room_bytes: int) -> bool:
        self._steps, self._sent_at = 0, time.monotonic()
        collection = self._collector.collect(room_bytes)
        if collection:
            self._outbox.put(collection)
        return collection is not None

    def _check_open(self) -> None:
        if self._closed:
            raise RequestError("This Streamer is closed. Make a new one, and resync() if training went on.")


def _describe(target: Target) -> dict[str, Any]:
    if not hasattr(target, "describe") or not hasattr(target, "apply"):
        raise RequestError(f"Streamer sends to a Client or a Predictor, not to {shown(target)}.")
    description = target.describe()
    return {"export": description["export"], "tables": description["tables"]}


def _check_positive(**options: object) -> None:
    for name, value in options.items():
        if not isinstance(value, Real) or not 0 < float(value) < math.inf:
            raise RequestError(f"`{name}` must be a finite number above zero, not {shown(value)}.")

"""The writer's thread that expires ids in the background."""

import time
import weakref
from collections.abc import Callable
from pathlib import Path

from tierserve.common.threads import Repeater
from tierserve.serving.folder.generations import manifest_stamp, read_manifest
from tierserve.serving.writes.expiry import MAX_IDLE_S

_PAUSE_RATIO = 9  # It pauses this many times as long as it worked, so that callers' writes come first.
_MIN_PAUSE_S = 0.01


class Sweeper:
    """Calls a write service's step of expiry again and again, while the folder has a table that expires.

    Args:
        folder: The model folder.
        step: A bound method, which returns how long its next call can wait. Its object is held only during
            a call, so that a service that is never closed can still be collected.
    """

    def __init__(self, folder: Path, step: Callable[[], float]) -> None:
        self._folder = folder
        self._step = weakref.WeakMethod(step)
        self._thread: Repeater | None = None
        self._stamp: object = None
        self._has_expiry = False

    def start(self) -> None:
        """Starts the thread, unless it has been started. Only the state's writer calls this."""
        if self._thread is None:
            self._thread = Repeater("tierserve-expire", "expires ids", self._step_and_pause, _MIN_PAUSE_S)
            self._thread.start()

    def close(self) -> None:
        if self._thread is not None:
            self._thread.stop()
            self._thread.join()

    def _step_and_pause(self) -> None:
        assert self._thread
        pause_s = MAX_IDLE_S  # after an error too
        started = time.monotonic()
        try:
            idle_s = self._step_if_needed(self._thread)
            worked_s = time.monotonic() - started
            pause_s = min(max(idle_s, _PAUSE_RATIO * worked_s), MAX_IDLE_S)
        finally:
            self._thread.stopped.wait(pause_s)

    def _step_if_needed(self, thread: Repeater) -> float:
        step = self._step()
        if step is None:
            thread.stop()
        elif self._folder_has_expiry():
            return step()
        return MAX_IDLE_S

    def _folder_has_expiry(self) -> bool:
        stamp = manifest_stamp(self._folder)
        if stamp is None:
            return False
        if stamp != self._stamp:
            self._has_expiry = any(table.expiry for table in read_manifest(self._folder).tables)
            self._stamp = stamp
        return self._has_expiry

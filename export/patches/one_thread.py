"""Patches that only the exporting thread sees. The caller's other threads may be training meanwhile."""

import contextlib
import inspect
import sys
import threading
from collections.abc import Iterator
from typing import TextIO
from unittest import mock


class _MethodByThread:
    """A method that is `ours` on the thread that made this, and `theirs` on any other."""

    def __init__(self, ours: object, theirs: object) -> None:
        self._thread = threading.get_ident()
        self._ours = ours
        self._theirs = theirs

    def __get__(self, instance: object, owner: type) -> object:
        method = self._theirs
        if threading.get_ident() == self._thread:
            method = self._ours
        return method.__get__(instance, owner)  # type: ignore[attr-defined]


@contextlib.contextmanager
def methods_replaced(owner: type, **replacements: object) -> Iterator[None]:
    """Replace methods of a class, for this thread alone."""
    with contextlib.ExitStack() as stack:
        for name, ours in replacements.items():
            theirs = inspect.getattr_static(owner, name)
            stack.enter_context(mock.patch.object(owner, name, _MethodByThread(ours, theirs)))
        yield


class _MutedStream:
    """Drops what one thread writes to a stream."""

    def __init__(self, stream: TextIO) -> None:
        self.thread: int | None = threading.get_ident()
        self._stream = stream

    def write(self, text: str) -> int:
        if threading.get_ident() == self.thread:
            return len(text)
        return self._stream.write(text)

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)


@contextlib.contextmanager
def stderr_muted() -> Iterator[None]:
    """Drop what this thread prints to stderr."""
    muted = _MutedStream(sys.stderr)
    try:
        with mock.patch.object(sys, "stderr", muted):
            yield
    finally:
        muted.thread = None  # a log handler that was made meanwhile keeps this stream

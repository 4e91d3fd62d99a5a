"""Silence one thread's warnings. Python's `catch_warnings` would silence the caller's other threads too."""

import contextlib
import threading
import warnings
from collections.abc import Iterator


class _FromThisThread:
    """Takes the place of a warning filter's pattern, and matches whatever one thread warns of."""

    def __init__(self) -> None:
        self.thread: int | None = threading.get_ident()

    def match(self, _message: str) -> bool:
        return threading.get_ident() == self.thread


@contextlib.contextmanager
def warnings_ignored() -> Iterator[None]:
    """Ignore the warnings of this thread, and of no other."""
    pattern = _FromThisThread()
    ignore = ("ignore", pattern, Warning, None, 0)
    filters: list[object] = warnings.filters  # type: ignore[assignment]
    filters.insert(0, ignore)
    try:
        yield
    finally:
        pattern.thread = None  # another thread may have copied the list meanwhile
        with contextlib.suppress(ValueError):  # or emptied it
            filters.remove(ignore)

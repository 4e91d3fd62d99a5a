"""What a long export is doing: bars on a terminal, and else a log line now and then."""

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

log = logging.getLogger("tierserve.progress")
_LINE_EVERY_S = 10


class _Lines:
    def __init__(self, title: str, total: int) -> None:
        self._title, self._total, self._done, self._said = title, total, 0, time.monotonic()

    def advance(self, done: int) -> None:
        self._done += done
        if time.monotonic() - self._said >= _LINE_EVERY_S:
            self._said = time.monotonic()
            log.info("%s: %d%%", self._title, 100 * self._done // self._total)


@contextlib.contextmanager
def step(title: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Yields a function that counts work done, out of `total`."""
    console = Console(file=sys.stderr)
    if not console.is_terminal:
        log.info("%s", title)
        yield _Lines(title, total or 1).advance
        return
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
    )
    with Progress(*columns, console=console, redirect_stdout=False, redirect_stderr=False) as progress:
        task = progress.add_task(f"{title:<28}", total=total)
        yield lambda done: progress.advance(task, done)
        progress.update(task, total=1, completed=1)

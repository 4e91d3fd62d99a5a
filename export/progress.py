"""Show what a long export is doing: as bars on a terminal, and elsewhere as a log line now and then."""

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

log = logging.getLogger("tierserve.progress")
_LINE_EVERY_S = 10


@contextlib.contextmanager
def step(title: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Show one step of the work while the `with` block runs.

    Args:
        title: What the step does, such as "Quantizing the tables".
        total: How many units of work it has, if that is known.

    Yields:
        A function to call with the number of units that were just finished.
    """
    console = Console(file=sys.stderr)
    if not console.is_terminal:
        log.info("%s", title)
        yield _LoggedProgress(title, total or 1).advance
        return
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
    )
    with Progress(*columns, console=console, redirect_stdout=False, redirect_stderr=False) as progress:
        task = progress.add_task(f"{title:<28}", total=total)
        yield partial(progress.advance, task)
        progress.update(task, total=1, completed=1)


class _LoggedProgress:
    def __init__(self, title: str, total: int) -> None:
        self._title = title
        self._total = total
        self._done = 0
        self._logged_at = time.monotonic()

    def advance(self, units: int) -> None:
        self._done += units
        if time.monotonic() - self._logged_at >= _LINE_EVERY_S:
            self._logged_at = time.monotonic()
            log.info("%s: %d%%", self._title, 100 * self._done // self._total)

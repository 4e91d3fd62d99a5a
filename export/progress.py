"""What a long export is doing: bars on a terminal, and a log line for each step."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

log = logging.getLogger("tierserve.progress")


@contextlib.contextmanager
def step(title: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Yields a function that counts work done, out of `total`."""
    console = Console(file=sys.stderr)
    if not console.is_terminal:
        log.info("%s", title)
        yield lambda done: None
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

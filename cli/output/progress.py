"""Shows the progress of long commands on standard error."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress


def progress_bar(hidden: bool = False) -> "Progress":
    """Return a bar that counts a file's rows. It is drawn on a terminal and nowhere else."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeRemainingColumn

    console = Console(stderr=True)
    return Progress(
        "{task.description}",
        BarColumn(),
        "{task.completed:,.0f} rows",
        TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=hidden or not console.is_terminal,
    )


@contextmanager
def print_export_progress() -> Iterator[None]:
    """Print the steps of an export or a reshard even where there is no terminal, as in a job's log."""
    logger = logging.getLogger("tierserve.progress")
    handler = logging.StreamHandler(sys.stderr)
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)

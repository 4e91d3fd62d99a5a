"""What a command needs that runs for minutes and writes files."""

import contextlib
import logging
import signal
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def long_run() -> Iterator[None]:
    """Progress is printed even without a terminal, and SIGTERM unwinds and cleans up as Ctrl-C does."""
    progress, handler = logging.getLogger("tierserve.progress"), logging.StreamHandler(sys.stderr)
    progress.setLevel(logging.INFO)
    progress.addHandler(handler)
    stops = (signal.SIGINT, signal.SIGTERM)  # a shell starts background jobs with SIGINT ignored
    former = [signal.signal(stop, signal.default_int_handler) for stop in stops]
    try:
        yield
    except KeyboardInterrupt:
        print("Stopped. Nothing half-written is left.", file=sys.stderr)
        sys.exit(130)
    finally:
        progress.removeHandler(handler)
        for stop, action in zip(stops, former, strict=True):
            signal.signal(stop, action)

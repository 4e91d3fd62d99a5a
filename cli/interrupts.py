"""Lets Ctrl-C and SIGTERM stop a command cleanly."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_INTERRUPTED_STATUS = 130  # what a shell reports for Ctrl-C


def raise_on_stop_signals() -> None:
    """Make SIGINT and SIGTERM raise KeyboardInterrupt, so that the command unwinds and cleans up.

    SIGINT needs it too, since a shell starts background jobs with that signal ignored.
    """
    for stop in _STOP_SIGNALS:
        signal.signal(stop, signal.default_int_handler)


@contextmanager
def exit_when_interrupted() -> Iterator[None]:
    """Run a block that removes its unfinished files as it unwinds. On a stop signal, say so and exit."""
    former_handlers = {stop: signal.getsignal(stop) for stop in _STOP_SIGNALS}
    raise_on_stop_signals()
    try:
        yield
    except KeyboardInterrupt:
        print("Stopped. Nothing half-written is left.", file=sys.stderr)
        sys.exit(_INTERRUPTED_STATUS)
    finally:
        for stop, handler in former_handlers.items():
            signal.signal(stop, handler)

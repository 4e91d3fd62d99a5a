"""What a worker tells the launcher. Each event is one line, which passes through TorchServe's log."""

import json
import re
import sys
from enum import StrEnum
from typing import NamedTuple


class EventKind(StrEnum):
    READY = "ready"  # The model has loaded. The text is the worker's process id.
    FAILED = "failed"  # The model could not be loaded. The text says why.
    WARNING = "warning"  # The text is a message for whoever runs the server.


class WorkerEvent(NamedTuple):
    kind: EventKind
    text: str


_EVENT_LINE = re.compile(rf'\[tierserve\] (?P<kind>{"|".join(EventKind)}) (?P<quoted_text>".*")')


def send(kind: EventKind, text: str) -> None:
    """Writes an event to this worker's output."""
    # JSON keeps it to one line of ASCII, so that a caller's text can't pose as another event or a metric.
    sys.stderr.write(f"\n[tierserve] {kind} {json.dumps(text)}\n")
    sys.stderr.flush()


def parse(line: str) -> WorkerEvent | None:
    """Returns the event on a line of TorchServe's log, or None for any other line."""
    match = _EVENT_LINE.fullmatch(line)
    if match is None:
        return None
    try:
        text = json.loads(match["quoted_text"])
    except ValueError:  # Another thread's output cut into the line.
        return None
    return WorkerEvent(EventKind(match["kind"]), text)

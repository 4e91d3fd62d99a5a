"""What a worker tells the launcher, as single lines that pass through TorchServe's log."""

import json
import re
import sys
from typing import NamedTuple

_EVENT = re.compile(r'\[tierserve\] (ready|failed|warning) (".*")')


class Event(NamedTuple):
    kind: str  # "ready", with the worker's process id; "failed" or "warning", with a message
    text: str


def send(kind: str, text: str) -> None:
    # JSON keeps it to one line of ASCII, so that a caller's text can't pose as another event or a metric.
    sys.stderr.write(f"\n[tierserve] {kind} {json.dumps(text)}\n")
    sys.stderr.flush()


def parse(line: str) -> Event | None:
    match = _EVENT.fullmatch(line)
    try:
        return Event(match[1], json.loads(match[2])) if match else None
    except ValueError:  # cut into by another thread's output
        return None

"""What a worker tells the launcher. Each event is one line of the worker's output."""

import json
import re
import sys

import msgspec
from msgspec import Struct

from tierserve.common.notices import Notice
from tierserve.serving.http.metrics import Sample


class Ready(Struct, tag="ready"):
    """A worker has loaded its models."""

    pid: int


class Failed(Struct, tag="failed"):
    """A worker could not load a model."""

    reason: str


class Ended(Struct, tag="ended"):
    """A worker has ended, and another takes its place."""


class Message(Struct, tag="message"):
    """A worker's log record, for whoever runs the server."""

    level: int
    text: str
    notice: Notice | None = None


class Report(Struct, tag="report"):
    """A model's metrics. Those that add up are the increases since the worker's last report."""

    model: str
    samples: list[Sample]


Event = Ready | Failed | Ended | Message | Report

_EVENT_LINE = re.compile(r"\[tierserve\] (?P<kind>\w+) (?P<fields>\{.*\})")


def send(event: Event) -> None:
    """Writes an event to this process's output."""
    fields = msgspec.to_builtins(event)
    kind = fields.pop("type")
    # JSON keeps it to one line of ASCII, so that a caller's text can't pose as another event or a metric.
    sys.stderr.write(f"\n[tierserve] {kind} {json.dumps(fields)}\n")
    sys.stderr.flush()


def parse(line: str) -> Event | None:
    """Returns the event on a line of a server's output, or None for any other line."""
    match = _EVENT_LINE.fullmatch(line)
    if match is None:
        return None
    try:
        event: Event = msgspec.convert(json.loads(match["fields"]) | {"type": match["kind"]}, Event)
    except ValueError:  # Another thread's output cut into the line.
        return None
    return event

"""The log on standard error: as plain text, or as one JSON object a line."""

import json
import logging
import sys
from datetime import UTC, datetime

from tierserve.cli.output.text import printable

logger = logging.getLogger("tierserve")


class _StderrHandler(logging.Handler):
    as_json = False

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING and not hasattr(record, "fields"):
            return  # Of the lesser records, only a server's events are for this log.
        level = record.levelname.lower()
        message = self.format(record)
        if self.as_json:
            time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
            fields = getattr(record, "fields", {})
            line = json.dumps({"time": time, "level": level, **fields, "message": message})
        else:
            line = f"{level}: {printable(message)}"
        sys.stderr.write(f"{line}\n")  # In one piece, since several threads log.


_handler = _StderrHandler()


def show_warnings() -> None:
    """Print each warning and error as `warning: ...`, with its control characters escaped."""
    logger.addHandler(_handler)
    logger.propagate = False  # Libraries add root handlers, which would print each warning again.


def show_server_events(as_json: bool) -> None:
    """Also print what a server logs when nothing is wrong, such as a deploy."""
    logger.getChild("serving.servers").setLevel(logging.INFO)
    _handler.as_json = as_json

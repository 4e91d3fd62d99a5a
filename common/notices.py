"""What an operator wants a log line for, though nothing is wrong: a deploy, a rollback, a compaction."""

import logging
from pathlib import Path
from typing import Literal, NamedTuple

logger = logging.getLogger("tierserve")

NoticeKind = Literal["deploy", "rollback", "compaction"]


class Notice(NamedTuple):
    """What a log record has as its `notice` attribute."""

    kind: NoticeKind
    state: str  # The state folder, by which a server tells which of its models is meant.
    details: dict[str, object]


def notify(kind: NoticeKind, state: Path, message: str, **details: object) -> None:
    """Logs a message at the level INFO. The details repeat its figures, for a log in JSON."""
    logger.info("%s", message, extra={"notice": Notice(kind, str(state), details)})

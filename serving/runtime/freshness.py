"""`min_version`: a prediction that must see a write which was sent to another replica."""

from collections.abc import Sequence
from numbers import Integral
from typing import TypeGuard

from tierserve.common.errors import RequestError, UnavailableError, shown
from tierserve.serving.messages import Query

WAIT_S = 0.25  # for such a write to arrive. It is short, since the rest of the batch waits too.
POLL_S = 0.002


def newest_version_asked(queries: Sequence[Query]) -> int:
    """The highest valid `min_version` among the queries, or 0."""
    newest = 0
    for query in queries:
        if query.min_version is not None and _is_version(query.min_version):
            newest = max(newest, int(query.min_version))
    return newest


def check_min_version(asked: object, version: int) -> None:
    if not _is_version(asked):
        raise RequestError(f"'min_version' must be a write's version, not {shown(asked)}.")
    if int(asked) > version:
        raise UnavailableError(
            f"Version {int(asked)} was asked for, and this server is at {version}. Try again."
        )


def _is_version(value: object) -> TypeGuard[Integral]:
    return isinstance(value, Integral) and not isinstance(value, bool) and 0 <= int(value) < 2**63

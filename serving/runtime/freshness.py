"""`min_version`: a prediction that must see a write which was sent to another replica."""

import time
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

from tierserve.common.errors import RequestError, TierserveError, UnavailableError, shown
from tierserve.serving.messages import Query

WAIT_S = 0.25  # short, since the rest of the batch waits too
_POLL_S = 0.002


def await_versions(queries: Sequence[Query], version: Callable[[], int]) -> dict[int, TierserveError]:
    """Wait for the versions that the queries ask for. Returns the refusals, by query."""
    asked = {number: q.min_version for number, q in enumerate(queries) if q.min_version is not None}
    if not asked:
        return {}
    wanted = {number: int(value) for number, value in asked.items() if _is_version(value)}
    deadline_s = time.monotonic() + WAIT_S
    while (now := version()) < max(wanted.values(), default=0) and time.monotonic() < deadline_s:
        time.sleep(_POLL_S)
    refusals: dict[int, TierserveError] = {}
    for number, value in asked.items():
        if number not in wanted:
            refusals[number] = RequestError(f"'min_version' must be a write's version, not {shown(value)}.")
        elif wanted[number] > now:
            refusals[number] = UnavailableError(
                f"Version {wanted[number]} was asked for, and this server is at {now}. Try again."
            )
    return refusals


def _is_version(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and 0 <= int(value) < 2**63

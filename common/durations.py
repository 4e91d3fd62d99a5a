"""Lengths of time as people write and read them."""

import re

from tierserve.common.errors import RequestError, shown

_UNIT_SECONDS = {"d": 86_400, "h": 3_600, "m": 60, "s": 1}
_DURATION = re.compile(r"(?P<number>[0-9]{1,9}(?:\.[0-9]{1,9})?) *(?P<unit>[smhd])")


def parse_duration(text: object) -> float:
    """Return the seconds in a duration such as '90s', '15m', '1.5h' or '30d'.

    Raises:
        RequestError: The text is not a duration above zero. A bare number is none, since it has no unit.
    """
    match = _DURATION.fullmatch(str(text).strip())
    if not match or float(match["number"]) == 0:
        raise RequestError(f"{shown(text)} is not a length of time. Write it like 90s, 15m, 12h or 30d.")
    return float(match["number"]) * _UNIT_SECONDS[match["unit"]]


def format_duration(seconds: float) -> str:
    """Return a duration in the largest unit that it is a whole number of, such as '30d' or '90s'."""
    for unit, unit_seconds in _UNIT_SECONDS.items():
        if seconds % unit_seconds == 0:
            return f"{seconds // unit_seconds:.0f}{unit}"
    return f"{seconds:g}s"

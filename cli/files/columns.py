"""Finds the column, or the numbered columns, that a name stands for."""

import re
from collections.abc import Sequence

from tierserve.common.errors import RequestError, shown

_NUMBERED = re.compile(r"(.*?)[_.[]?([0-9]{1,6})]?")


def folded(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def stem(column: str) -> str | None:
    """`dense` for `dense_3`, `dense.3`, `dense3` or `dense[3]`."""
    match = _NUMBERED.fullmatch(folded(column))
    return match[1] if match else None


def named(columns: Sequence[str], name: str) -> str | None:
    """The one column with that name, exactly or else but for letter case and spaces."""
    found = [c for c in columns if c == name] or [c for c in columns if folded(c) == folded(name)]
    if len(found) > 1:
        raise RequestError(f"{len(found)} columns are named {shown(name)}. Keep one.")
    return found[0] if found else None


def numbered(columns: Sequence[str], name: str) -> list[str]:
    """The columns name_0, name_1, ... (or from 1), in the order of their numbers."""
    matches = ((_NUMBERED.fullmatch(folded(column)), column) for column in columns)
    found = sorted((int(match[2]), column) for match, column in matches if match and match[1] == folded(name))
    first = min(found[0][0], 1) if found else 0
    for expected, (number, column) in enumerate(found, first):
        if number != expected:
            raise RequestError(f"The numbered columns skip or repeat a number at {shown(column)}.")
    return [column for _, column in found]

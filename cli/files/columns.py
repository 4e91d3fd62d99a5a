"""Finds the column, or the numbered columns, that a name stands for."""

import re
from collections.abc import Sequence

from tierserve.common.errors import RequestError, choices, shown

_NUMBERED_NAME = re.compile(r"(?P<stem>.*?)[_.[]?(?P<number>[0-9]{1,6})]?")


def normalized(name: str) -> str:
    """Return the form in which names are compared: `user_id` for ` User ID` or `user-id`."""
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def stem_of(column: str) -> str | None:
    """Return `dense` for `dense_3`, `dense.3`, `dense3` or `dense[3]`, and None if no number ends it."""
    match = _NUMBERED_NAME.fullmatch(normalized(column))
    if match is None:
        return None
    return match["stem"]


def find_column(columns: Sequence[str], name: str) -> str | None:
    """Return the column with exactly that name, or else the one that differs only in case and spaces.

    Raises:
        RequestError: Several columns have the name.
    """
    found = [column for column in columns if column == name]
    if not found:
        found = [column for column in columns if normalized(column) == normalized(name)]
    if not found:
        return None
    if len(found) > 1:
        raise RequestError(f"{len(found)} columns are named {shown(name)}. Keep one.")
    return found[0]


def require_column(columns: Sequence[str], name: str, *other_names: str) -> str:
    """Return the column of the first name that has one.

    Raises:
        RequestError: None of the names has a column.
    """
    for candidate in (name, *other_names):
        column = find_column(columns, candidate)
        if column is not None:
            return column
    raise no_such_column(columns, name)


def no_such_column(columns: Sequence[str], name: str) -> RequestError:
    shortened = [column[:40] for column in columns]
    return RequestError(f"there is no column {shown(name)}. {choices(name, shortened)}")


def find_numbered_columns(columns: Sequence[str], name: str) -> list[str]:
    """Return the columns name_0, name_1, ..., in the order of their numbers, which may also start at 1.

    Raises:
        RequestError: A number is skipped or repeated.
    """
    found = []
    for column in columns:
        match = _NUMBERED_NAME.fullmatch(normalized(column))
        if match and match["stem"] == normalized(name):
            found.append((int(match["number"]), column))
    found.sort()

    ordered: list[str] = []
    expected = 1
    for number, column in found:
        if not ordered and number == 0:
            expected = 0
        if number != expected:
            raise RequestError(f"The numbered columns skip or repeat a number at {shown(column)}.")
        ordered.append(column)
        expected += 1
    return ordered

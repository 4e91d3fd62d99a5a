"""Repeatable flags of the form [GLOB=]VALUE, which give each table its own value."""

import re
from typing import NamedTuple

from typer import Option
from typer.models import OptionInfo

from tierserve.common.errors import RequestError, shown

_GLOB_AND_VALUE = re.compile(r"(?P<key>.*)=(?P<value>.*)")
_THOUSANDS_COMMA = re.compile(r",(?=\d{3}\b)")


class _FlagItem(NamedTuple):
    text: str  # as the user typed it
    key: str
    value: str
    is_bare: bool  # whether the user gave no key


def per_table_option(metavar: str, help: str) -> OptionInfo:
    """Declare such a flag."""
    option: OptionInfo = Option(metavar=f"[GLOB=]{metavar}", help=f"{help} Repeatable.")
    return option


def parse_per_table(
    flag: str, texts: list[str] | None, pattern: re.Pattern[str] = _GLOB_AND_VALUE, bare_key: str = "*"
) -> dict[str, str] | None:
    """Return a flag's values by glob, or None if the flag was not given.

    Args:
        flag: The flag's name, for messages.
        texts: What followed each use of the flag.
        pattern: Splits a text into the groups `key` and `value`. A text that it doesn't match is bare.
        bare_key: The key of a bare value, which is for whatever no other item names.

    Raises:
        RequestError: A key is given twice.
    """
    if not texts:
        return None
    return {item.key: item.value.strip() for item in _items(flag, texts, pattern, bare_key)}


def parse_counts_per_table(flag: str, texts: list[str] | None) -> dict[str, int] | None:
    """Do as `parse_per_table` does, for whole numbers such as 1000 or 1,000."""
    if not texts:
        return None
    counts = {}
    for item in _items(flag, texts, _GLOB_AND_VALUE, bare_key="*"):
        try:
            counts[item.key] = int(_THOUSANDS_COMMA.sub("", item.value))
        except ValueError:
            raise RequestError(
                f"{flag} {shown(item.text)}: {shown(item.value)} is not a whole number."
            ) from None
    return counts


def _items(flag: str, texts: list[str], pattern: re.Pattern[str], bare_key: str) -> list[_FlagItem]:
    items: dict[str, _FlagItem] = {}
    for text in texts:
        match = pattern.fullmatch(text)
        if match:
            item = _FlagItem(text, match["key"].strip(), match["value"], is_bare=False)
        else:
            item = _FlagItem(text, bare_key, text, is_bare=True)
        if item.key in items:
            raise RequestError(f"{flag} is given twice for {shown(item.key)}. Give it once.")
        items[item.key] = item
    # The first glob that matches a table wins, so the bare value goes last.
    return sorted(items.values(), key=lambda item: item.is_bare)

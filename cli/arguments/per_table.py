"""Repeatable flags of the form [GLOB=]VALUE, which give each table its own value."""

import re
from typing import NamedTuple

from typer import Option
from typer.models import OptionInfo

from tierserve.common.errors import RequestError, shown

_GLOB_AND_VALUE = re.compile(r"(?P<key>.*)=(?P<value>.*)")
GLOB_AND_PATH = re.compile(r"(?P<key>[^=/]*)=(?P<value>.*)")  # A path may have an equals sign too.
_THOUSANDS_COMMA = re.compile(r",(?=\d{3}\b)")
_STARTS_AS_NUMBER = re.compile(r"\s*[-+]?\d")
_BOOLEANS = {"true": True, "false": False}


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
    return {item.key: _count(flag, item) for item in _items(flag, texts, _GLOB_AND_VALUE, bare_key="*")}


def parse_capacities(flag: str, texts: list[str] | None) -> dict[str, int | bool] | None:
    """Do as `parse_counts_per_table` does, and take 'true' and 'false' too. A glob alone means 'true'."""
    if not texts:
        return None
    spelled_out = []
    for text in texts:
        is_value = text.strip().lower() in _BOOLEANS or _STARTS_AS_NUMBER.match(text)
        if "=" not in text and not is_value:
            text += "=true"
        spelled_out.append(text)

    capacities: dict[str, int | bool] = {}
    for item in _items(flag, spelled_out, _GLOB_AND_VALUE, bare_key="*"):
        word = item.value.strip().lower()
        if word in _BOOLEANS:
            capacities[item.key] = _BOOLEANS[word]
        else:
            capacities[item.key] = _count(flag, item, remedy=" Give one, or 'true' to let the table grow.")
    return capacities


def parse_ids(flag: str, texts: list[str] | None) -> dict[str, str | None] | None:
    """Return the table that each input or output is said to hold the ids of, or None for 'none'."""
    if not texts:
        return None
    tables: dict[str, str | None] = {}
    for item in _items(flag, texts, _GLOB_AND_VALUE, bare_key=""):
        if item.is_bare:
            raise RequestError(
                f"{flag} {shown(item.text)}: give an input or output and a table, as NAME=TABLE."
            )
        tables[item.key] = item.value.strip()
        if item.value.strip().lower() in ("none", ""):
            tables[item.key] = None
    return tables


def _count(flag: str, item: _FlagItem, remedy: str = "") -> int:
    try:
        return int(_THOUSANDS_COMMA.sub("", item.value))
    except ValueError:
        raise RequestError(
            f"{flag} {shown(item.text)}: {shown(item.value)} is not a whole number.{remedy}"
        ) from None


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

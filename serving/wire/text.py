"""JSON from anyone: its size is checked before it becomes Python objects, and integers stay exact."""

import codecs
import json
import re
from collections import Counter
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from typing import Any, TypeVar

import msgspec
import numpy as np

from tierserve.common.errors import LimitError, RequestError, shown
from tierserve.serving.messages import MAX_NESTING

MAX_CONTAINERS = 4_000_000  # two bytes of JSON can cost a worker 60 of memory

T = TypeVar("T")

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}":'))
_SMALL_OUTLINE = 8192
_STRING = re.compile(rb'"[^"]*"')
_STEPS = bytes.maketrans(b'[{]}:"', b"\x01\x01\xff\xff\x00\x00")  # as int8: +1, -1, 0


def loads(text: bytes) -> Any:
    """Any JSON value. Raises RequestError unless `text` has exactly one meaning."""
    text = _as_utf8(text)
    keys = _checked_keys(text)
    try:
        value = _decode(text, Any)
    except RequestError as error:
        value = _with_non_finite(text, error)
    if not _has_keys(value, keys):
        json.loads(text, object_pairs_hook=_refuse_repeats, parse_int=str)
    return value


def loads_as(text: bytes, kind: type[T]) -> T:
    _checked_keys(text)
    value: T = _decode(text, kind)
    return value


def _as_utf8(text: bytes) -> bytes:
    encoding = json.detect_encoding(text)
    if encoding == "utf-8":
        return text
    try:
        return codecs.decode(text, encoding).encode()
    except UnicodeError:
        raise RequestError("This is not JSON text. Send JSON in UTF-8.") from None


def _checked_keys(text: bytes) -> int:
    """How many keys the text has, if its size and depth are within the limits."""
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    outline = text.translate(None, _NOT_STRUCTURE)
    return _check_small_outline(outline) if len(outline) < _SMALL_OUTLINE else _check_outline(outline)


def _check_outline(outline: bytes) -> int:
    # Dropping adjacent quotes leaves the regular expression only the strings that hold brackets.
    structure = _STRING.sub(b"", outline.replace(b'""', b""))
    containers = structure.count(b"[") + structure.count(b"{")
    if containers > MAX_CONTAINERS:
        raise LimitError(
            f"The JSON holds {containers:,} lists and objects; the limit is {MAX_CONTAINERS:,}. "
            'Send fewer examples, or features as {"values", "lengths"}.'
        )
    if containers > MAX_NESTING:
        steps = np.frombuffer(structure.translate(_STEPS), np.int8)
        if steps.cumsum(dtype=np.int32).max() > MAX_NESTING:
            raise LimitError(f"The JSON is nested too deeply; the limit is {MAX_NESTING} levels.")
    return structure.count(b":")


_check_small_outline = lru_cache(256)(_check_outline)  # requests differ in their numbers, seldom in outline


def _decode(text: bytes, kind: Any) -> Any:
    try:
        return msgspec.json.decode(text, type=kind)
    except UnicodeError:
        raise RequestError("The JSON is not valid UTF-8. Save or send it as UTF-8.") from None
    except msgspec.ValidationError as error:
        raise RequestError(f"The JSON has a wrong value: {error}.") from None
    except msgspec.DecodeError as error:
        raise RequestError(f"This is not valid JSON: {_explained(text, str(error))}") from None


def _explained(text: bytes, reason: str) -> str:
    reason = reason.removeprefix("JSON is malformed: ")
    if not (position := re.search(r"\(byte (\d+)\)", reason)):
        return f"{reason}."
    start = max(int(position[1]) - 15, 0)
    near = text[start : start + 30].decode(errors="replace")
    return f"{reason}, near {shown(near)}."


def _with_non_finite(text: bytes, refusal: RequestError) -> Any:
    """Python writes NaN and Infinity. A model that doesn't take them refuses them by the input's name."""
    if b"NaN" in text or b"Infinity" in text:
        with suppress(ValueError):
            value = json.loads(text)
            msgspec.json.encode(value)  # refuses the lone surrogates that `json` lets by
            return value
    raise refusal


def _has_keys(value: Any, keys: int) -> bool:
    """Judges a list by its first item, so it can count too few, which only costs a second look."""
    level = [value]
    while level:
        objects = [each for each in level if type(each) is dict]
        if not (keys := keys - sum(map(len, objects))):
            return True
        lists = [each for each in level if type(each) is list and each and type(each[0]) is dict]
        level = list(chain(*lists, *map(dict.values, objects)))
    return False


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> None:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise RequestError(f"The key {shown(key)} appears {count} times in one JSON object. Keep one.")

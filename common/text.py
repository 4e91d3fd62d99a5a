"""Finds the encoding of a user's text file."""

import json
import math

from tierserve.common.errors import RequestError, shown

BYTE_ORDER_MARK = "\ufeff"

# Left to choose among all that it knows, charset-normalizer reads Windows-1252's "Señor" as cp1250.
# It tries UTF-16 and UTF-32 only after a byte-order mark. Latin-1 has the five bytes that Windows-1252 lacks.
_ASSUMED_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]


def guess_encoding(data: bytes) -> str:
    """Return the name of the codec that reads `data`, which must not end within a character."""
    if data.startswith(b"\0") or data[1:2] == b"\0":
        # UTF-16 or UTF-32 without a byte-order mark, which charset-normalizer can't tell from ids in UTF-8.
        return json.detect_encoding(data)
    import charset_normalizer  # Imported here, so that `tierserve --help` and `Client` start quickly.

    # The library scores how much a text looks like prose, which ids and keys don't. Scoring a single byte,
    # with no threshold, leaves only the question of what decodes, so valid UTF-8 is always read as UTF-8.
    matches = charset_normalizer.from_bytes(
        data,
        cp_isolation=_ASSUMED_ENCODINGS,
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        preemptive_behaviour=False,
    )
    return matches[0].encoding  # The best comes first, and Latin-1 matches any bytes.


def check_encoding(name: str) -> None:
    """Raise a RequestError unless Python has a text encoding of that name."""
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise RequestError(
            f"{shown(name)} is not a known text encoding. Give a name such as utf-8, utf-16-le or cp1251."
        ) from None

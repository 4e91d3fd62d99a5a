"""Turns the bytes of a user's file into text."""

import math

from tierserve.common.errors import RequestError, shown

BYTE_ORDER_MARK = "\ufeff"

# Left to choose among all that it knows, charset-normalizer reads Windows-1252's "Señor" as cp1250.
# It tries UTF-16 and UTF-32 only after a byte-order mark. Latin-1 has the five bytes that Windows-1252 lacks.
_ASSUMED_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]


def guess_encoding(data: bytes) -> str:
    """Return the name of the codec that reads `data`, which must not end within a character."""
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


def decode_text(data: bytes, encoding: str | None = None) -> str:
    """Return the text of a user's file, without its byte-order mark.

    Args:
        data: The file's bytes.
        encoding: The file's encoding. Without it, the file may be UTF-8, Windows-1252, or UTF-16 or
            UTF-32 with a byte-order mark.

    Raises:
        RequestError: The encoding is unknown, or the bytes are not text in it. The caller adds the
            file's name to the message.
    """
    if encoding is None:
        encoding = guess_encoding(data)
    check_encoding(encoding)
    try:
        return data.decode(encoding).removeprefix(BYTE_ORDER_MARK)
    except UnicodeError:
        raise RequestError(f"it is not {encoding} text. Save it as UTF-8.") from None


def check_encoding(name: str) -> None:
    """Raise a RequestError unless Python has a text encoding of that name."""
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise RequestError(
            f"{shown(name)} is not a known text encoding. Give a name such as utf-8, utf-16-le or cp1251."
        ) from None

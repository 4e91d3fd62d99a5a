"""Turns the bytes of a user's file into text."""

import math

from tierserve.common.errors import RequestError

# Left to choose among all that it knows, charset-normalizer reads Windows-1252's "Señor" as cp1250.
_ASSUMED_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]


def decode_text(data: bytes, encoding: str | None = None) -> str:
    """Returns the text of a user's file, without its byte-order mark.

    Args:
        data: The file's bytes.
        encoding: The file's encoding. Without it, the file may be UTF-8, UTF-16 or Windows-1252.

    Raises:
        RequestError: The bytes are not text in that encoding. The caller adds the file's name.
    """
    import charset_normalizer  # Imported here to keep `tierserve --help` and `Client` quick to start.

    candidates = [encoding] if encoding else _ASSUMED_ENCODINGS
    # The library scores how much a text looks like prose, which ids and keys don't. With these settings
    # the score decides nothing, so valid UTF-8 is always read as UTF-8.
    match = charset_normalizer.from_bytes(
        data, cp_isolation=candidates, threshold=math.inf, steps=1, chunk_size=1, preemptive_behaviour=False
    ).best()
    if match is None:
        expected = encoding or "UTF-8, UTF-16 or Windows-1252"
        raise RequestError(f"it is not {expected} text. Save it as UTF-8.")
    return str(match)

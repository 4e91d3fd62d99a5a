"""Byte counts as people write and read them."""

import re

from tierserve.common.errors import RequestError, shown

_UNITS = ["B", "KB", "MB", "GB", "TB"]
_SIZE = re.compile(r"(?P<number>\d+(?:\.\d+)?)\s*(?:(?P<prefix>[KMGT])I?)?B?")


def parse_size(size: str | int) -> int:
    """Return the bytes in a size such as '256MB', '1.5 GiB' or 4096.

    Units are powers of 1024, as memory is sold.

    Raises:
        RequestError: The text is not a size.
    """
    match = _SIZE.fullmatch(str(size).strip().upper())
    if not match:
        raise RequestError(f"{shown(size)} is not a size. Write it like 512MB or 1.5GB.")
    prefix = match["prefix"] or ""
    power = _UNITS.index(f"{prefix}B")
    return int(float(match["number"]) * 1024**power)


def format_size(size: float) -> str:
    """Return a number of bytes in the largest unit that it fills, such as '512 B', '1.5 GB' or '188 KB'."""
    power = 0
    while size >= 1024 and power < len(_UNITS) - 1:
        size /= 1024
        power += 1
    if power > 0 and size < 100:
        return f"{size:.1f} {_UNITS[power]}"
    return f"{size:.0f} {_UNITS[power]}"

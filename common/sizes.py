"""Byte counts as people write and read them."""

import re

from tierserve.common.errors import RequestError, shown

_UNITS = ["B", "KB", "MB", "GB", "TB"]


def parse_size(size: str | int) -> int:
    """Bytes in '256MB', '1.5 GiB' or 4096. Units are powers of 1024, as memory is sold."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([KMGT])I?)?B?", str(size).strip().upper())
    if not match:
        raise RequestError(f"{shown(size)} is not a size. Write it like 512MB or 1.5GB.")
    return int(float(match[1]) * 1024 ** _UNITS.index((match[2] or "") + "B"))


def format_size(size: float) -> str:
    power = 0
    while size >= 1024 and power < len(_UNITS) - 1:
        size, power = size / 1024, power + 1
    return f"{size:.{1 if power and size < 100 else 0}f} {_UNITS[power]}"

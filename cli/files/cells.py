"""Ids and numbers from a table's cells. A cell with two readings is refused, never guessed."""

import re
from typing import Any

from tierserve.common.errors import RequestError, shown

_NOTHING = {"", "null", "none", "na", "n/a", "#n/a", "nan", "\\n"}
_WHOLE = re.compile(r"([+-]?[0-9]{1,30})(?:\.0{1,2}|\.0{4,})?")  # "7.000" may be seven thousand
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}(?:,[0-9]{3})+")
_SEPARATOR = re.compile(r"\s*(?:[|;]|,\s)\s*|\s+", re.ASCII)
_TRUTH = {"true": 1.0, "false": 0.0}


def is_nothing(cell: str) -> bool:
    return cell.strip().lower() in _NOTHING


def whole(cell: Any) -> int:
    """An id, exactly."""
    if type(cell) is int:
        return cell
    if type(cell) is float and cell.is_integer() and abs(cell) < 2**53:
        return int(cell)
    if isinstance(cell, str) and (match := _WHOLE.fullmatch(_bare(cell))):
        return int(match[1])
    rounded = re.search(r"[0-9][eE]\+?[0-9]", str(cell))
    hint = " A spreadsheet or a float has rounded it: save ids as text." if rounded else ""
    raise RequestError(f"{shown(cell)} is not a whole number written in plain digits.{hint}")


def bag(cell: str) -> list[int]:
    """The ids in a cell such as `7`, `1 2 3`, `1|2|3`, `1,2,3` or `[1, 2, 3]`."""
    cell = _bare(cell)
    if is_nothing(cell):
        return []
    if _THOUSANDS.fullmatch(cell) or re.fullmatch(r"[0-9]+,0+", cell):
        raise RequestError(
            f"{shown(cell)} may be one id or several. Write one in plain digits, several as [1,2] or 1 2."
        )
    return [whole(item) for item in _items(cell, lone_commas_part=True)]


class Numbers:
    """Reads the numbers of one file, which may have a decimal point or a decimal comma but not both."""

    def __init__(self) -> None:
        self._mark = ""

    def vector(self, cell: str, size: int | None) -> list[float]:
        """The numbers in one cell, which should hold `size` of them if that is known."""
        cell = _bare(cell)
        return [] if is_nothing(cell) else self.each(_items(cell, size != 1 and self._mark != ","))

    def each(self, cells: list[str]) -> list[float]:
        joined = "".join(cells)
        if "." in joined:
            self._see(".")
        try:
            if "_" not in joined:  # which Python would read past
                return list(map(float, cells))
        except ValueError:
            pass
        numbers = {cell: self._number(cell) for cell in sorted(cells, key=_is_ambiguous)}  # plain ones teach
        return [numbers[cell] for cell in cells]

    def _number(self, cell: str) -> float:
        text = _bare(cell)
        if _is_ambiguous(text) and self._mark != ",":
            raise RequestError(
                f"{shown(cell)} may have a decimal or a thousands comma. Save with decimal points."
            )
        try:
            number = _TRUTH.get(text.lower())
            if number is None:
                number = float(text.replace(",", ".").replace("_", "?"))
        except ValueError:
            problem = f"{shown(cell)} is not a plain number" if text else "a number is missing"
            raise RequestError(f"{problem}.") from None
        if "," in text:
            self._see(",")
        return number

    def _see(self, mark: str) -> None:
        if self._mark not in ("", mark):
            raise RequestError("the file has both decimal points and commas in its numbers. Use points only.")
        self._mark = mark


def _is_ambiguous(cell: str) -> bool:
    return bool(_THOUSANDS.fullmatch(cell.strip()))


def _bare(cell: str) -> str:
    """Without what spreadsheets add to keep digits as text, and with a plain minus."""
    cell = cell.strip().replace("\N{MINUS SIGN}", "-")
    if cell.startswith('="') and cell.endswith('"'):
        return cell[2:-1]
    return cell.removeprefix("'")


def _items(cell: str, lone_commas_part: bool) -> list[str]:
    """Where something else parts the items, as in `0,5 1,5`, a comma between digits is within an item."""
    text = re.sub(r"""[][(){}'"]""", " ", cell).strip() if cell[:1] in "[({" else cell
    if not (text := text.removesuffix(",")):
        return []
    items = _SEPARATOR.split(text)
    return text.split(",") if len(items) == 1 and lone_commas_part else items

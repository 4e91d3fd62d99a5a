"""Parses names from a table's cells. Each is taken as it stands, so "007" and "NA" stay what they are."""

import ast
import re

import msgspec

from tierserve.cli.files.cells import whole_number
from tierserve.common.errors import RequestError, shown

_KEPT_AS_TEXT = re.compile(r'="(?P<text>[^"]*)"')  # as a spreadsheet keeps leading zeros
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_PRINTED_LIST = re.compile(rf"\[\s*(?:(?:{_QUOTED})[,\s]*)*\]")  # as Python or NumPy prints one
_SEPARATOR_OF_NUMBERS = re.compile(r"[\s,;]")


def one_name(cell: object) -> str:
    """Return the one name in a cell. The number 7 means "7"."""
    if isinstance(cell, bytes):
        try:
            return cell.decode()
        except UnicodeDecodeError:
            raise RequestError(f"{shown(cell)} is not text in UTF-8.") from None
    if not isinstance(cell, str):
        return str(whole_number(cell))
    match = _KEPT_AS_TEXT.fullmatch(cell)
    if match:
        return match["text"]
    return cell


def name_bag(cell: str) -> list[str]:
    """Return the names in a cell such as `a`, `a|b` or `["a", "b"]`. An empty cell has none."""
    if not cell:
        return []
    if _is_bracketed(cell):
        return _listed_names(cell.strip())
    return one_name(cell).split("|")


def name_vector(cell: str) -> list[str]:
    """As `name_bag`, where several names are the rule. So `a b` is refused, and not taken for one."""
    if "|" not in cell and not _is_bracketed(cell) and _SEPARATOR_OF_NUMBERS.search(cell):
        raise RequestError(f'{shown(cell)} may be one name or several. Write names as a|b or ["a", "b"].')
    return name_bag(cell)


def _is_bracketed(cell: str) -> bool:
    return cell.lstrip().startswith("[") and cell.rstrip().endswith("]")


def _listed_names(cell: str) -> list[str]:
    try:
        return list(map(str, msgspec.json.decode(cell, type=list[str | int])))
    except (msgspec.DecodeError, UnicodeError):
        pass
    try:
        if _PRINTED_LIST.fullmatch(cell):
            return [ast.literal_eval(quoted) for quoted in re.findall(_QUOTED, cell)]
    except (SyntaxError, ValueError):
        pass
    raise RequestError(f'{shown(cell)} is not a list of names. Quote each, as in ["a", "b"], or write a|b.')

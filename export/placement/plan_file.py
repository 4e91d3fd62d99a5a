"""A plan: where everything lies and why, and its TOML file. docs/placement.md describes the file."""

import json
import os
import re
import textwrap
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tierserve.common.errors import ExportError, choices, shown
from tierserve.export.placement.syntax import text_of
from tierserve.serving.folder.manifest import Manifest
from tierserve.tables.spec import Shard

VERSION = 1
MAX_PLAN_BYTES = 4 << 20
_FIELDS = {"version": (int,), "device": (str,), "cache": (str, int), "tables": (dict,)}
_TABLE_FIELDS = {"placement": (str,), "buckets": (int,)}
_KINDS = {int: "a whole number, without quotes", str: "text in quotes", dict: "a [section]"}
_HEADER = """\
# A tierserve plan. Edit it, and pass it to export or reshard with --plan.
# A placement lists tiers from bucket 0, each with a number of buckets or a percentage.
# The last takes the rest."""


class Plan(NamedTuple):
    device: str  # of the dense part
    cache_bytes: int
    shards: Mapping[str, tuple[Shard, ...]]
    reasons: Mapping[str, str] = {}  # for the tables that the planner placed
    summary: tuple[str, ...] = ()

    @classmethod
    def of(cls, manifest: Manifest) -> "Plan":
        return cls(manifest.device, manifest.cache_bytes, {t.name: t.shards for t in manifest.tables})

    def explanation(self) -> list[str]:
        return [*self.summary, *(f"{name}: {reason}" for name, reason in self.reasons.items())]

    def save(self, path: Path) -> None:
        try:
            path.expanduser().parent.mkdir(parents=True, exist_ok=True)
            path.expanduser().write_text("\n".join(self._lines()) + "\n", encoding="utf-8")
        except OSError as error:
            raise ExportError(
                f"Can't save the plan to {path}: {error.strerror}. `tierserve inspect --save-plan` saves a "
                "folder's plan at any time."
            ) from None

    def _lines(self) -> Iterator[str]:
        yield _HEADER
        yield f"version = {VERSION}"
        yield f"device = {_quoted(self.device)}  # of the dense part"
        yield f"cache = {_quoted(_exact_size(self.cache_bytes))}  # each worker's SSD row cache"
        for name, shards in self.shards.items():
            yield ""
            yield from (f"# {line}" for line in textwrap.wrap(self.reasons.get(name, ""), 78))
            yield f"[tables.{_quoted(name)}]"
            yield f"buckets = {sum(shard.buckets for shard in shards)}"
            yield f"placement = {_quoted(text_of(shards))}"


class PlanFile(NamedTuple):
    """What a plan file says, in the terms of `export()`. It may leave anything out."""

    device: str | None = None
    cache: str | int | None = None
    placement: Mapping[str, str] = {}
    buckets: Mapping[str, int | None] = {}


def read_plan(path: str | os.PathLike[str]) -> PlanFile:
    document = _parse(Path(path).expanduser())
    version = document.get("version")
    if version is None:
        raise ExportError(f"{path} states no version. Put `version = {VERSION}` on its first line.")
    if type(version) is int and version != VERSION:
        raise ExportError(
            f"{path} is a plan of version {version}, and this tierserve reads version {VERSION}. "
            "Upgrade tierserve, or save the plan again."
        )
    _check_fields(str(path), document, _FIELDS)
    tables = document.get("tables", {})
    for name, fields in tables.items():
        place = f"{path}, table {shown(name)}"
        if not isinstance(fields, dict):
            raise ExportError(f"{place}: give it a section, [tables.NAME], with a `placement` line.")
        if fields and all(isinstance(value, dict) for value in fields.values()):
            raise ExportError(f'{place}: a name with dots needs quotes, as in [tables."a.b"].')
        _check_fields(place, fields, _TABLE_FIELDS)
        if "placement" not in fields:
            raise ExportError(f'{place}: it has no placement. Add a line such as `placement = "cpu"`.')
    placement, buckets = ({n: fields.get(key) for n, fields in tables.items()} for key in _TABLE_FIELDS)
    return PlanFile(document.get("device"), document.get("cache"), placement, buckets)


def _parse(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_PLAN_BYTES + 1)
    except OSError as error:
        raise ExportError(f"Can't read the plan {path}: {error.strerror}.") from None
    if len(data) > MAX_PLAN_BYTES:
        raise ExportError(f"{path} is too large for a plan: the limit is {MAX_PLAN_BYTES:,} bytes.")
    # Windows editors add a byte-order mark or save UTF-16. A name in another encoding matches no table.
    text = data.decode(json.detect_encoding(data), "replace").rstrip("\x1a").replace("\xa0", " ")
    lines = re.split(r"\r\n?|\n", text)
    try:
        return tomllib.loads("\n".join(lines))
    except (ValueError, RecursionError) as error:
        at = re.search(r"\(at line (\d+), column \d+\)$", str(error))
        line = lines[int(at[1]) - 1 if at else -1]
        raise ExportError(
            f'{path} is not valid TOML: {error}: {shown(line)}. A setting looks like `placement = "cpu"`, '
            "with straight quotes."
        ) from None


def _check_fields(place: str, fields: Mapping[str, Any], known: Mapping[str, tuple[type, ...]]) -> None:
    for name, value in fields.items():
        if name not in known:
            advice = "Move it above the first table." if name in _FIELDS else choices(name, known)
            raise ExportError(f"{place}: unknown setting {shown(name)}. {advice}")
        if type(value) not in known[name]:
            raise ExportError(f"{place}: `{name}` must be {_KINDS[known[name][0]]}, not {shown(value)}.")


def _quoted(text: str) -> str:
    return re.sub("[\x7f\xa0]", lambda c: f"\\u{ord(c[0]):04x}", json.dumps(text, ensure_ascii=False))


def _exact_size(size: int) -> str:
    unit, shift = next((u, s) for u, s in (("GB", 30), ("MB", 20), ("KB", 10), ("B", 0)) if size % 2**s == 0)
    return f"{size >> shift}{unit}"

"""Checks of export's options. Some are one value for all tables, or a value for each glob of their names."""

from collections.abc import Callable, Collection, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, TypeAlias, TypeVar, get_args

from tierserve.common.errors import ExportError, choices, shown
from tierserve.export.capture.table_source import TableSource
from tierserve.export.passes.build import Recipe
from tierserve.serving.folder.manifest import MAIN, Engine
from tierserve.tables.formats import FORMATS, RowFormat
from tierserve.tables.spec import Missing

T = TypeVar("T")
PerTable: TypeAlias = T | Mapping[str, T]
Entries = Mapping[str, tuple[Callable[..., Any], Any]]
_ALIASES = {"float32": "fp32", "float16": "fp16", "qint8": "int8", "quint4x2": "int4", "quint2x4": "int2"}


def checked_recipe(device: str, engine: str) -> Recipe:
    formats = ("auto", *get_args(Engine))
    if engine not in formats:
        raise ExportError(f"There is no format {shown(engine)}. Choose from: {', '.join(formats)}.")
    if engine.startswith("onnx") and device != "cpu":
        raise ExportError(
            "ONNX submodules run on the CPU only. For a GPU, use the format auto, torch or torchscript."
        )
    return Recipe(device, engine)


def checked_entries(entries: Any) -> Entries:
    if not isinstance(entries, Mapping | None):
        raise ExportError("`entries` must map each name to a pair: a function(model, *inputs), and examples.")
    for name, entry in (entries or {}).items():
        if not isinstance(name, str) or name == MAIN:
            raise ExportError(f"An entry can't be named {shown(name)}. '{MAIN}' is the model's own forward.")
        if not (isinstance(entry, tuple | list) and len(entry) == 2 and callable(entry[0])):
            raise ExportError(
                f"The entry '{name}' must be a pair: a function(model, *inputs), and example inputs."
            )
    return entries or {}


def by_table(option: str, given: Any, tables: Collection[str], default: Any = None) -> dict[str, Any]:
    """The first matching glob wins. One that matches nothing is a slip, and an error."""
    if not isinstance(given, Mapping):
        return dict.fromkeys(tables, default if given is None else given)

    def matches(table: str, glob: str) -> bool:
        return table == glob or fnmatchcase(table, str(glob))

    for glob in given:
        if not any(matches(table, glob) for table in tables):
            raise ExportError(f"{option}: {shown(glob)} matches no table. {choices(str(glob), tables)}")
    return {
        table: next((v for glob, v in given.items() if matches(table, glob)), default) for table in tables
    }


class Storage(NamedTuple):
    """How one table is to be stored, wherever it is placed."""

    format: RowFormat
    rows: int
    key_value: bool
    missing: Missing
    read_only: str | None


def storage(
    sources: Mapping[str, TableSource], dtype: Any, key_value: Any, missing: Any, read_only: Any
) -> dict[str, Storage]:
    globs = [read_only] if isinstance(read_only, str) else read_only
    options = (
        by_table("dtype", dtype, sources, "int8"),
        by_table("key_value", key_value, sources),
        by_table("missing", missing, sources),
        by_table("read_only", dict.fromkeys(globs or (), True), sources, False),
    )
    return {name: _storage(source, *(option[name] for option in options)) for name, source in sources.items()}


def _storage(source: TableSource, dtype: Any, capacity: Any, missing: Any, read_only: bool) -> Storage:
    name = str(dtype).lower().removeprefix("torch.")
    if (name := _ALIASES.get(name, name)) not in FORMATS:
        raise ExportError(
            f"Table '{source.name}' can't be stored as {shown(dtype)}. Choose from: {', '.join(FORMATS)}."
        )
    if capacity is not None and (type(capacity) is not int or capacity < source.rows):
        raise ExportError(
            f"key_value: table '{source.name}' has {source.rows:,} trained rows, so its capacity must be "
            f"a whole number, at least that; not {shown(capacity)}."
        )
    if source.used_as_matrix:  # its lookups must agree with the matrix, which the dense part holds as it is
        reason = "its weight is also used as a matrix, so it stays in the dense part"
        return Storage(FORMATS["fp32"], source.rows, False, _missing(source, missing, False), reason)
    key_value = capacity is not None or source.id_map is not None
    if capacity is None:  # a managed table gets some room for ids that are written live
        capacity = source.rows + (max(1024, source.rows // 10) if key_value else 0)
    form, policy = source.quantized or FORMATS[name], _missing(source, missing, key_value)
    return Storage(form, capacity, key_value, policy, "it was exported so" if read_only else None)


def _missing(source: TableSource, missing: Any, key_value: bool) -> Missing:
    if missing in (None, "trained"):  # an ordinary table fails on an unknown id in training too
        return "trained" if source.id_map else "error"
    allowed = ["trained", "error", "zeros"] + ["modulo"] * (not key_value)
    if missing not in allowed:
        raise ExportError(
            f"missing: {shown(missing)} doesn't suit table '{source.name}'. "
            f"Choose from: {', '.join(allowed)}."
        )
    policy: Missing = missing
    return policy

"""Pair the trainer's tables with the served ones, and refuse a pair that differs."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from tierserve.common.errors import RequestError, choices
from tierserve.streaming.discovery import Path, TrainerTable

# What DistributedDataParallel, DistributedModelParallel, torch.compile and checkpointing add to a path.
WRAPPERS = {"module", "_dmp_wrapped_module", "_orig_mod", "_checkpoint_wrapped_module"}

Served = Mapping[str, Mapping[str, Any]]  # describe()["tables"]


def match_tables(
    tables: list[TrainerTable], served: Served, ignore: Sequence[str]
) -> dict[str, TrainerTable]:
    """The trainer's table for each served table that can be written and has one."""
    tables = [table for table in tables if not _is_ignored(table, ignore)]
    found = _by_path(tables, served)
    rest = [table for table in tables if table not in found.values()]
    found |= _by_name(rest, [name for name in served if name not in found])
    for table in tables:
        if table not in found.values():
            raise RequestError(
                f"The served model has no table for the trainer's {table.label!r}. "
                f"{choices(table.label, served)} Export this model, give Streamer the module that was "
                f"exported, or pass ignore=[{table.label!r}]."
            )
    pairs = {name: table for name, table in sorted(found.items()) if served[name]["writable"]}
    if not pairs:
        raise RequestError("There is nothing to stream: the trainer has no table that the server can write.")
    for name, table in pairs.items():
        _check(name, table, served[name])
    return pairs


def _is_ignored(table: TrainerTable, globs: Sequence[str]) -> bool:
    names = [table.label, *(".".join(path) for path in (*table.paths, *map(_bare, table.paths)))]
    return any(fnmatchcase(name, glob) for name in names for glob in globs)


def _bare(path: Sequence[str]) -> Path:
    return tuple(part for part in path if part not in WRAPPERS)


def _by_path(tables: list[TrainerTable], served: Served) -> dict[str, TrainerTable]:
    """One model may sit inside the other. Find the place where most of their paths line up."""
    places: dict[tuple[Path, Path], dict[str, TrainerTable]] = defaultdict(dict)
    ours = [(_bare(path), table) for table in tables for path in table.paths]
    for name, entry in served.items():
        theirs = _bare(entry["weight"].split(".")[:-1])
        for path, table in ours:
            shared = min(len(path), len(theirs))
            if path[len(path) - shared :] == theirs[len(theirs) - shared :]:
                places[path[: len(path) - shared], theirs[: len(theirs) - shared]][name] = table
    fits = {place: (len(found), place == ((), ())) for place, found in places.items()}
    best = [place for place, fit in fits.items() if fit == max(fits.values())]
    if len(best) > 1:
        options = " or ".join(repr(".".join(outer + inner)) for outer, inner in best[:5])
        raise RequestError(
            f"The trainer's tables and the served ones line up in several ways: under {options}. "
            "Give Streamer the module that was exported, or name the other tables in `ignore`."
        )
    return places[best[0]] if best else {}


def _by_name(tables: list[TrainerTable], names: list[str]) -> dict[str, TrainerTable]:
    """TorchRec's and FBGEMM's tables keep their names wherever they sit."""
    counts = Counter(table.name for table in tables)
    return {table.name: table for table in tables if table.name in names and counts[table.name] == 1}


def _check(name: str, table: TrainerTable, entry: Mapping[str, Any]) -> None:
    if table.unreadable:
        raise RequestError(
            f"Table {name!r} can't be streamed: {table.unreadable}. To go on without it, "
            f"pass ignore=[{table.label!r}]."
        )
    keys = entry["keys"] or {"rule": "exact", "capacity": entry["rows"]}
    ours = table.slots.rule if table.slots else "exact"
    most_rows = keys["capacity"] if ours == "exact" else entry["rows"]
    if ours != keys["rule"]:
        problem = f"maps ids by the {ours!r} rule in the trainer and the {keys['rule']!r} rule on the server"
    elif table.dim != entry["dim"]:
        problem = f"has dim {table.dim} in the trainer and {entry['dim']} on the server"
    elif not entry["rows"] <= table.rows <= most_rows:
        room = f", with room for {most_rows}" if most_rows != entry["rows"] else ""
        problem = f"has {table.rows} rows in the trainer and {entry['rows']} on the server{room}"
    else:
        return
    raise RequestError(f"Table {name!r} {problem}. Export the model that is being trained, and serve that.")

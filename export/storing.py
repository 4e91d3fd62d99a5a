"""An export's tables: written from the trained rows, or kept from the folder's current generation."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from tierserve.common.errors import ExportError
from tierserve.export import progress
from tierserve.export.capture.captured import Captured
from tierserve.export.capture.table_source import TableSource
from tierserve.export.capture.usage import Usage
from tierserve.export.options import Storage
from tierserve.export.passes.build import Recipe
from tierserve.export.passes.quantize import Error, write_keys, write_rows
from tierserve.export.placement.plan_file import Plan
from tierserve.export.placement.resolver import PlacementResolver
from tierserve.serving.folder.generations import Draft
from tierserve.serving.folder.manifest import FORMAT, Manifest
from tierserve.serving.settings import Settings
from tierserve.tables.kernels import idmap
from tierserve.tables.spec import Keys, Part, Table


class Traced(NamedTuple):
    """What capture found."""

    captured: Mapping[str, Captured]  # by entry
    sources: Mapping[str, TableSource]
    usage: Mapping[str, Usage]  # of the tables that an output depends on


class Tables(NamedTuple):
    manifest: Manifest  # still without entries
    plan: Plan
    errors: dict[str, Error]
    notes: list[str]


def write_tables(
    traced: Traced, stored: Mapping[str, Storage], resolver: PlacementResolver, recipe: Recipe, draft: Draft
) -> Tables:
    captured, sources, usage = traced
    blanks = [_blank(source, stored[name], usage[name]) for name, source in sources.items() if name in usage]
    unused = sources.keys() - usage.keys()
    early = resolver.plan(blanks, captured, unused)  # so that a slip or a misfit fails before the long part
    tables, errors = [], {}
    with progress.step("Quantizing the tables", sum(table.trained_rows for table in blanks)) as advance:
        for table in blanks:
            source, rows = sources[table.name], table.data.rows
            # The planner's buckets are too fine to be worth a file each.
            files = 1 if table.name in early.reasons else sum(s.buckets for s in early.shards[table.name])
            data, errors[table.name] = write_rows(source, table.format, rows, files, draft.files, advance)
            tables.append(
                replace(table, data=data, keys=table.keys and write_keys(source, rows, draft.files))
            )
    manifest = Manifest(FORMAT, os.urandom(8).hex(), 0, recipe.device, recipe.engine, 0, tuple(tables), {})
    manifest, plan = resolver.place(manifest, captured, Settings(str(draft.folder)), unused)
    return Tables(manifest, plan, errors, [_starts_afresh(draft.current)] if draft.current else [])


def _blank(source: TableSource, stored: Storage, usage: Usage) -> Table:
    """With every size, and no files or shards yet."""
    features = [*source.features, *usage.feature_names]
    cells = Part(idmap.cell_count(stored.rows), idmap.CELL_BYTES, ())
    return Table(
        name=source.name,
        weight=source.weight,
        features=tuple(dict.fromkeys(features)),
        dim=source.dim,
        dtype=stored.format.name,
        trained_rows=source.rows,
        data=Part(stored.rows, stored.format.row_bytes(source.dim), ()),
        keys=Keys("exact", (), cells) if stored.key_value else None,
        missing=stored.missing,
        read_only=stored.read_only,
    )


def _starts_afresh(former: Manifest) -> str:
    return (
        f"This is a new export, so it starts from its own rows. Any live updates of export {former.export} "
        "stay with that one, and `tierserve deploy --back` returns to it."
    )


def keep_tables(traced: Traced, served: Manifest, recipe: Recipe) -> Tables:
    dims = {table.name: table.dim for table in served.tables}
    for source in (traced.sources[name] for name in traced.usage):
        if source.used_as_matrix:
            raise ExportError(
                f"Table '{source.name}' is in the dense weights too, so it can't be kept. Export in full."
            )
        if dims.get(source.name) != source.dim:
            found = f"has dim {dims[source.name]}" if source.name in dims else "has no such table"
            raise ExportError(
                f"Table '{source.name}' has dim {source.dim}, but the served export {found}. Export in full."
            )
    if lost := served.entries.keys() - traced.captured.keys():
        raise ExportError(
            f"The served export has the entry '{min(lost)}', which callers would lose. Give it in `entries`."
        )
    plan = Plan.of(served)._replace(
        summary=("The tables and their placement are kept; `reshard` changes it.",)
    )
    return Tables(replace(served, engine=recipe.engine, entries={}), plan, {}, [])

"""Export, from top to bottom: capture, quantize, then shard, swap, split, write and verify each entry."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch

from tierserve.export import options, progress
from tierserve.export.build import Recipe
from tierserve.export.checkpoints import Source, open_checkpoint
from tierserve.export.converters import CONVERTERS
from tierserve.export.model.entries import Way
from tierserve.export.model.prepare import prepare
from tierserve.export.model.sources import TableSource
from tierserve.export.options import PerTable, Storage
from tierserve.export.passes.capture import capture
from tierserve.export.passes.quantize import Error, write_keys, write_rows
from tierserve.export.placement import bucket_count, cut, parse_device, parse_placement
from tierserve.export.report import Report
from tierserve.export.usage import Usage, check_usage, find_usage
from tierserve.export.verified import Verifier
from tierserve.serving.folder import Draft
from tierserve.serving.launcher.archive import torchserve_files
from tierserve.serving.manifest import FORMAT, MAIN, Manifest
from tierserve.tables.errors import ExportError, shown
from tierserve.tables.sizes import parse_size
from tierserve.tables.spec import Shard, Table
from tierserve.tables.store.blobs import Blobs

log = logging.getLogger("tierserve")
DEFAULT_CACHE = "256MB"


def export(
    model: torch.nn.Module,
    example_inputs: Any,
    out: str | os.PathLike[str],
    checkpoint: Source | None = None,
    device: str | torch.device = "cpu",
    dtype: PerTable[str] = "int8",
    buckets: PerTable[int] | None = None,
    placement: PerTable[str] | None = None,
    entries: Mapping[str, tuple[Callable[..., Any], Any]] | None = None,
    *,
    format: str = "auto",
    cache: str | int | None = None,
    key_value: PerTable[int] | None = None,
    missing: PerTable[str] | None = None,
    read_only: str | Sequence[str] = (),
    labelled: Iterable[tuple[Any, Any]] | None = None,
    dense_only: bool = False,
    prefix: str | None = None,
    allow_pickle: bool = False,
) -> Report:
    """Write `model` to the folder `out`, as its next generation. docs/export.md describes each option.

    The model object is left as it was, and so is `out` unless the export is verified and complete.
    """
    recipe = Recipe(parse_device(device), format)
    opener = (
        None
        if checkpoint is None
        else partial(open_checkpoint, checkpoint, prefix=prefix, allow_pickle=allow_pickle)
    )
    with Draft(Path(out).expanduser().absolute()) as draft:
        if dense_only:
            if not draft.current:
                raise ExportError(
                    f"A dense-only export keeps the tables of {out}, and it has none. Export in full first."
                )
            recipe = Recipe(draft.current.device, draft.current.engine if format == "auto" else format)
        check_recipe(recipe)
        with progress.step("Capturing the graph"):
            prepared = prepare(model, opener)
            ways = [Way(MAIN, prepared, None, example_inputs)]
            ways += [Way(name, prepared, *entry) for name, entry in _checked(entries).items()]
            captured = {way.name: capture(way) for way in ways}
        usage = find_usage(each.graph() for each in captured.values())
        notes = check_usage(prepared.sources, usage)
        sources = {name: source for name, source in prepared.sources.items() if name in usage}

        errors: dict[str, Error] = {}
        if dense_only and draft.current:
            _check_same_tables(sources, ways, draft.current)
            manifest = msgspec.structs.replace(draft.current, engine=recipe.engine, entries={})
        else:
            stored = options.storage(prepared.sources, dtype, key_value, missing, read_only)
            shards = _place(prepared.sources, stored, placement, buckets, recipe.device)
            with progress.step(
                "Quantizing the tables", sum(source.rows for source in sources.values())
            ) as advance:
                written = [
                    _write_table(s, stored[n], shards[n], usage[n], draft.files, advance)
                    for n, s in sources.items()
                ]
            errors = {table.name: error for table, error in written}
            cache_bytes = parse_size(DEFAULT_CACHE if cache is None else cache)
            tables = tuple(table for table, _ in written)
            manifest = Manifest(
                FORMAT, os.urandom(8).hex(), 0, recipe.device, recipe.engine, cache_bytes, tables, {}
            )

        verifier = Verifier(manifest, draft, usage, keeps_tables=dense_only)
        with progress.step("Splitting and verifying"):
            built = {way.name: verifier.build(way, captured[way.name], recipe) for way in ways}
        auc = None if labelled is None else verifier.auc(ways[0], labelled)
        notes += verifier.notes
        if draft.current and not dense_only:
            notes.append(
                f"This is a new export, so it starts from its own rows. Any live updates of export {draft.current.export} "
                "stay with that one, and `tierserve deploy --back` returns to it."
            )
        manifest = draft.publish(
            msgspec.structs.replace(manifest, entries=built, notes=tuple(notes)), torchserve_files()
        )
    for note in notes:
        log.warning("%s", note)
    return Report(
        manifest, {name: sources[name].size for name in errors}, errors, verifier.score_difference, auc
    )


def check_recipe(recipe: Recipe) -> None:
    if recipe.engine not in ("auto", *CONVERTERS):
        raise ExportError(
            f"There is no format {shown(recipe.engine)}. Choose from: auto, {', '.join(CONVERTERS)}."
        )
    if recipe.engine == "onnx" and recipe.device != "cpu":
        raise ExportError(
            "ONNX submodules run on the CPU only. For a GPU, use the format auto, torch or torchscript."
        )


def _checked(entries: Any) -> Mapping[str, tuple[Callable[..., Any], Any]]:
    for name, entry in (entries or {}).items():
        if not isinstance(name, str) or name == MAIN:
            raise ExportError(f"An entry can't be named {shown(name)}. '{MAIN}' is the model's own forward.")
        if not (isinstance(entry, tuple | list) and len(entry) == 2 and callable(entry[0])):
            raise ExportError(
                f"The entry '{name}' must be a pair: a function(model, *inputs), and example inputs."
            )
    return entries or {}


def _place(
    sources: Mapping[str, TableSource],
    stored: Mapping[str, Storage],
    placement: Any,
    buckets: Any,
    device: str,
) -> dict[str, tuple[Shard, ...]]:
    texts, counts = (
        options.by_table("placement", placement, sources, "cpu"),
        options.by_table("buckets", buckets, sources),
    )
    shards = {}
    for name, source in sources.items():
        tiers, rows = parse_placement(name, texts[name], device), stored[name].rows
        shards[name] = cut(
            tiers,
            bucket_count(name, tiers, counts[name], rows, stored[name].format.row_bytes(source.dim)),
            rows,
        )
    return shards


def _write_table(
    source: TableSource,
    stored: Storage,
    shards: tuple[Shard, ...],
    usage: Usage,
    files: Blobs,
    advance: Callable[[int], None],
) -> tuple[Table, Error]:
    data, error = write_rows(
        source, stored.format, stored.rows, sum(shard.buckets for shard in shards), files, advance
    )
    table = Table(
        name=source.name,
        weight=source.weight,
        features=tuple(
            dict.fromkeys([*source.features, *(name.removesuffix(".values") for name in usage.features)])
        ),
        dim=source.dim,
        dtype=stored.format.name,
        trained_rows=source.rows,
        data=data,
        shards=shards,
        keys=write_keys(source, stored.rows, files) if stored.key_value else None,
        missing=stored.missing,
        read_only=stored.read_only,
    )
    return table, error


def _check_same_tables(sources: Mapping[str, TableSource], ways: list[Way], served: Manifest) -> None:
    dims = {table.name: table.dim for table in served.tables}
    for name, source in sources.items():
        if source.used_as_matrix:
            raise ExportError(
                f"Table '{name}' is part of the dense weights too, so it can't be kept. Export in full."
            )
        if dims.get(name) != source.dim:
            found = f"has dim {dims[name]}" if name in dims else "has no such table"
            raise ExportError(
                f"Table '{name}' has dim {source.dim}, but the served export {found}. Export in full."
            )
    if lost := served.entries.keys() - {way.name for way in ways}:
        raise ExportError(
            f"The served export has the entry '{min(lost)}', which callers would lose. Give it in `entries`."
        )

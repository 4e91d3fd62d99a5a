"""Export, from top to bottom: capture, quantize, place; then shard, swap, split, write and verify."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from tierserve.common.errors import ExportError
from tierserve.export import options, progress
from tierserve.export.capture.capture_pass import capture
from tierserve.export.capture.entry_point import EntryPoint
from tierserve.export.capture.prepare import Prepared, prepare
from tierserve.export.capture.usage import check_usage, find_usage
from tierserve.export.checkpoints import CheckpointSource, open_checkpoint
from tierserve.export.options import Entries, PerTable
from tierserve.export.passes.build import Recipe
from tierserve.export.placement.options import PlacementOptions, Size
from tierserve.export.placement.resolver import PlacementResolver
from tierserve.export.report import Report
from tierserve.export.storing import Traced, keep_tables, write_tables
from tierserve.export.verify.verifier import Verifier
from tierserve.serving.folder.generations import Draft
from tierserve.serving.folder.manifest import MAIN, Manifest
from tierserve.serving.servers.torchserve.archive import torchserve_files

log = logging.getLogger("tierserve")


def export(
    model: torch.nn.Module,
    example_inputs: Any,
    out: str | os.PathLike[str],
    checkpoint: CheckpointSource | None = None,
    device: str | torch.device | None = None,
    dtype: PerTable[str] = "int8",
    buckets: PerTable[int] | None = None,
    placement: PerTable[str] | None = None,
    entries: Entries | None = None,
    *,
    format: str = "auto",
    cache: Size | None = None,
    gpu_memory: Size | Mapping[str, Size] | None = None,
    ram: Size | None = None,
    workers: int | None = None,
    sample: Any = None,
    plan: str | os.PathLike[str] | None = None,
    key_value: PerTable[int] | None = None,
    missing: PerTable[str] | None = None,
    read_only: str | Sequence[str] = (),
    labelled: Iterable[tuple[Any, Any]] | None = None,
    dense_only: bool = False,
    prefix: str | None = None,
    allow_pickle: bool = False,
) -> Report:
    """Write `model` to the folder `out`, as its next generation.

    `device` is the CPU unless `plan` or `gpu_memory` names a GPU. docs/export.md and docs/placement.md
    describe each option. The model object is left as it was, and so is `out` unless the export is
    verified and complete.
    """
    resolver = PlacementResolver(
        PlacementOptions(device, placement, buckets, cache, gpu_memory, ram, workers, sample, plan)
    )
    opener = partial(open_checkpoint, prefix=prefix, allow_pickle=allow_pickle)
    with Draft(Path(out).expanduser().absolute()) as draft:
        kept = _to_keep(draft) if dense_only else None
        recipe = _recipe(str(resolver.dense_device), format, kept)
        with progress.step("Capturing the graph"):
            prepared = prepare(model, None if checkpoint is None else partial(opener, checkpoint))
            entry_points, traced = _trace(prepared, example_inputs, options.checked_entries(entries))
        notes = check_usage(traced.sources, traced.usage)

        if kept:
            tables = keep_tables(traced, kept, recipe)
        else:
            stored = options.storage(traced.sources, dtype, key_value, missing, read_only)
            tables = write_tables(traced, stored, resolver, recipe, draft)

        verifier = Verifier(tables.manifest, draft, traced.usage, keeps_tables=dense_only)
        with progress.step("Splitting and verifying"):
            built = {
                entry_point.name: verifier.build(entry_point, traced.captured[entry_point.name], recipe)
                for entry_point in entry_points
            }
        auc = None if labelled is None else verifier.auc(entry_points[0], labelled)
        manifest = replace(tables.manifest, entries=built, notes=(*notes, *verifier.notes, *tables.notes))
        manifest = draft.publish(manifest, torchserve_files(draft.folder))
    for note in manifest.notes:
        log.warning("%s", note)
    sizes = {name: traced.sources[name].size for name in tables.errors}
    return Report(manifest, sizes, tables.errors, verifier.score_difference, auc, tables.plan)


def _to_keep(draft: Draft) -> Manifest:
    if not draft.current:
        raise ExportError(
            f"A dense-only export keeps the tables of {draft.folder}, and it has none. Export in full first."
        )
    return draft.current


def _recipe(device: str, format: str, kept: Manifest | None) -> Recipe:
    if kept:
        return options.checked_recipe(kept.device, kept.engine if format == "auto" else format)
    return options.checked_recipe(device, format)


def _trace(prepared: Prepared, example_inputs: Any, entries: Entries) -> tuple[list[EntryPoint], Traced]:
    entry_points = [EntryPoint(MAIN, prepared, None, example_inputs)]
    entry_points += [EntryPoint(name, prepared, *entry) for name, entry in entries.items()]
    captured = {entry_point.name: capture(entry_point) for entry_point in entry_points}
    return entry_points, Traced(
        captured, prepared.sources, find_usage(each.graph() for each in captured.values())
    )

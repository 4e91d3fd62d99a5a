"""Run a sample of requests as far as their lookups, and count the rows that those really read."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from msgspec.structs import replace

from tierserve.common.errors import ExportError, TierserveError, shown
from tierserve.export import progress
from tierserve.export.capture.captured import Captured
from tierserve.export.engines.choice import TORCH
from tierserve.export.passes.batch import batch_lookups
from tierserve.export.passes.shard import shard
from tierserve.export.passes.split import split
from tierserve.export.passes.write import write
from tierserve.export.placement.buckets import shards_of
from tierserve.export.placement.traffic import Traffic
from tierserve.serving.folder.describe import describe
from tierserve.serving.folder.generations import files_of
from tierserve.serving.folder.manifest import Entry, LookupStep, Manifest
from tierserve.serving.messages import Query
from tierserve.serving.runtime.model import Model
from tierserve.serving.runtime.tiers import Tiers
from tierserve.serving.settings import Settings
from tierserve.tables.devices import CPU
from tierserve.tables.formats import Floats, Ints
from tierserve.tables.host import HostShards
from tierserve.tables.kernels.bags import Bags
from tierserve.tables.kernels.records import ZEROS
from tierserve.tables.lookup import Lookups
from tierserve.tables.spec import Blob
from tierserve.tables.store.view import View

log = logging.getLogger("tierserve")
MAX_SAMPLE_LOOKUPS = 20_000_000

# Given what `describe` says of the model: each request, and where it came from.
Requests = Callable[[dict[str, Any]], Iterable[tuple[str, Query]]]


def as_requests(sample: Any) -> Requests:
    """Each item is the `inputs` of a prediction, or a whole body: {"inputs", "shared", "entry"}."""
    if callable(sample):
        return sample  # type: ignore[no-any-return]
    if isinstance(sample, str | bytes) or not isinstance(sample, Iterable):
        raise ExportError(f"`sample` must be requests as `predict` takes them, not {shown(sample)}.")

    def requests(description: dict[str, Any]) -> Iterator[tuple[str, Query]]:
        taken = any(spec["name"].partition(".")[0] == "inputs" for spec in description["inputs"])
        for number, item in enumerate([sample] if isinstance(sample, Mapping) else sample):
            is_body = isinstance(item, Mapping) and "inputs" in item and item.keys() <= set(Query._fields)
            yield f"sample[{number}]", Query(**item) if is_body and not taken else Query(item)

    return requests


def count_lookups(
    requests: Requests, manifest: Manifest, captured: Mapping[str, Captured], settings: Settings
) -> Traffic:
    """`manifest` need only have tables. The state in `settings` gives the rows of ids written live."""
    with progress.step("Counting the sample's lookups"):
        entries = _entries_on_host(manifest, captured, settings)
        description = describe(replace(manifest, entries=entries), 0)
        model, tally = _counting_model(manifest, entries, settings)
        for place, query in requests(description):
            if isinstance(result := model.predict_many([query])[0], Exception):
                if not isinstance(result, TierserveError):
                    raise result
                raise type(result)(f"{place}: {result}")
            if tally.lookups >= MAX_SAMPLE_LOOKUPS:
                log.warning("The sample is counted up to %s, at %s lookups.", place, f"{tally.lookups:,}")
                break
    if tally.lookups == tally.unknown:
        raise ExportError("The sample looks up no row of any table. Give requests like those to be served.")
    if tally.unknown:
        log.warning("%s of the sample's %s ids have no row.", f"{tally.unknown:,}", f"{tally.lookups:,}")
    return Traffic({name: np.concatenate(rows) for name, rows in tally.rows.items()})


class _Tally(HostShards):
    def __init__(self, view: View, reads_rows: bool) -> None:
        super().__init__(view, 0)
        self._reads_rows = reads_rows
        self.rows: dict[str, list[Ints]] = {table.name: [np.zeros(0, np.int64)] for table in view.tables}
        self.lookups = self.unknown = 0

    def run(self, view: View, lookups: Lookups, bags: Bags) -> list[Floats]:
        jobs, _, rows, output_floats = lookups.resolve(view, bags)
        for table, start, count in jobs[["table", "start", "ids"]].tolist():
            mine = rows[start : start + count]
            self.rows[view.tables[table].name].append(mine[mine >= 0])
        self.lookups += int((rows >= ZEROS).sum())
        self.unknown += int((rows == ZEROS).sum())
        if self._reads_rows:
            return super().run(view, lookups, bags)
        return lookups.split(np.zeros(output_floats, np.float32))


def _entries_on_host(
    manifest: Manifest, captured: Mapping[str, Captured], settings: Settings
) -> dict[str, Entry]:
    """With each table whole, so that every id passes through one lookup. Their files are never published."""
    tables = {t.name: replace(t, shards=shards_of(["cpu"], t.data.rows)) for t in manifest.tables}
    files = files_of(settings.folder_path)
    entries = {}
    for name, each in captured.items():
        graph = each.graph()
        batch_lookups(graph)
        shard(graph, tables)
        pieces = split(graph, CPU, branches=False)
        entries[name] = write(graph, pieces, TORCH, files, each, captured_file=Blob("", 0)).entry
    return entries


def _counting_model(
    manifest: Manifest, entries: dict[str, Entry], settings: Settings
) -> tuple[Model, _Tally]:
    # A real sample has some ids that no table knows.
    tables = tuple(
        replace(
            t,
            shards=shards_of(["cpu"], t.data.rows),
            hot_rows=None,
            missing="zeros" if t.missing == "error" else t.missing,
        )
        for t in manifest.tables
    )
    entries = {name: _up_to_lookups(entry) for name, entry in entries.items()}
    manifest = replace(manifest, tables=tables, entries=entries)
    tiers = Tiers(manifest, settings, {}, preload=False)
    steps = [[step for sub in entry.submodules for step in sub.steps] for entry in entries.values()]
    ids_come_from_rows = any(sum(isinstance(step, LookupStep) for step in each) > 1 for each in steps)
    tiers.shards[CPU] = tally = _Tally(tiers.view, ids_come_from_rows)
    return Model(manifest, tiers, settings.thread_count), tally


def _up_to_lookups(entry: Entry) -> Entry:
    steps = [step for submodule in entry.submodules for step in submodule.steps]
    while steps and not isinstance(steps[-1], LookupStep):
        steps.pop()
    return replace(
        entry,
        tensors=tuple(replace(tensor, finite=False) for tensor in entry.tensors),
        submodules=tuple(replace(first, steps=tuple(steps)) for first in entry.submodules[:1]),
        outputs=(),
        results=(),
    )

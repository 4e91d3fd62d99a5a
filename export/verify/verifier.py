"""Build each entry in the fastest form that verification accepts."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import msgspec
import numpy as np

from tierserve.common.errors import ExportError
from tierserve.export.capture.captured import Captured
from tierserve.export.capture.entry_point import EntryPoint
from tierserve.export.capture.usage import Usage
from tierserve.export.engines.int8 import INT8, in_int8
from tierserve.export.passes.build import Recipe, build_entry
from tierserve.export.report import auc
from tierserve.export.verify.trials import Trials, WrongGraphError, served_rows, trained_rows
from tierserve.serving.deploy import load_as_exported
from tierserve.serving.folder.generations import Draft
from tierserve.serving.folder.manifest import Entry, GraphStep, Manifest
from tierserve.serving.inputs.values import to_floats
from tierserve.tables.spec import Blob

replace = msgspec.structs.replace


class Verifier:
    def __init__(
        self, manifest: Manifest, draft: Draft, usage: Mapping[str, Usage], keeps_tables: bool
    ) -> None:
        """`manifest` has the tables, and no entries yet."""
        self._manifest, self._draft, self._keeps_tables = manifest, draft, keeps_tables
        self._tables = {table.name: table for table in manifest.tables}
        self._id_limits: dict[str, int] = {}  # for the inputs that can take any row's number
        for name, use in usage.items():
            table = self._tables[name]
            for feature in use.id_inputs if not table.reserved_rows else ():
                self._id_limits[feature] = min(
                    table.trained_rows, self._id_limits.get(feature, table.trained_rows)
                )
        self._trials: dict[str, tuple[Trials, Any]] = {}
        self.notes: list[str] = []
        self.score_difference = 0.0

    def build(self, entry_point: EntryPoint, captured: Captured, recipe: Recipe) -> Entry:
        entry = self._build(
            entry_point, captured, self._draft.files.put([captured.to_bytes()], "pt2"), recipe
        )
        if recipe.engine == INT8:
            in_float = self._trials[entry_point.name][0]
            entry = in_int8(entry, self._draft.files)
            moved = self._load(entry_point, entry).largest_gap(in_float.served)
            self.notes.append(
                f"{entry_point.title} has an int8 dense part, which moves scores by up to {moved:.2g}."
            )
        trials, original_rows = self._trials[entry_point.name]
        self.score_difference = max(
            self.score_difference, trials.largest_gap(partial(trials.original, rows=original_rows))
        )
        for axis, (low, high) in entry.ranges.items():
            sizes = f"{max(low, 1):,} to {high:,}"
            self.notes.append(
                f"{entry_point.title} takes only {sizes} on the axis '{axis}', "
                "since its code tests that size."
            )
        if entry.unmergeable:
            self.notes.append(
                f"{entry_point.title} is never given merged requests, since {entry.unmergeable}."
            )
        return entry

    def _build(self, entry_point: EntryPoint, captured: Captured, saved: Blob, recipe: Recipe) -> Entry:
        entry, notes = build_entry(captured, saved, self._tables, recipe, self._draft.files)
        example = entry_point.samples.example
        tensors = tuple(replace(t, finite=bool(example[t.name].isfinite().all())) for t in entry.tensors)
        entry = replace(
            entry,
            tensors=tensors,
            example=entry_point.samples.as_json({t.name for t in tensors} | {f.name for f in entry.features}),
        )
        trials = self._load(entry_point, entry)
        steps = [
            step for submodule in entry.submodules for step in submodule.steps if isinstance(step, GraphStep)
        ]
        try:
            trials.check_graph()
        except WrongGraphError as error:
            if recipe.engine != "auto" or all(step.engine == "torch" for step in steps):
                raise
            entry = self._build(entry_point, captured, saved, recipe._replace(engine="torch"))
            self.notes.append(
                f"{entry_point.title} runs on torch, "
                f"since ONNX Runtime gives other results: {error.difference}"
            )
            return entry
        if not entry.unmergeable and trials.mixes_examples():
            entry = replace(entry, unmergeable="an example's outputs depend on the others in its batch")
        if not entry.unmergeable and entry_point.samples.too_alike(
            self._id_limits, captured.has_sizes_from_data
        ):
            entry = replace(entry, unmergeable="example_inputs is too uniform to show that it is safe")
        if any(step.once for step in steps) and (entry.unmergeable or not trials.shares_rightly()):
            return self._build(entry_point, captured, saved, recipe._replace(branches=False))
        self.notes += notes
        return entry

    def _load(self, entry_point: EntryPoint, entry: Entry) -> Trials:
        entry = replace(entry, unmergeable="it is not verified yet")  # so that no batch is run in parts
        model = load_as_exported(
            replace(self._manifest, entries={entry_point.name: entry}), self._draft.folder
        )
        view = model.tiers.view
        exact, original = (
            [served_rows(view)] * 2 if self._keeps_tables else (trained_rows(view, q) for q in (True, False))
        )
        self._trials[entry_point.name] = (
            Trials(entry_point, model.programs[entry_point.name], self._id_limits, exact),
            original,
        )
        return self._trials[entry_point.name][0]

    def auc(self, entry_point: EntryPoint, labelled: Iterable[tuple[Any, Any]]) -> tuple[float, float]:
        """Of the first output, from the original and from the export."""
        trials, original_rows = self._trials[entry_point.name]
        before, after, truth = [], [], []
        for inputs, labels in labelled:
            sample = entry_point.signature.flatten(inputs)
            before.append(next(iter(trials.original(sample, original_rows).values())))
            after.append(next(iter(trials.served(sample).values())))
            truth.append(to_floats(labels, "labels"))
            if truth[-1].size != after[-1].size or not np.isin(truth[-1], (0, 1)).all():
                raise ExportError(
                    f"A labelled batch has {after[-1].size} scores in its first output, so it needs as "
                    "many labels, each 0 or 1."
                )
        if not truth:
            raise ExportError("`labelled` has no batches. Give pairs of (inputs, labels).")
        return auc(before, truth), auc(after, truth)

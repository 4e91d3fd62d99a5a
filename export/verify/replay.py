"""What one generation answers to a few requests, to verify the next with when the original is not at hand."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from tierserve.common.errors import ExportError, FolderError
from tierserve.export.capture.captured import Captured
from tierserve.export.engines.int8 import in_float
from tierserve.export.verify.compare import difference, tolerance_for
from tierserve.serving.deploy import load_as_exported
from tierserve.serving.folder.manifest import BATCH, Entry, GraphStep, LookupStep, Manifest
from tierserve.serving.inputs.batch import Parser
from tierserve.serving.messages import Prediction, Query
from tierserve.serving.runtime.model import Result

_SIZES = (1, 7, 150)
_SHARED_TRIALS = 8


class Replay:
    def __init__(self, former: Manifest, name: str, captured: Captured, folder: Path) -> None:
        self._name, self._folder = name, folder
        self._tolerance = tolerance_for(captured.program.state_dict.values())
        queries = [query._replace(entry=name) for query in _queries(former, former.entries[name])]
        results = self._run(former, in_float(former.entries[name]), queries)
        # A made-up batch that the model doesn't take proves nothing.
        self._answered = [(q, r) for q, r in zip(queries, results, strict=True) if isinstance(r, Prediction)]
        if not self._answered:
            raise ExportError(
                f"{folder} fails on its own example, so a reshard can't be verified: {results[0]}"
            )

    def difference(self, manifest: Manifest, entry: Entry) -> str | None:
        """How the entry, with this manifest's tables, answers otherwise."""
        try:
            results = self._run(manifest, entry, [query for query, _ in self._answered])
        except FolderError as error:  # the runtime refuses an entry that leaves out a shard
            return str(error)
        for result, (_, expected) in zip(results, self._answered, strict=True):
            if not isinstance(result, Prediction):
                return str(result)
            if found := difference(result.outputs, expected.outputs, self._tolerance):
                return found
        return None

    def _run(self, manifest: Manifest, entry: Entry, queries: list[Query]) -> list[Result]:
        model = load_as_exported(replace(manifest, entries={self._name: entry}), self._folder)
        return [model.predict_many([query])[0] for query in queries]


def _queries(manifest: Manifest, entry: Entry) -> Iterator[Query]:
    yield Query(entry.example)
    examples, rng = _Examples(manifest, entry), np.random.default_rng(0)
    for size in _SIZES:
        yield Query(examples.draw(min(size, entry.ranges.get(BATCH, (1, size))[1]), rng))
    if any(isinstance(step, GraphStep) and step.once for sub in entry.submodules for step in sub.steps):
        several, one = examples.draw(5, rng), examples.draw(1, rng)
        for name in list(several)[:_SHARED_TRIALS]:
            yield Query({name: several[name]}, {other: one[other] for other in one if other != name})


class _Examples:
    """Batches drawn from an entry's example, with new ids wherever they go straight to a table."""

    def __init__(self, manifest: Manifest, entry: Entry) -> None:
        self._entry, self._batch = entry, Parser(entry).parse(Query(entry.example))
        tables = {table.name: table for table in manifest.tables if not table.reserved_rows}
        steps = [step for sub in entry.submodules for step in sub.steps if isinstance(step, LookupStep)]
        self._limits: dict[str, int] = {}
        for group in (group for step in steps for group in step.groups):
            for lookup, source in zip(group.lookups, group.sources, strict=True):
                if table := tables.get(lookup.table):
                    self._limits[source.ids] = min(table.trained_rows, self._limits.get(source.ids, 2**63))

    def draw(self, size: int, rng: np.random.Generator) -> dict[str, Any]:
        picks = rng.integers(self._batch.size, size=size)
        inputs: dict[str, Any] = {}
        for tensor in self._entry.tensors:
            array = self._batch.tensors[tensor.name]
            inputs[tensor.name] = self._new_ids(
                tensor.name, array[picks] if tensor.batch == "example" else array, rng
            )
        for number, feature in enumerate(self._entry.features):
            ids, lengths, _ = self._batch.bags.feature(number)
            name = f"{feature.name}.values"
            lengths = np.maximum(lengths[picks], int(name in self._limits))  # the example's bags may be empty
            ids = self._new_ids(name, np.resize(ids, lengths.sum()), rng)
            inputs[feature.name] = {"values": ids, "lengths": lengths}
            if feature.weighted:
                inputs[feature.name]["weights"] = rng.random(len(ids), np.float32)
        return inputs

    def _new_ids(self, name: str, array: Any, rng: np.random.Generator) -> Any:
        return rng.integers(self._limits[name], size=array.shape) if name in self._limits else array

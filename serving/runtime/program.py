"""One entry of a model, ready to run: parse, merge, run the submodules, part the results."""

import time
from collections import Counter
from collections.abc import Callable, Hashable, Sequence

from tierserve.serving.inputs.batch import Batch, Parser, merge_batches
from tierserve.serving.inputs.values import Array
from tierserve.serving.manifest import BATCH, Entry, GraphStep
from tierserve.serving.runtime.steps import Graph, TableBatch, Values, feature_parts
from tierserve.serving.runtime.tiers import Tiers

Outputs = dict[str, Array]
MAX_MERGED_EXAMPLES = 2048  # larger batches gain nothing, and make their small requests wait


class Program:
    def __init__(self, entry: Entry, tiers: Tiers, threads: int, seconds: Counter[str]) -> None:
        """The time that each submodule takes is added to `seconds`."""
        self.entry, self.parse, self._seconds = entry, Parser(entry).parse, seconds
        self.max_merged = min(MAX_MERGED_EXAMPLES, entry.ranges.get(BATCH, (1, MAX_MERGED_EXAMPLES))[1])
        self._parts = feature_parts(entry)
        self._names = [output.name for output in entry.outputs]
        self._steps: list[tuple[str, Callable[[Values], None]]] = []
        for submodule in entry.submodules:
            for step in submodule.steps:
                if isinstance(step, GraphStep):
                    self._steps.append(
                        (submodule.name, Graph(step, tiers.devices.get(submodule.device), tiers, threads))
                    )
                else:
                    self._steps.append((submodule.name, TableBatch(step, submodule.device, tiers, entry)))

    def merge_key(self, batch: Batch) -> Hashable | None:
        """Batches with equal keys can be merged. One with shared inputs is cheaper alone."""
        if self.entry.unmergeable or batch.shared:
            return None
        return tuple(array.shape[1:] for array in batch.tensors.values())

    def run(self, batch: Batch) -> Outputs:
        values = Values(batch, self._parts)
        started = time.perf_counter()
        for submodule, step in self._steps:
            step(values)
            ended = time.perf_counter()
            self._seconds[submodule] += ended - started  # type: ignore[assignment]
            started = ended
        return dict(zip(self._names, values.on_host(self.entry.results), strict=True))

    def run_merged(self, batches: Sequence[Batch]) -> list[Outputs]:
        """What each batch gives alone, computed together and parted by the outputs' batch info."""
        if len(batches) == 1:
            return [self.run(batches[0])]
        merged = self.run(merge_batches(batches))
        parted: list[Outputs] = [{} for _ in batches]
        for output in self.entry.outputs:
            start = 0
            for batch, outputs in zip(batches, parted, strict=True):
                if output.batch == "constant":
                    outputs[output.name] = merged[output.name]
                    continue
                rows = batch.size
                if output.batch == "jagged":
                    rows = len(batch.bags.feature(self._parts[f"{output.feature}.values"][0])[0])
                outputs[output.name] = merged[output.name][start : start + rows]
                start += rows
        return parted

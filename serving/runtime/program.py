"""One entry of a model, ready to run: parse, merge, run the submodules, part the results."""

import time
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import pairwise

import numpy as np

from tierserve.serving.folder.manifest import BATCH, Entry, GraphStep, LookupStep
from tierserve.serving.inputs.batch import Batch, Parser, merge_batches
from tierserve.serving.inputs.values import Array
from tierserve.serving.runtime.steps import Graph, TableBatch, Values, feature_parts
from tierserve.serving.runtime.tiers import Tiers

Outputs = dict[str, Array]
Step = tuple[str, Callable[[Values], None]]  # with its submodule's name
MAX_MERGED_EXAMPLES = 2048  # larger batches gain nothing, and make their small requests wait
_PART_EXAMPLES, _MAX_PARTS = 64, 4  # smaller parts would leave the disk's queue short


class Program:
    def __init__(self, entry: Entry, tiers: Tiers, threads: int, seconds: Counter[str]) -> None:
        """The time that each submodule takes is added to `seconds`."""
        self.entry, self.parse, self._seconds = entry, Parser(entry).parse, seconds
        self.max_merged = min(MAX_MERGED_EXAMPLES, entry.ranges.get(BATCH, (1, MAX_MERGED_EXAMPLES))[1])
        self._parts = feature_parts(entry)
        self._names = [output.name for output in entry.outputs]
        self._steps: list[Step] = []
        for submodule in entry.submodules:
            for step in submodule.steps:
                if isinstance(step, GraphStep):
                    self._steps.append(
                        (submodule.name, Graph(step, tiers.devices.get(submodule.device), tiers, threads))
                    )
                else:
                    self._steps.append((submodule.name, TableBatch(step, submodule.device, tiers, entry)))
        self._reading = _steps_until_read(entry)
        self._reader = ThreadPoolExecutor(1, "tierserve-read")

    def merge_key(self, batch: Batch) -> Hashable | None:
        """Batches with equal keys can be merged. One with shared inputs is cheaper alone."""
        if self.entry.unmergeable or batch.shared:
            return None
        return tuple(array.shape[1:] for array in batch.tensors.values())

    def run(self, batch: Batch) -> Outputs:
        parts = min(_MAX_PARTS, batch.size // _PART_EXAMPLES) if self._reading else 1
        if parts > 1:
            return self._run_overlapped(batch, parts)
        return self._finish(self._advance(Values(batch, self._parts), self._steps))

    def _advance(self, values: Values, steps: Sequence[Step]) -> Values:
        started = time.perf_counter()
        for submodule, step in steps:
            step(values)
            ended = time.perf_counter()
            self._seconds[submodule] += ended - started  # type: ignore[assignment]
            started = ended
        return values

    def _finish(self, values: Values) -> Outputs:
        return dict(zip(self._names, values.on_host(self.entry.results), strict=True))

    def _run_overlapped(self, batch: Batch, parts: int) -> Outputs:
        """In parts: one part's dense layers run while another thread waits for the next's SSD rows."""
        reading, rest = self._steps[: self._reading], self._steps[self._reading :]
        bounds = [batch.size * part // parts for part in range(parts + 1)]
        coming = [
            self._reader.submit(self._advance, Values(batch.part(*span), self._parts), reading)
            for span in pairwise(bounds)
        ]
        try:
            done = [self._finish(self._advance(each.result(), rest)) for each in coming]
        finally:
            wait(coming)  # nothing may read the rows once this batch is over
        return {
            out.name: done[0][out.name]
            if out.batch == "constant"
            else np.concatenate([d[out.name] for d in done])
            for out in self.entry.outputs
        }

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


def _steps_until_read(entry: Entry) -> int:
    """The steps up to the last lookup, if some wait for the SSD and a batch may be cut. Else 0."""
    steps = [step for submodule in entry.submodules for step in submodule.steps]
    lookups = {count: step for count, step in enumerate(steps, 1) if isinstance(step, LookupStep)}
    kernels = {each.kernel for step in lookups.values() for group in step.groups for each in group.lookups}
    can_cut = not entry.unmergeable and entry.ranges.get(BATCH, (0, 0))[0] <= _PART_EXAMPLES
    return max(lookups) if can_cut and "ssd" in kernels and max(lookups) < len(steps) else 0

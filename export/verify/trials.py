"""Verify: load the unpublished result, and compare it with the original at other batch sizes.

The original is given the dequantized rows, so a difference is a wrong graph and never quantization.
This pass also finds out whether requests may be merged, which shapes alone can't tell.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tierserve.common.errors import ExportError, TierserveError
from tierserve.export.capture.entry_point import EntryPoint
from tierserve.export.capture.signature import Sample
from tierserve.export.capture.table_source import TableSource
from tierserve.export.capture.table_weight import RowsOf, made_up_rows
from tierserve.export.verify.compare import difference, tolerance_for
from tierserve.serving.folder.manifest import BATCH, FeaturePart, GraphStep, LookupStep
from tierserve.serving.messages import Query
from tierserve.serving.runtime.merging import Outputs
from tierserve.serving.runtime.program import Program
from tierserve.tables.formats import Floats, Ints
from tierserve.tables.kernels.records import DROPPED
from tierserve.tables.lookup import read, rows_of
from tierserve.tables.store.view import View

_SIZES = (1, 2, 7, 38)


class WrongGraphError(ExportError):
    """The exported entry doesn't compute what the original does."""

    def __init__(self, title: str, difference: str) -> None:
        super().__init__(
            f"{title} was captured wrongly, and this is not quantization error: {difference} "
            "Python code that depends on a tensor's size or values is the usual cause."
        )
        self.difference = difference


def trained_rows(view: View, quantized: bool) -> RowsOf:
    """Rows from the checkpoint, not from the files being verified."""

    def rows(source: TableSource, ids: Ints) -> tuple[Floats, Any]:
        if source.name not in view.numbers:  # no output depends on it
            return made_up_rows(source, ids)
        table = view.table(source.name)
        slots = rows_of(view, table, ids)
        values = source.take(np.maximum(slots, 0))
        if quantized and not source.quantized:
            values = table.format.dequantize(table.format.quantize(values), table.dim)
        return np.where(slots[:, None] >= 0, values, np.float32(0)), slots == DROPPED

    return rows


def served_rows(view: View) -> RowsOf:
    """Rows from the folder, for an export that keeps its tables."""

    def rows(source: TableSource, ids: Ints) -> tuple[Floats, Any]:
        if source.name not in view.numbers:
            return made_up_rows(source, ids)
        table = view.table(source.name)
        return read(view, table, ids), rows_of(view, table, ids) == DROPPED

    return rows


def _made_from(steps: list[GraphStep | LookupStep]) -> Iterator[tuple[str, Sequence[str]]]:
    """Each value, in order, and those that it is made from. A step's lookups don't depend on each other."""
    for step in steps:
        if isinstance(step, GraphStep):
            yield from ((output, step.inputs) for output in step.outputs)
        else:
            yield from (
                (g.output, [name for source in g.sources for name in source.names]) for g in step.groups
            )


class Trials:
    """One entry's batches, each run through the original and through the export."""

    def __init__(
        self, entry_point: EntryPoint, program: Program, id_limits: Mapping[str, int], exact: RowsOf
    ) -> None:
        self._entry_point, self._program, self._limits, self._exact = entry_point, program, id_limits, exact
        self._difference = partial(
            difference, tolerance=tolerance_for(entry_point.prepared.model.parameters())
        )

    def served(self, sample: Sample, shared: Sample | None = None) -> Outputs:
        request = self._entry_point.samples.request
        return self._program.run(self._program.parse(Query(request(sample), shared and request(shared))))

    def original(self, sample: Sample, rows: RowsOf) -> Outputs:
        self._entry_point.prepared.lookups.rows_of = rows
        return self._entry_point.run(sample)

    def check_graph(self) -> None:
        for label, sample in self.samples():
            try:
                expected = self.original(sample, self._exact)
            except Exception as error:
                if sample is self._entry_point.samples.example:
                    raise self._entry_point.failure("fails on example_inputs", error, "") from error
                continue  # the original doesn't take this batch either
            try:
                problem = self._difference(self.served(sample), expected)
            except TierserveError as error:
                problem = str(error)
            if problem:
                raise WrongGraphError(self._entry_point.title, f"on {label}, {problem}")

    def mixes_examples(self) -> bool:
        """Whether a request's outputs change when it is merged with others."""
        if self._program.max_merged < sum(_SIZES[:3]):
            return True
        for seed in range(3):
            samples = [
                self._entry_point.samples.random(size, 10 * seed + size, self._limits) for size in _SIZES[:3]
            ]
            try:
                batches = [
                    self._program.parse(Query(self._entry_point.samples.request(sample)))
                    for sample in samples
                ]
                pairs = zip(self._program.run_merged(batches), map(self._program.run, batches), strict=True)
                if any(self._difference(merged, alone) for merged, alone in pairs):
                    return True
            except TierserveError:
                return True
        return False

    def shares_rightly(self) -> bool:
        """Whether each step that may run once gives what it gives for the inputs repeated."""
        entry, samples = self._program.entry, self._entry_point.samples
        steps = [step for submodule in entry.submodules for step in submodule.steps]
        for step in (step for step in steps if isinstance(step, GraphStep) and step.once):
            needed = set(step.inputs)
            for output, inputs in reversed(list(_made_from(steps))):
                needed.update(inputs if output in needed else ())
            for feature in entry.features:
                parts = {feature.part_name(part) for part in FeaturePart}
                needed |= parts if needed & parts else set()
            whole = samples.random(5, 0, self._limits)
            one, repeated = samples.pick(whole, [0]), samples.pick(whole, [0] * 5)
            rest = {name: value for name, value in whole.items() if name not in needed}
            with contextlib.suppress(TierserveError):
                once = self.served(rest, {name: value for name, value in one.items() if name in needed})
                if not self._difference(once, self.served(repeated | rest)):
                    continue
            return False
        return True

    def largest_gap(self, other: Callable[[Sample], Outputs]) -> float:
        """Between the export's scores and another's."""
        largest = 0.0
        for _, sample in self.samples():
            with contextlib.suppress(Exception), np.errstate(invalid="ignore"):  # as in check_graph
                served, expected = self.served(sample), other(sample)
                gaps = [
                    np.abs(served[n] - e.reshape(served[n].shape))
                    for n, e in expected.items()
                    if e.dtype.kind == "f"
                ]
                largest = max([largest, *(float(gap[np.isfinite(gap)].max(initial=0)) for gap in gaps)])
        return largest

    def samples(self) -> Iterator[tuple[str, Sample]]:
        samples, entry = self._entry_point.samples, self._program.entry
        yield "the example", samples.example
        if entry.features:
            yield "a batch with no ids", samples.emptied()
        low, high = entry.ranges.get(BATCH, (1, max(_SIZES)))
        for size in (size for size in _SIZES if samples.batched and low <= size <= high):
            yield f"a batch of {size}", samples.random(size, size, self._limits)
        varying = {axis for tensor in entry.tensors for axis in tensor.shape[1:] if isinstance(axis, str)} - {
            BATCH
        }
        for axis in sorted(varying):
            shorter = dict(samples.example)
            for tensor in entry.tensors:
                shorter[tensor.name] = shorter[tensor.name][
                    tuple(slice(-1 if a == axis else None) for a in tensor.shape)
                ]
            size = min(shorter[t.name].shape[t.shape.index(axis)] for t in entry.tensors if axis in t.shape)
            if size >= entry.ranges.get(axis, (1, 0))[0]:
                yield f"a shorter axis {axis}", shorter

"""Measure a verified entry for export's report: what quantization costs, and what limits its requests."""

import contextlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tierserve.common.errors import ExportError
from tierserve.export.engines.choice import ONNX_INT8
from tierserve.export.notes import Note, NoteKind
from tierserve.export.report import auc
from tierserve.export.verify.compare import largest_finite
from tierserve.export.verify.loaded import LoadedEntry
from tierserve.export.verify.original import OriginalModel
from tierserve.serving.folder.manifest import Entry
from tierserve.serving.inputs.values import Array, to_floats
from tierserve.serving.runtime.merging import Outputs


class Measurement(NamedTuple):
    original: OriginalModel
    served: LoadedEntry  # the entry as it is to be published
    score_difference: float  # the largest, from the original with its float rows
    notes: list[Note]


def measure(original: OriginalModel, entry: Entry, verified: LoadedEntry) -> Measurement:
    """Measure an entry on the batches that it was verified with.

    Args:
        original: The entry point that it was built from.
        entry: The entry as it is to be published.
        verified: The build that the verifier accepted. If `entry` is in int8, this is its float form.
    """
    notes = []
    served = verified
    if verified.manifest.engine == ONNX_INT8:
        served = LoadedEntry(original.name, entry, verified.manifest, verified.folder, whole_batches=True)
        moved = _int8_difference(original, served, verified)
        text = f"{original.title} has an int8 dense part, which moves scores by up to {moved:.2g}."
        notes.append(Note(NoteKind.INT8_ERROR, text))
    notes += _request_limits(original.title, entry)
    return Measurement(original, served, _score_difference(original, served), notes)


def _score_difference(original: OriginalModel, served: LoadedEntry) -> float:
    """Return how far the served scores lie from those of the original with its float rows."""
    largest = 0.0
    for _, sample in original.trial_samples(served.entry):
        with contextlib.suppress(Exception):  # as in verification, the original may not take every batch
            outputs = served.run(original.query(sample))
            largest = max(largest, _largest_gap(outputs, original.run_unquantized(sample, served)))
    return largest


def _int8_difference(original: OriginalModel, in_int8: LoadedEntry, in_float: LoadedEntry) -> float:
    """Return how far an entry's scores move when its dense part goes to int8."""
    largest = 0.0
    for _, sample in original.trial_samples(in_int8.entry):
        with contextlib.suppress(Exception):  # a batch that the original doesn't take was never verified
            query = original.query(sample)
            largest = max(largest, _largest_gap(in_int8.run(query), in_float.run(query)))
    return largest


def _largest_gap(outputs: Outputs, expected: Outputs) -> float:
    largest = 0.0
    for name, wanted in expected.items():
        if np.issubdtype(wanted.dtype, np.floating):
            got = outputs[name]
            with np.errstate(invalid="ignore"):  # both may hold infinity
                gaps = got - wanted.reshape(got.shape)
            largest = max(largest, largest_finite(gaps))
    return largest


def _request_limits(title: str, entry: Entry) -> list[Note]:
    notes = []
    for axis, (low, high) in entry.ranges.items():
        sizes = f"{max(low, 1):,} to {high:,}"
        text = f"{title} takes only {sizes} on the axis '{axis}', since its code tests that size."
        notes.append(Note(NoteKind.REQUEST_LIMIT, text))
    if entry.unmergeable:
        text = f"{title} is never given merged requests, since {entry.unmergeable}."
        notes.append(Note(NoteKind.REQUEST_LIMIT, text))
    return notes


def auc_before_and_after(
    measured: Measurement, labelled: Iterable[tuple[object, object]]
) -> tuple[float, float]:
    """Return the AUC of an entry's first output, from the original and from the export.

    Raises:
        ExportError: There is no batch, or a batch doesn't have a label of 0 or 1 for each score.
    """
    original = measured.original
    scores_before = []
    scores_after = []
    all_labels = []
    for inputs, given_labels in labelled:
        sample = original.entry_point.signature.flatten(inputs)
        before = _first_output(original.run_unquantized(sample, measured.served))
        after = _first_output(measured.served.run(original.query(sample)))
        labels = to_floats(given_labels, "labels")
        if labels.size != after.size or not np.isin(labels, (0, 1)).all():
            raise ExportError(
                f"A labelled batch has {after.size} scores in its first output, so it needs as "
                "many labels, each 0 or 1."
            )
        scores_before.append(before)
        scores_after.append(after)
        all_labels.append(labels)
    if not all_labels:
        raise ExportError("`labelled` has no batches. Give pairs of (inputs, labels).")
    return auc(scores_before, all_labels), auc(scores_after, all_labels)


def _first_output(outputs: Outputs) -> Array:
    return next(iter(outputs.values()))

"""What export measured."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from tierserve.export.passes.quantize import Error
from tierserve.export.placement.plan_file import Plan
from tierserve.serving.folder.manifest import Manifest


class Report(NamedTuple):
    manifest: Manifest
    trained_bytes: dict[str, int]  # by table
    errors: dict[str, Error]  # of quantization, by table
    score_difference: float  # the largest, from the original with its float rows
    auc: tuple[float, float] | None  # of the original and of the export, on the labelled batches
    plan: Plan


def auc(scores: Iterable[Any], labels: Iterable[Any]) -> float:
    """The chance that a positive outscores a negative, with ties as half. Both come in batches."""
    score, label = (np.concatenate([np.ravel(batch) for batch in each]) for each in (scores, labels))
    _, places, counts = np.unique(score, return_inverse=True, return_counts=True)
    ranks, positive = (np.cumsum(counts) - (counts - 1) / 2)[places], label > 0
    ones, zeros = int(positive.sum()), int((~positive).sum())
    return (
        float((ranks[positive].sum() - ones * (ones + 1) / 2) / (ones * zeros))
        if ones and zeros
        else float("nan")
    )

"""Compare the indices that a top k, a sort or an argmax gives, through the scores that it ranked."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierserve.serving.inputs.values import Array


class Ranking(NamedTuple):
    """One call of a ranking op. Both arrays have a row for each list that it ranked."""

    scores: Array  # of every candidate
    indices: Array  # of the chosen candidates, in order
    axis: int  # along which the op ranked
    rank: int  # the number of axes of its scores
    epsilon: float  # of the scores' dtype, or 0 for integers

    @classmethod
    def of(cls, scores: Array, indices: Array, axis: int, epsilon: float) -> "Ranking":
        """Lay out the op's input and its result as rows."""
        score_rows = np.moveaxis(scores, axis, -1).reshape(-1, scores.shape[axis])
        ranking = cls(score_rows, indices, axis, scores.ndim, epsilon)
        return ranking._replace(indices=ranking.rows_of(indices))

    def rows_of(self, indices: Array) -> Array:
        """Return an output that holds this ranking's indices, with a row for each list."""
        if indices.ndim == self.rank:
            indices = np.moveaxis(indices, self.axis, -1)
        return indices.reshape(len(self.scores), -1)

    def gave(self, output: Array) -> bool:
        """Return whether an output is these indices, or some of their places, as `order[:, :10]` is."""
        if output.size == 0 or output.size % len(self.scores) != 0:
            return False
        rows = self.rows_of(output)
        places = np.flatnonzero(np.isin(self.indices[0], rows[0]))
        return np.array_equal(np.sort(self.indices[:, places]), np.sort(rows))

    def has_repeats(self, output: Array) -> bool:
        """Return whether some list of an output holds a candidate twice."""
        rows = np.sort(self.rows_of(output))
        return bool(np.any(rows[:, 1:] == rows[:, :-1]))

    def ties(self, got: Array, wanted: Array, tolerance: float) -> NDArray[np.bool_]:
        """Mark each index that has the score of the wanted one, within a relative tolerance."""
        got_scores = self._scores_of(self.rows_of(got))
        wanted_scores = self._scores_of(self.rows_of(wanted))
        tied = np.isclose(got_scores, wanted_scores, rtol=tolerance, atol=0)
        if got.ndim != self.rank:
            return tied.reshape(got.shape)
        return np.moveaxis(tied.reshape(np.moveaxis(got, self.axis, -1).shape), -1, self.axis)

    def among_chosen(self, got: Array, wanted: Array) -> NDArray[np.bool_]:
        """Mark each index that is among the wanted ones of its list, or that ties with one of them.

        A whole sort always holds the same candidates, so only its first half is counted.
        """
        got_scores = self._scores_of(self.rows_of(got))
        wanted_scores = self._scores_of(self.rows_of(wanted))
        candidates = self.scores.shape[1]
        if wanted_scores.shape[1] == candidates:
            half = (candidates + 1) // 2
            got_scores = got_scores[:, :half]
            wanted_scores = wanted_scores[:, :half]
        lowest = wanted_scores.min(axis=1, keepdims=True)
        highest = wanted_scores.max(axis=1, keepdims=True)
        among: NDArray[np.bool_] = (lowest <= got_scores) & (got_scores <= highest)
        return among

    def _scores_of(self, rows: Array) -> Array:
        """Return each index's score. It is NaN, which equals nothing, for an index that is out of range."""
        is_in_range = (rows >= 0) & (rows < self.scores.shape[1])
        scores = np.take_along_axis(self.scores, np.where(is_in_range, rows, 0), axis=1)
        return np.where(is_in_range, scores, np.nan)


def find_ranking(rankings: Iterable[Ranking], output: Array) -> Ranking | None:
    """Return the last of a run's rankings whose indices are this output of the same run."""
    if not np.issubdtype(output.dtype, np.integer):
        return None
    for ranking in reversed(list(rankings)):
        if ranking.gave(output):
            return ranking
    return None

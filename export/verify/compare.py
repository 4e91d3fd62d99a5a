"""Decide whether two runs gave the same outputs, within what engines and partial sums round differently."""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray

from tierserve.serving.inputs.values import Array
from tierserve.serving.runtime.merging import Outputs

_TOLERANCE = 2e-4
_HALF_PRECISION_TOLERANCE = 3e-2
_MIN_TOLERANCE_IN_EPSILONS = 10  # of the output's own dtype
_ABSOLUTE_TOLERANCE = 1e-6
_MAX_SCALE = 1e4  # a huge value, such as a mask's, must not excuse errors in the others
_VALUES_PER_ALLOWED_MISMATCH = 50  # among integers, since a near tie may rank either way


def tolerance_for(weights: Iterable[torch.Tensor]) -> float:
    """Return the relative tolerance for a model that has these dense weights."""
    for weight in weights:
        if weight.is_floating_point() and weight.itemsize < torch.float32.itemsize:
            return _HALF_PRECISION_TOLERANCE
    return _TOLERANCE


def find_difference(outputs: Outputs, expected: Outputs, tolerance: float) -> str | None:
    """Return a sentence about the first output that differs from the expected one, or None if none does."""
    for name, wanted in expected.items():
        got = outputs[name]
        # The original may squeeze a batch of one away.
        if got.squeeze().shape != wanted.squeeze().shape:
            return f"'{name}' has shape {list(got.shape)} in place of {list(wanted.shape)}."
        wanted = wanted.reshape(got.shape)

        if np.issubdtype(wanted.dtype, np.floating):
            wrong = _wrong_floats(got, wanted, tolerance)
            allowed_wrong = 0
        else:
            wrong = got != wanted
            allowed_wrong = wanted.size // _VALUES_PER_ALLOWED_MISMATCH
        if np.count_nonzero(wrong) > allowed_wrong:
            first = np.argmax(wrong)
            return f"'{name}' is {got.flat[first]:.6g} where the original gives {wanted.flat[first]:.6g}."
    return None


def _wrong_floats(got: Array, wanted: Array, tolerance: float) -> NDArray[np.bool_]:
    """Mark each value that is off by more than the tolerance, of itself and of the output's largest value."""
    epsilon = float(np.finfo(wanted.dtype).eps)
    relative = max(tolerance, _MIN_TOLERANCE_IN_EPSILONS * epsilon)
    scale = min(largest_finite(wanted), _MAX_SCALE)
    absolute = _ABSOLUTE_TOLERANCE + relative * scale
    return ~np.isclose(got, wanted, rtol=relative, atol=absolute, equal_nan=True)


def largest_finite(values: Array) -> float:
    """Return the largest magnitude among the finite values, or 0 if there are none."""
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))

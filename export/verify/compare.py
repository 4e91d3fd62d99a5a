"""Whether two runs gave the same outputs, within what engines and partial sums round differently."""

from collections.abc import Iterable

import numpy as np
import torch

from tierserve.serving.runtime.merging import Outputs


def tolerance_for(weights: Iterable[torch.Tensor]) -> float:
    return 3e-2 if any(weight.is_floating_point() and weight.itemsize < 4 for weight in weights) else 2e-4


def difference(outputs: Outputs, expected: Outputs, tolerance: float) -> str | None:
    for name, wanted in expected.items():
        got = outputs[name]
        if got.squeeze().shape != wanted.squeeze().shape:  # the original may squeeze a batch of one away
            return f"'{name}' has shape {list(got.shape)} in place of {list(wanted.shape)}."
        wanted = wanted.reshape(got.shape)
        if wanted.dtype.kind == "f":
            within = max(tolerance, 10 * float(np.finfo(wanted.dtype).eps))
            scale = min(1e4, float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0)))
            wrong, allowed = ~np.isclose(got, wanted, within, 1e-6 + within * scale, equal_nan=True), 0
        else:
            wrong, allowed = got != wanted, wanted.size // 50  # a near tie may rank either way
        if np.count_nonzero(wrong) > allowed:
            return (
                f"'{name}' is {got[wrong].flat[0]:.6g} where the original gives {wanted[wrong].flat[0]:.6g}."
            )
    return None

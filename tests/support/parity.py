"""A served model against the user's own, with none of export's code in between. Needs no TorchRec."""

import inspect
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn

from tierserve.export import export
from tierserve.serving import Predictor

FORMATS = [
    "torch",
    pytest.param("onnx", marks=pytest.mark.soak),
    pytest.param("torchscript", marks=pytest.mark.soak),
]


class Case(NamedTuple):
    model: nn.Module
    batch: Callable  # from a batch size to forward's arguments
    tolerance: float = 1e-5


def scrambled(model):
    """In eval mode, and with no weight left at a value, such as 1 or 0, that would hide a mistake."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) / 10)
    return model.eval()


def by_name(result, path=None):
    """The outputs, as the manual names them."""
    if isinstance(result, torch.Tensor):
        return {path or "output": result.float() if result.dtype == torch.bfloat16 else result}
    if hasattr(result, "to_dict"):
        return by_name(result.to_dict(), path or "output")
    if hasattr(result, "lengths"):
        return by_name({"values": result.values(), "lengths": result.lengths()}, path or "output")
    if isinstance(result, list | tuple):
        result = {number if path else f"output_{number}": each for number, each in enumerate(result)}
    elif not isinstance(result, Mapping):
        result = vars(result) if result is not None else {}
    paths = {f"{path}.{key}" if path else key: each for key, each in result.items()}
    return {name: value for key, each in paths.items() for name, value in by_name(each, key).items()}


def assert_close(outputs, expected, tolerance=1e-5):
    expected = {name: value.detach().numpy() for name, value in by_name(expected).items()}
    assert outputs.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(
            outputs[name].squeeze(), value.squeeze(), tolerance, tolerance, err_msg=name
        )


def request(model, arguments):
    return dict(zip(inspect.signature(model.forward).parameters, arguments, strict=False))


def assert_parity(served, case, batches, reference=None):
    for arguments in batches:
        with torch.no_grad():
            expected = (reference or case.model)(*arguments)
        assert_close(served.predict(request(case.model, arguments)).outputs, expected, case.tolerance)


def check(case, folder, reference=None, example_size=4, **options):
    """Export with float rows unless told otherwise, and compare at other batch sizes."""
    options = {"dtype": "fp32", "format": "torch"} | options
    report = export(case.model, case.batch(example_size), folder, **options)
    with Predictor(folder) as served:
        assert_parity(served, case, map(case.batch, (1, 7, 70)), reference)
    return report

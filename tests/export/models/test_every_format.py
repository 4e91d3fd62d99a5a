"""Every kind of model in every format, and split for a GPU."""

import pytest
import torch

from tests.support import library_cases, plain_cases, torchrec_cases
from tests.support.parity import check

CASES = [*torchrec_cases.ARCHITECTURES, *torchrec_cases.OTHERS, *plain_cases.CASES, *library_cases.CASES]
OPTIONS = {
    "auto": {"format": "auto"},
    "torchscript": {"format": "torchscript"},
    "split": {"device": "cuda", "placement": "cuda=30%,cpu=30%,ssd"},
}


# "auto" is the default engine, which users get, so CI runs it.
@pytest.mark.parametrize(
    "way",
    [
        pytest.param("auto", marks=pytest.mark.slow),
        pytest.param("torchscript", marks=pytest.mark.soak),
        pytest.param("split", marks=pytest.mark.soak),
    ],
)
@pytest.mark.parametrize("make", CASES)
def test_it_matches_the_original(make, way, tmp_path):
    torch.manual_seed(0)
    check(make(), tmp_path, **OPTIONS[way])

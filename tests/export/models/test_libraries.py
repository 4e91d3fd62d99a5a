"""Models that no one here wrote export unchanged. test_every_format.py tries more."""

import pytest
import torch

from tests.support import library_cases as cases
from tests.support.parity import check
from tierserve.serving import TierserveError


@pytest.mark.parametrize(
    "make", [cases.torchfm_deepfm, cases.torchfm_xdeepfm, cases.rechub_din, cases.rechub_dssm]
)
def test_a_public_model_matches(make, tmp_path):
    torch.manual_seed(0)
    check(make(), tmp_path)


def test_a_model_that_is_random_in_eval_mode_is_named_as_such(tmp_path):
    case = cases.torchfm("afm", "AttentionalFactorizationMachineModel", 8, 4, (0.2, 0.2))
    with pytest.raises(TierserveError, match=r"random in eval mode \(it calls aten.\w*dropout"):
        check(case, tmp_path)

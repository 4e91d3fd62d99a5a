"""Models that no one here wrote export unchanged. test_every_format.py tries more."""

import pytest
import torch

from tests.support import library_cases as cases
from tests.support.parity import assert_parity, check
from tierserve.serving import Predictor, TierserveError


@pytest.mark.parametrize(
    "make", [cases.torchfm_deepfm, cases.torchfm_xdeepfm, cases.rechub_din, cases.rechub_dssm]
)
def test_a_public_model_matches(make, tmp_path):
    torch.manual_seed(0)
    check(make(), tmp_path)


@pytest.mark.parametrize(
    ("make", "table"),
    [
        (cases.rechub_stamp, "item_emb"),
        pytest.param(cases.rechub_hstu, "token_embedding", marks=pytest.mark.soak),
        pytest.param(
            lambda: cases.rechub_hstu(score_norm="l2", temperature=0.1),
            "token_embedding",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_public_model_that_scores_all_items_has_a_live_item_table(make, table, tmp_path):
    torch.manual_seed(0)
    case = make()
    check(case, tmp_path, dtype={"*": "fp32"})
    rows = torch.randn(3, cases.DIM)
    case.model.get_submodule(table).weight.data[[2, 7, 19]] = rows
    with Predictor(tmp_path) as served:
        served.write(table, [2, 7, 19], rows)
        assert_parity(served, case, [case.batch(9)])


def test_a_model_that_is_random_in_eval_mode_is_named_as_such(tmp_path):
    case = cases.torchfm("afm", "AttentionalFactorizationMachineModel", 8, 4, (0.2, 0.2))
    with pytest.raises(TierserveError, match=r"random in eval mode \(it calls aten.\w*dropout"):
        check(case, tmp_path)

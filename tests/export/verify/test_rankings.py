"""Indices are right if they have the right scores, and the report says how many quantization keeps."""

import numpy as np
import pytest
import torch

from tests.support.plain_cases import ROWS, Model, ids
from tierserve.export import export
from tierserve.export.placement.options import PlacementOptions
from tierserve.export.reshard import reshard
from tierserve.export.verify.compare import find_difference, tolerance_for
from tierserve.serving import Predictor, TierserveError
from tierserve.serving.settings import Settings

SCORES = torch.tensor([[0.5, 3.0, 0.5, -torch.inf, 2.0, -torch.inf], [1.0, 2.0, 3.0, 4.0, 4.0000005, 0.0]])
RANKINGS = {
    "topk": lambda scores: scores.topk(5).indices,
    "a slice of a sort": lambda scores: scores.argsort(descending=True)[:, :5],
    "along the first axis": lambda scores: scores.T.topk(5, dim=0).indices,
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", RANKINGS)
@pytest.mark.parametrize(
    ("answer", "is_right"),
    [
        ([[1, 4, 0, 2, 3], [4, 3, 2, 1, 0]], True),
        ([[1, 4, 2, 0, 5], [3, 4, 2, 1, 0]], True),
        ([[1, 4, 2, 0, -1], [4, 3, 2, 1, 0]], False),
        ([[4, 1, 0, 2, 3], [4, 3, 2, 1, 0]], False),
        ([[1, 4, 0, 0, 3], [4, 3, 2, 1, 0]], False),
        ([[1, 4, 0, 2, 6], [4, 3, 2, 1, 0]], False),
        ([[1, 4, 0, 2, 3], [4, 3, 2, 1, -1]], False),
    ],
)
def test_any_order_of_equal_scores_is_right_and_no_other(name, answer, is_right):
    def run():
        return {"top": RANKINGS[name](SCORES).numpy()}

    got = np.array(answer).T if name == "along the first axis" else np.array(answer)
    assert (find_difference({"top": got}, run(), tolerance_for([]), run) is None) == is_right


def test_one_wrong_index_in_a_hundred_is_refused(tmp_path):
    def score(model, x):
        top = model.head(model.table(x)).squeeze(2).argsort(descending=True)
        if not torch.compiler.is_exporting() and x.size(0) == 7:
            top[0, [0, -1]] = top[0, [-1, 0]]
        return top

    model = Model(score, rows=10_000)
    with pytest.raises(TierserveError, match=r"captured wrongly.* a batch of 7"):
        export(model, (torch.randint(10_000, (4, 30)),), tmp_path, format="torch")


def few_are_left(model, x):
    scores = model.head(model.table(x)).squeeze(2).masked_fill(x % 8 > 0, -torch.inf)
    top = scores.topk(10)
    chosen = x.gather(1, top.indices)
    return {
        "scores": top.values,
        "places": top.indices,
        "ids": chosen,
        "rescored": model.table(chosen).sum(2),
    }


def test_a_mask_that_leaves_fewer_than_k_passes_on_onnx_and_in_a_reshard(tmp_path):
    report = export(Model(few_are_left), (ids(4, 30),), tmp_path, format="onnx", dtype="fp32")
    assert report.manifest.entries["main"].unmergeable is None
    assert report.overlap["places"] == 1
    manifest, _ = reshard(Settings(str(tmp_path)), PlacementOptions(), "torch")
    assert {step.engine for step in manifest.entries["main"].graph_steps} == {"torch"}


def test_the_report_gives_the_overlap_of_indices_after_quantization(tmp_path):
    def top(model, x):
        places = model.head(model.table(x)).squeeze(2).topk(5).indices
        return {"places": places, "ids": x.gather(1, places)}

    model = Model(top, rows=20 * ROWS)
    candidates = torch.randint(20 * ROWS, (500, 100))
    report = export(model, (candidates[:4],), tmp_path, format="torch", dtype="int2")
    with Predictor(tmp_path) as served:
        got = served.predict({"x": candidates}).outputs["places"]
    wanted = model(candidates)["places"].numpy()
    overlap = np.mean([np.isin(*lists) for lists in zip(got, wanted, strict=True)])
    assert overlap < 0.9
    assert report.overlap == pytest.approx({"places": overlap, "ids": overlap}, abs=0.08)

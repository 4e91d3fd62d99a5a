"""Which uses of a table's weight become scans, what is fused with them, and what stays dense."""

import pytest
import torch
from torch.nn import functional as F

from tests.support.parity import assert_parity, check
from tests.support.retrieval import DIM, ITEMS, retriever
from tierserve.export import export
from tierserve.serving import Predictor, TierserveError

INF = float("inf")
K = 5


def products(model, x, seen, genre):
    weight = model.items.weight
    unit = F.normalize(weight, dim=-1)
    sequence = model.items(seen)
    return {
        "matmul": x @ weight.T,
        "mm": torch.mm(x, weight.data.t().contiguous()),
        "table_first": weight @ x.T,
        "linear": F.linear(sequence, weight),
        "tied": model.head(x),
        "addmm": torch.addmm(model.price, x, weight.transpose(0, 1)),
        "einsum": torch.einsum("...d,nd->...n", sequence, weight),
        "einsum_reordered": torch.einsum("nd,bld->bnl", weight, sequence),
        "slices": x @ weight[1:][2:].T,
        "slice_to_end": x @ weight.T[:, 5:-2],
        "cosine": unit[seen[:, 0]] @ unit[1:].T,
        "lengths": x @ (weight / (weight.norm(dim=1, keepdim=True) + 0.5)).T,
        "in_double": x.double() @ weight.double().T,
    }


@pytest.mark.slow
def test_every_spelling_of_a_product_is_a_scan_of_a_live_table(tmp_path):
    case = retriever(products)
    manifest = check(case, tmp_path).manifest
    assert not any("matrix" in note for note in manifest.notes)
    rows = torch.randn(3, DIM)
    case.model.items.weight.data[[0, 6, ITEMS - 1]] = rows
    with Predictor(tmp_path) as served:
        served.write("items", [0, 6, ITEMS - 1], rows)
        assert_parity(served, case, [case.batch(6)])


def assigned(scores, seen, model):
    scores = scores.clone()
    scores[:, 0] = -INF
    scores[:, 3:200] = -INF
    scores[:, -50:] = -INF
    scores[torch.arange(seen.shape[0])[:, None], seen] = 99.0
    scores[:, model.stock == 1] = -INF
    return scores


def rankings(model, x, seen, genre):
    scores = x @ model.items.weight.T
    is_seen = torch.zeros_like(scores, dtype=torch.bool).scatter(1, seen, True)
    in_genre = model.genre_of[None, :] == genre[:, None]
    adjusted = {
        "plain": scores,
        "tied": model.head(x) / 0.3,
        "arithmetic": 1 - (model.price - 2 * scores) * (genre[:, None] - 0.5) - model.stock,
        "scatter": scores.scatter(1, seen, 50.0) + model.price,
        "filters": scores.masked_fill((model.stock == 0) | ~in_genre | (model.price > 0.7), -INF),
        "where": torch.where(model.has_genre[:, genre].T & ~is_seen, scores, torch.full_like(scores, -1e9)),
        "added_mask": scores + 30 * is_seen.float() - 1e9 * (1 - in_genre.float()),
        "bits": scores * ((model.stock & (genre[:, None] + 1)) != 0),
        "assigned": assigned(scores + model.price, seen, model) + model.price,
        "last_place": model.head(model.items(seen))[:, -1],
        "transposed": (model.items.weight @ x.T).T,
        "sigmoid": torch.sigmoid(scores / 10),
    }
    outputs = {name: tuple(each.topk(K)) for name, each in adjusted.items()}
    outputs["scatter"] = outputs["scatter"][0]
    outputs["assigned"] = outputs["assigned"][0]
    return outputs | {
        "smallest": tuple(scores.topk(K, largest=False)),
        "at_most": scores.topk(min(K, scores.shape[1])).indices,
        "argmax": scores.argmax(1),
        "argsort": scores.argsort(dim=1, descending=True)[:, :K],
    }


@pytest.mark.parametrize("tables", [(), pytest.param(["stock", "price", "*genre*"], marks=pytest.mark.soak)])
def test_masks_and_rankings_are_fused_with_the_scan(tables, tmp_path):
    manifest = check(retriever(rankings), tmp_path, tables=tables).manifest
    assert not manifest.notes
    entry = manifest.entries["main"]
    assert all(step.scan.k for step in entry.scan_steps)
    assert not [each.tensor for each in entry.boundary if each.tensor.shape == ("batch", ITEMS)]


@pytest.mark.slow
def test_a_ranking_that_is_not_fused_is_right_and_noted(tmp_path):
    def score(model, x, seen, genre):
        scores = x @ model.items.weight.T
        return scores.softmax(1).topk(K).indices, torch.arange(model.items.weight.shape[0]) + genre[:, None]

    (note,) = check(retriever(score), tmp_path, format="auto").manifest.notes
    assert "'softmax' isn't fused" in note


def attends(model, x, seen, genre):
    return (x @ model.items.weight.T).softmax(1) @ model.items.weight + model.items(seen).sum(1)


def caches(model, x, seen, genre):
    if not hasattr(model, "unit"):
        model.unit = F.normalize(model.items.weight)
    return (x + model.items(seen).sum(1)) @ model.unit.T


@pytest.mark.parametrize(("score", "use"), [(attends, "in 'matmul'"), (caches, "outside any product")])
def test_another_use_stays_dense_with_advice(score, use, tmp_path):
    report = check(retriever(score), tmp_path, dtype={"users": "fp32", "*": "int4"})
    (note,) = report.manifest.notes
    assert f"'items' is also used as a matrix, {use}" in note
    assert "x @ weight.T" in note
    with Predictor(tmp_path) as served:
        served.write("users", [1], [[0.0] * DIM])
        with pytest.raises(TierserveError, match="used as a matrix"):
            served.write("items", [1], [[0.0] * DIM])


@pytest.mark.parametrize(
    ("score", "options", "message"),
    [
        (attends, {"dtype": {"items": "int8"}}, "dtype: table 'items' is used as a matrix"),
        (attends, {"placement": {"it*": "ssd"}}, "placement: table 'items' is used as a matrix"),
        (attends, {"key_value": 1000}, "key_value: table 'items' is used as a matrix"),
        (lambda m, x, *_: x @ m.items.weight.T, {"placement": {"items": "remote:a"}}, "on another host"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_an_error(score, options, message, tmp_path):
    case = retriever(score)
    with pytest.raises(TierserveError, match=message):
        export(case.model, case.batch(3), tmp_path, **options)

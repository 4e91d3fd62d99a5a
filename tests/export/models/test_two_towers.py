"""Several outputs, several entries, and one user for many candidates."""

import numpy as np
import pytest
import torch

from tests.support import torchrec_cases as cases
from tests.support.models import kjt
from tests.support.parity import assert_close, check
from tierserve.serving import Predictor, TierserveError
from tierserve.serving.runtime import steps

USER = {"user": [7], "seen": [1, 2, 2]}


def best_films(model, profile, ids):
    every = kjt({"film": [[film] for film in range(cases.ROWS)]})
    best = (model.user(profile, ids) @ model.film_mlp(model.films(every).values()).T).topk(3)
    return {"scores": best.values, "films": best.indices}


@pytest.fixture(scope="module")
def towers(tmp_path_factory):
    torch.manual_seed(0)
    case, folder = cases.two_towers(), tmp_path_factory.mktemp("towers")
    example = torch.randn(2, 3), cases.jagged(["user", "seen"], 2)
    check(case, folder, entries={"user": (cases.TwoTowers.user, example), "best": (best_films, example)})
    with Predictor(folder) as served:
        yield case.model, served


def test_entries_take_only_their_own_inputs(towers):
    model, served = towers
    inputs = {"profile": torch.randn(9, 3), "ids": cases.jagged(["seen", "user"], 9)}
    assert_close(served.predict(inputs, entry="user").outputs, model.user(**inputs))
    assert_close(served.predict(inputs, entry="best").outputs, best_films(model, **inputs))
    with pytest.raises(TierserveError, match="'film' is missing"):
        served.predict(inputs)


def test_a_shared_user_is_the_user_repeated_and_computed_once(towers, monkeypatch):
    model, served = towers
    profile, films, rows = torch.randn(3), [[n] for n in range(20)], []
    run = steps.Graph.run

    def recorded(graph, values):
        run(graph, values)
        rows.append(len(values[graph._step.outputs[0]]))

    monkeypatch.setattr(steps.Graph, "run", recorded)
    outputs = served.predict({"film": films}, shared={"profile": profile, **USER}).outputs
    repeated = kjt({name: [bag] * 20 for name, bag in USER.items()} | {"film": films})
    assert_close(outputs, model(profile.expand(20, 3), repeated))
    assert rows == [1, 20]


def test_entries_share_the_live_rows(towers):
    model, served = towers
    row = np.ones((1, cases.DIM), np.float32)
    served.write("films", [4], row * 9)
    model.films.embedding_bags["films"].weight.data[4] = 9
    served.write("users", [7], row)
    model.users.embedding_bags["users"].weight.data[7] = 1
    inputs = {"profile": torch.randn(1, 3), "ids": kjt({name: [bag] for name, bag in USER.items()})}
    assert_close(served.predict(inputs, entry="user").outputs, model.user(**inputs))
    assert_close(served.predict(inputs, entry="best").outputs, best_films(model, **inputs))

"""A Streamer with the trainer's growing list of names."""

import numpy as np
import pytest
import torch

from tests.support.named import FILMS, USERS, Ranker, named_folder, rows_of
from tierserve.common.errors import RequestError
from tierserve.serving import Predictor
from tierserve.streaming import Streamer


@pytest.fixture
def served(tmp_path):
    with Predictor(named_folder(tmp_path)) as served:
        yield served


def train(model, rows):
    model.zero_grad()
    outputs = model(torch.tensor([0]), torch.tensor([rows]))
    (outputs["scores"].sum() + outputs["bias"].sum()).backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()


def test_rows_go_by_their_names_and_only_once_they_have_one(served):
    model = Ranker()
    films = list(FILMS)
    served.write("films", ["the app's own", "9"], rows_of([70, 80]))
    with Streamer(model, served, vocabulary={"films": films, "users": USERS}) as streamer:
        train(model, [2, 9, 10])
        streamer.resync()
        streamer.flush()
        assert served.describe()["tables"]["films"]["stored"] == len(FILMS) + 2
        assert streamer.rows_pending == 0

        films.append("trained before it was named")
        streamer.step()
        films.append("named before it is trained")
        train(model, [10, 11])
    np.testing.assert_array_equal(served.read("films", films), model.films.weight.detach()[:11])
    np.testing.assert_array_equal(served.read("bias", films), model.bias.weight.detach()[:11])
    np.testing.assert_array_equal(served.read("films", ["the app's own", "9", "11"]), rows_of([70, 80, 0]))


@pytest.mark.parametrize(
    ("vocabulary", "message"),
    [
        (None, "served by name"),
        ({"films": FILMS}, "'users' is served by name"),
        ({"flims": FILMS}, "matches no table"),
        ({"*": {"tt1": 1}}, "in the order of their rows"),
    ],
)
def test_a_table_that_is_served_by_name_needs_its_list(served, vocabulary, message):
    with pytest.raises(RequestError, match=message):
        Streamer(Ranker(), served, vocabulary=vocabulary)

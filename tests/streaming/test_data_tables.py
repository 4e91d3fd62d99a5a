"""Streaming a model that has data tables, judged by the model's own buffers."""

import pytest
import torch
from torch import nn

from tests.support.catalog import EXAMPLE, Catalog, assert_serves, catalog_folder
from tierserve.common.errors import RequestError
from tierserve.serving import Predictor
from tierserve.streaming import Streamer


@pytest.fixture
def served(tmp_path):
    with Predictor(catalog_folder(tmp_path)) as predictor:
        yield predictor


def test_only_what_the_trainer_changes_is_sent(served):
    model = Catalog()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.125)
    served.write("stock", [30], [99])
    with Streamer(nn.ModuleDict({"wrapped": model}), served) as streamer:
        for step in range(3):
            optimizer.zero_grad()
            model(**EXAMPLE)["score"].sum().backward()
            optimizer.step()
            model.stock[step] = 7
            model.barcode.data[step] -= 5
            model.sizes[step, 1, 2] = 0.3
            streamer.step()
        model.facts.listed = ~model.facts.listed
    model.stock[30] = 99
    assert_serves(served, model)


def test_resync_sends_all_but_what_is_ignored(served):
    model = Catalog(seed=1)
    with Streamer(model, served, ignore=["stock"]) as streamer:
        streamer.resync()
    model.stock = Catalog().stock
    assert_serves(served, model)


def test_a_tensor_of_another_type_is_refused(served):
    model = Catalog()
    model.stock = model.stock.float()
    with pytest.raises(RequestError, match=r"'stock' has float32 values .* and int16"):
        Streamer(model, served)

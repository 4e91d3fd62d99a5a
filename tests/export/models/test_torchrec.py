"""TorchRec's models and modules give what they gave, or what TorchRec's own quantization gives."""

import numpy as np
import pytest
import torch
from torch import nn
from torchrec import DataType, KeyedJaggedTensor
from torchrec.inference.modules import quantize_inference_model
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingCollection
from torchrec.modules.mc_modules import (
    LFU_EvictionPolicy,
    ManagedCollisionCollection,
    MCHManagedCollisionModule,
)
from torchrec.quant.embedding_modules import QuantManagedCollisionEmbeddingCollection, quantize_state_dict

from tests.support import torchrec_cases as cases
from tests.support.models import torchrec_quantized
from tests.support.parity import Case, assert_close, check, scrambled
from tierserve.serving import Predictor

pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("make", cases.ARCHITECTURES)
def test_an_architecture_scores_as_torchrec_quantized(make, tmp_path):
    case = make()
    check(case, tmp_path, torchrec_quantized(case.model), example_size=1, dtype="int8")


@pytest.mark.parametrize("make", [cases.older_position_weighted, cases.padded_to_longest, cases.rearranged])
def test_jagged_tensors_may_be_taken_apart(make, tmp_path):
    check(make(), tmp_path)


def test_colliding_names_take_their_collections_paths(tmp_path):
    tables = check(cases.collections(), tmp_path).manifest.tables
    assert {table.name: table.features for table in tables} == {
        "users": ("a",),
        "tags": ("a",),
        "plain.films": ("b", "c"),
        "scored.films": ("w",),
    }


def test_position_weights_ignore_an_extra_key(tmp_path):
    case = cases.position_weighted()
    check(case, tmp_path)
    sent = cases.jagged(["c", "extra", "a", "b"], 6)
    with Predictor(tmp_path) as served:
        assert_close(served.predict({"ids": sent}).outputs, case.model(sent.permute([2, 3, 0])))


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.pooled = cases.bags(eight="a", four="b", sixteen="c", mean=["four"])
        self.positions, self.history = cases.Positions(), cases.sequences(seen="a")
        del self.positions.sparse["each"]  # once quantized, TorchRec can't run a dict of processors
        self.positions.head = nn.Identity()

    def forward(self, ids):
        return self.pooled(ids).values(), self.positions(ids), self.history(ids)["a"]


def test_a_quantized_model_keeps_its_bytes(tmp_path):
    dtypes = {"four": torch.quint4x2, "sixteen": torch.float16}
    model = quantize_inference_model(scrambled(Everything()), per_table_weight_dtype=dtypes)
    report = check(Case(model, lambda size: (cases.jagged("abc", size),)), tmp_path, dtype="int2")
    tables = {table.name: table for table in report.manifest.tables}
    assert [tables[name].dtype for name in ("eight", "four", "sixteen", "second")] == [
        "int8",
        "int4",
        "fp16",
        "int8",
    ]
    stored = b"".join((tmp_path / "files" / file.name).read_bytes() for file in tables["eight"].data.files)
    assert stored == model.pooled.embedding_bags["eight"].weight[:, : 4 + cases.DIM].numpy().tobytes()


class Managed(nn.Module):
    def __init__(self, collection):
        super().__init__()
        self.collection = collection

    def forward(self, ids):
        return self.collection(ids)[0]["a"].values()


def test_a_quantized_managed_collection_takes_raw_ids(tmp_path):
    def batch(size):
        return (
            KeyedJaggedTensor(["a"], torch.randint(30, (size,)) * 10**12, lengths=torch.ones(size).int()),
        )

    tables = cases.sequences(raw="a")
    module = MCHManagedCollisionModule(cases.ROWS, torch.device("cpu"), LFU_EvictionPolicy(), 1)
    manager = ManagedCollisionCollection({"raw": module}, tables.embedding_configs())
    trained = ManagedCollisionEmbeddingCollection(tables, manager)
    trained(*batch(25))
    tables._table_name_to_quantized_weights = {}  # without them, from_float leaves every row zero
    quantize_state_dict(tables, tables._table_name_to_quantized_weights, {"raw": DataType.INT8})
    observer = torch.ao.quantization.PlaceholderObserver.with_args
    trained.qconfig = torch.ao.quantization.QConfig(
        observer(dtype=torch.float32), observer(dtype=torch.qint8)
    )
    model = Managed(QuantManagedCollisionEmbeddingCollection.from_float(trained)).eval()
    assert len(np.unique(model(*batch(70)), axis=0)) > 10
    check(Case(model, batch), tmp_path)

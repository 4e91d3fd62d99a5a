"""Checkpoints of real two-rank training, against the rows that the sharded model looked up."""

import shutil

import pytest
import torch
import torch.distributed as dist

from tests.support import sharded
from tierserve.common.errors import ExportError
from tierserve.export.checkpoints import open_checkpoint

WANTED = {name: tuple(tensor.shape) for name, tensor in sharded.Mixed().state_dict().items()}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return sharded.trained(tmp_path_factory.getbasetemp())


def weight(table):
    return f"sparse.embedding_bags.{table}.weight"


@pytest.mark.parametrize("allow_pickle", [False, True])
@pytest.mark.parametrize("kind", ["dcp", "ranks", "ranks/rank*.pt"])
@pytest.mark.parametrize("run", ["mixed", "dtensors"])
def test_every_sharding_gives_the_trained_rows(trained, run, kind, allow_pickle):
    stored = open_checkpoint(trained / run / kind, WANTED, allow_pickle=allow_pickle)
    served = torch.load(trained / run / "served.pt")
    for table, count in sharded.ROWS.items():
        rows, picks = stored[weight(table)], torch.tensor([count - 1, 0, count // 2, 0])
        assert torch.equal(rows.whole(), served[table])
        assert torch.equal(torch.cat(list(rows.chunks(7))), served[table])
        assert torch.equal(rows.take(picks), served[table][picks])
    assert not dist.is_initialized()


def test_the_two_runs_save_different_classes(trained):
    assert b"ShardedTensor" in (trained / "mixed/ranks/rank0.pt").read_bytes()
    assert b"LocalShardsWrapper" in (trained / "dtensors/ranks/rank0.pt").read_bytes()


def test_dtensors_on_a_mesh(trained):
    files = [trained / "mesh/rank1.pt", trained / "mesh/rank0.pt"]
    stored = open_checkpoint(files, dict.fromkeys(["rows", "columns", "copies"], (7, 5)))
    assert all(torch.equal(stored[name].whole(), torch.arange(35.0).view(7, 5)) for name in stored)


@pytest.mark.parametrize(
    ("table", "lacks"),
    [("whole", "rows 0 to 19"), ("rows", "rows 16 to 30"), ("columns", "some columns of rows 0 to 21")],
)
@pytest.mark.parametrize("run", ["mixed", "dtensors"])
def test_a_missing_rank_names_table_and_rows(trained, run, table, lacks):
    with pytest.raises(ExportError, match=f"lacks {lacks} of {weight(table)}"):
        open_checkpoint(trained / run / "ranks/rank0.pt", {weight(table): WANTED[weight(table)]})


def test_ranks_of_different_runs_are_refused(trained):
    with pytest.raises(ExportError, match="not parts of one checkpoint"):
        open_checkpoint([trained / "mixed/ranks/rank0.pt", trained / "dtensors/ranks/rank1.pt"], WANTED)


def test_a_distributed_checkpoint_that_was_copied_in_part(trained, tmp_path):
    folder = shutil.copytree(trained / "mixed/dcp", tmp_path / "dcp")
    file = folder / "__1_0.distcp"
    file.write_bytes(file.read_bytes()[:1500])
    with pytest.raises(ExportError, match=r"__1_0\.distcp is cut short"):
        open_checkpoint(folder, WANTED)
    file.unlink()
    with pytest.raises(ExportError, match=f"missing. It holds rows 16 to 30 of model.{weight('rows')}"):
        open_checkpoint(folder, {weight("rows"): WANTED[weight("rows")]})
    (folder / ".metadata").unlink()
    with pytest.raises(ExportError, match=r"no \.metadata"):
        open_checkpoint(folder, WANTED)


def test_torchs_allowlist_neither_matters_nor_changes(trained):
    from torch.distributed._shard.sharded_tensor import ShardedTensor

    with torch.serialization.safe_globals([ShardedTensor]):
        before = set(torch.serialization.get_safe_globals())
        open_checkpoint(trained / "mixed/ranks", WANTED)
        assert set(torch.serialization.get_safe_globals()) == before

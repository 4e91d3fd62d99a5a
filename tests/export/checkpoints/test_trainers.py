"""The folders that Accelerate and torchsnapshot write."""

import argparse
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml
from safetensors.torch import save_file

from tierserve.common.errors import ExportError
from tierserve.export.checkpoints import open_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

# Two ranks wrote this with torchsnapshot 0.1.0, as {"model": STATE, "progress": {"step": 5}}. Each had half
# of the table's rows, the head was replicated, and rank 1 had 8 for 'seen'.
SNAPSHOT = Path(__file__).parent / "snapshot"
STATE = {
    "table.weight": torch.arange(12.0).view(6, 2),
    "head.weight": torch.tensor([[1.0, 2.0]], dtype=torch.bfloat16),
    "head.bias": torch.tensor([3.0]),
    "a/b%.seen": torch.tensor(7),
    "phase": torch.tensor([1j]),
}


def assert_holds_state(folder):
    shapes = {name: tuple(tensor.shape) for name, tensor in STATE.items()}
    stored = open_checkpoint(folder, shapes, buffers=["a/b%.seen"])
    torch.testing.assert_close({name: each.whole() for name, each in stored.items()}, STATE, rtol=0, atol=0)


@pytest.mark.parametrize(
    "save",
    [
        lambda folder: torch.save(STATE, folder / "pytorch_model.bin"),
        lambda folder: save_file(STATE, folder / "model.safetensors"),
        lambda folder: dcp.save({"model": STATE}, checkpoint_id=folder / "pytorch_model_fsdp_0"),
    ],
)
def test_only_the_model_is_read_from_a_folder_of_accelerate(save, tmp_path):
    save(tmp_path)
    torch.save({"numpy_random_seed": np.arange(3)}, tmp_path / "random_states_0.pkl")
    torch.save(argparse.Namespace(), tmp_path / "scheduler.bin")
    torch.save({"head.bias": torch.zeros(1)}, tmp_path / "custom_checkpoint_0.pkl")
    assert_holds_state(tmp_path)


def test_a_snapshot_of_two_ranks_is_joined(tmp_path):
    assert_holds_state(SNAPSHOT)
    metadata = shutil.copytree(SNAPSHOT, tmp_path / "early") / ".snapshot_metadata"
    metadata.write_text(yaml.safe_dump(json.loads(metadata.read_text())))
    assert_holds_state(metadata.parent)


@pytest.mark.parametrize(
    ("damage", "message"),
    [(Path.unlink, "is missing"), (lambda path: path.write_bytes(path.read_bytes()[:20]), "cut short")],
)
def test_a_snapshot_with_a_lost_or_short_file_is_refused(damage, message, tmp_path):
    folder = shutil.copytree(SNAPSHOT, tmp_path / "snapshot")
    damage(min((folder / "batched").iterdir()))
    with pytest.raises(ExportError, match=message):
        assert_holds_state(folder)

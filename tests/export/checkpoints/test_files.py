import argparse
import json
import pickle
import zipfile
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from tierserve.common.errors import ExportError
from tierserve.export.checkpoints import open_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def make_state():
    generator = torch.Generator().manual_seed(0)
    return {
        "odd.bytes": torch.arange(3, dtype=torch.uint8),
        "table.weight": torch.randn(50, 6, generator=generator),
        "half.weight": torch.randn(5, 3, generator=generator).bfloat16(),
        "norm.count": torch.tensor(7),
        "mask": torch.tensor([True, False]),
        "empty": torch.empty(0, 4, dtype=torch.float16),
    }


def shapes(state):
    return {name: tuple(tensor.shape) for name, tensor in state.items()}


def assert_holds(source, state, **options):
    stored = open_checkpoint(source, shapes(state), **options)
    torch.testing.assert_close({name: stored[name].whole() for name in stored}, dict(state), rtol=0, atol=0)


def save_split(state, folder):
    folder.mkdir()
    files = {name: f"model-{at % 2}.safetensors" for at, name in enumerate(state)}
    for file in set(files.values()):
        save_file({name: state[name] for name in state if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text("{}")
    torch.save(argparse.Namespace(), folder / "training_args.bin")


SAVERS = {
    "torch": torch.save,
    "legacy": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "safetensors": lambda state, path: save_file(state, path, {"note": "x"}),
    "split": save_split,
    "dcp": lambda state, path: dcp.save(state, checkpoint_id=path),
}


@pytest.mark.parametrize("kind", SAVERS)
def test_each_format_gives_back_what_was_saved(kind, tmp_path):
    SAVERS[kind](make_state(), tmp_path / "saved")
    assert_holds(tmp_path / "saved", make_state())


@pytest.mark.parametrize("kind", ["torch", "safetensors", "split", "dcp"])
def test_files_are_mapped_read_only(kind, tmp_path):
    SAVERS[kind](make_state(), tmp_path / "saved")
    table = open_checkpoint(tmp_path / "saved", {"table.weight": (50, 6)})["table.weight"]
    maps = [m for m in psutil.Process().memory_maps(grouped=False) if m.path.startswith(str(tmp_path))]
    assert {m.perms for m in maps} == {"r--s"}
    next(table.chunks(50)).zero_()
    assert torch.equal(table.whole(), make_state()["table.weight"])


def test_views_of_one_storage_beside_optimizer_state(tmp_path):
    base = torch.arange(60.0)
    state = {"a": base[12:].view(8, 6), "b": base.view(6, 10).t(), "c": torch.nn.Parameter(base[:5])}
    momentum = torch.eye(3).to_sparse()
    torch.save({"epoch": 3, "optimizer": {"state": {0: momentum}}, "nets": [state]}, tmp_path / "saved")
    assert_holds(tmp_path / "saved", state)


def test_a_state_dict_in_memory():
    assert_holds({"model": make_state(), "epoch": 1}, make_state())


@pytest.mark.parametrize("kind", ["torch", "legacy", "safetensors"])
def test_a_file_cut_anywhere_is_named(kind, tmp_path):
    SAVERS[kind](make_state(), tmp_path / "saved")
    data = (tmp_path / "saved").read_bytes()
    for size in [*range(0, len(data), 97), len(data) - 1]:
        (tmp_path / f"cut{size}").write_bytes(data[:size])
        with pytest.raises(ExportError, match=f"cut{size} "):
            open_checkpoint(tmp_path / f"cut{size}", shapes(make_state()))


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_repacked_archive_is_not_misread(compression, tmp_path):
    torch.save(make_state(), tmp_path / "saved")
    with (
        zipfile.ZipFile(tmp_path / "saved") as old,
        zipfile.ZipFile(tmp_path / "new", "w", compression) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    with pytest.raises(ExportError, match="repacked"):
        open_checkpoint(tmp_path / "new", shapes(make_state()))


class Touches:
    """Unpickling this makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("kind", ["torch", "legacy", "dcp"])
def test_code_in_a_pickle_runs_only_when_allowed(kind, tmp_path):
    saved, mark = tmp_path / "saved", tmp_path / "mark"
    if kind == "dcp":
        dcp.save(make_state(), checkpoint_id=saved)
        metadata = pickle.loads((saved / ".metadata").read_bytes())
        metadata.planner_data = Touches(mark)
        (saved / ".metadata").write_bytes(pickle.dumps(metadata))
    else:
        SAVERS[kind]({**make_state(), "extra": Touches(mark)}, saved)
    with pytest.raises(ExportError, match="--allow-pickle"):
        open_checkpoint(saved, shapes(make_state()))
    assert not mark.exists()
    assert_holds(saved, make_state(), allow_pickle=True)
    assert mark.exists()


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@pytest.mark.parametrize("protocol", [2, 4])
def test_a_whole_pickled_model(protocol, tmp_path):
    model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 1))
    torch.save(model, tmp_path / "saved", pickle_protocol=protocol)
    with pytest.raises(ExportError, match="--allow-pickle"):
        open_checkpoint(tmp_path / "saved", shapes(model.state_dict()))
    assert_holds(tmp_path / "saved", model.state_dict(), allow_pickle=True)


def test_copies_must_agree_but_for_buffers(tmp_path):
    for rank in (10, 2):
        torch.save({"weight": torch.tensor([torch.nan]), "mean": torch.tensor([rank])}, tmp_path / f"r{rank}")
    wanted = {"weight": (1,), "mean": (1,)}
    assert open_checkpoint(tmp_path, wanted, buffers=["mean"])["mean"].whole() == 2
    with pytest.raises(ExportError, match=r"r2 and .*r10 disagree about mean"):
        open_checkpoint(tmp_path, wanted)


def test_weights_saved_from_meta(tmp_path):
    torch.save({"weight": torch.empty(3, 2, device="meta")}, tmp_path / "saved")
    with pytest.raises(ExportError, match="weight has no values"):
        open_checkpoint(tmp_path / "saved", {"weight": (3, 2)})


def test_a_torchscript_program(tmp_path):
    torch.jit.script(torch.nn.Linear(2, 1)).save(tmp_path / "saved")
    with pytest.raises(ExportError, match="TorchScript"):
        open_checkpoint(tmp_path / "saved", {"weight": (1, 2)})


def test_sources_that_are_no_checkpoint(tmp_path):
    (tmp_path / "notes.txt").write_text("hello")
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.index.json").write_text(json.dumps({"weight_map": {"w": "../notes.txt"}}))
    (tmp_path / "in/b.index.json").write_text(json.dumps({"weight_map": {"w": "gone.safetensors"}}))
    for source, message in [
        (tmp_path / "gone*.pt", "no checkpoint at"),
        (tmp_path / "notes.txt", "is no checkpoint"),
        (tmp_path, "holds no checkpoint"),
        (tmp_path / "in/a.index.json", "outside its folder"),
        (tmp_path / "in/b.index.json", r"Can't open .*gone\.safetensors"),
        (7, "a path, a list of paths or a state dict"),
    ]:
        with pytest.raises(ExportError, match=message):
            open_checkpoint(source, {"w": (1,)})

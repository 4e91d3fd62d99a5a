"""The runtime takes shards, devices and batch info from what export's passes wrote, and from nowhere else."""

import shutil

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from tests.support.manifests import manifest_fields, write_manifest
from tests.support.models import dlrm, dlrm_batch
from tierserve.common.errors import FolderError
from tierserve.export import export
from tierserve.serving import Predictor
from tierserve.serving.folder.generations import read_manifest
from tierserve.serving.messages import Query
from tierserve.serving.runtime.boundary import Boundary
from tierserve.serving.runtime.program import Program
from tierserve.serving.runtime.runner import Runner
from tierserve.serving.settings import Settings


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("boundary") / "model"
    placement = {"users": "cuda=25%,cpu=25%,ssd"}
    export(dlrm(), dlrm_batch(4)[0], folder, device="cuda", dtype="fp32", placement=placement, format="torch")
    return folder


def edited(exported, tmp_path, edit):
    """A copy of the folder, whose main entry has been changed as JSON."""
    folder = shutil.copytree(exported, tmp_path / "model")
    manifest = manifest_fields(folder)
    edit(manifest["entries"]["main"])
    write_manifest(folder, manifest)
    return folder


def lookups_on(entry, device):
    lookups = []
    for submodule in entry["submodules"]:
        for step in submodule["steps"]:
            if submodule["device"] == device and step["type"] == "lookup":
                lookups += [lookup for group in step["groups"] for lookup in group["lookups"]]
    return lookups


def without_any_shard(entry):
    for lookup in lookups_on(entry, "cpu") + lookups_on(entry, "cuda:0"):
        lookup["shards"] = []


def without_the_ssd_shard(entry):
    lookups_on(entry, "cpu")[0]["shards"].pop()


def with_the_gpus_shard_on_the_cpu(entry):
    lookups_on(entry, "cpu")[0]["shards"] += lookups_on(entry, "cuda:0")[0]["shards"]


def with_an_unknown_shard(entry):
    shards = lookups_on(entry, "cpu")[0]["shards"]
    shards.append(shards[0] | {"rows": 1})


def with_an_unknown_device(entry):
    lookups_on(entry, "cpu")[0]["shards"][0]["device"] = "tape"


def without_a_boundary(entry):
    entry["boundary"] = []


def without_the_crossing_to_the_gpu(entry):
    entry["boundary"] = [
        each for each in entry["boundary"] if (each["source"], each["target"]) != ("cpu", "gpu")
    ]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (without_any_shard, "'cpu' lacks its shards of table 'users'"),
        (without_the_ssd_shard, "leaves out a shard of table 'users'"),
        (with_the_gpus_shard_on_the_cpu, "'cpu' lacks its shards of table 'users'"),
        (with_an_unknown_shard, "a shard that table 'users' doesn't have"),
        (with_an_unknown_device, "manifest.json.*'tape' is not a device"),
        (without_a_boundary, "boundary doesn't say how .* reaches 'response'"),
        (without_the_crossing_to_the_gpu, "boundary doesn't say how .* reaches 'gpu'"),
    ],
)
def test_a_manifest_that_lacks_what_the_passes_wrote_is_refused(exported, tmp_path, edit, message):
    with pytest.raises(FolderError, match=message):
        Predictor(edited(exported, tmp_path, edit))


def test_a_value_is_fetched_from_a_gpu_only_if_its_crossing_says_so(exported):
    entry = read_manifest(exported).entries["main"]
    assert Boundary(entry).arrivals(entry.results, "response").from_gpu == (0,)
    from_the_host = replace(entry, boundary=tuple(replace(each, source="cpu") for each in entry.boundary))
    assert Boundary(from_the_host).arrivals(entry.results, "response").from_gpu == ()


def merged_outputs(folder, sizes):
    runner = Runner(Settings(str(folder)))
    results = runner.predict_many([Query(dlrm_batch(size, seed=size)[1]) for size in sizes])
    runner.close()
    return results


def original_scores(size):
    with torch.no_grad():
        return dlrm()(*dlrm_batch(size, seed=size)[0]).numpy()


def test_merged_requests_are_parted_by_the_boundarys_batch_info(exported, tmp_path):
    def as_constant(entry):
        (crossing,) = [each for each in entry["boundary"] if each["target"] == "response"]
        crossing["tensor"]["batch"] = "constant"

    for size, result in zip((2, 3), merged_outputs(exported, (2, 3)), strict=True):
        np.testing.assert_allclose(result.outputs["output"], original_scores(size), atol=1e-5)
    unparted = merged_outputs(edited(exported, tmp_path, as_constant), (2, 3))
    assert [len(result.outputs["output"]) for result in unparted] == [5, 5]


def test_a_bug_within_a_merged_batch_fails_only_the_request_that_meets_it(exported, monkeypatch):
    run_merged = Program.run_merged

    def with_bug(program, batches):
        if any(batch.size == 5 for batch in batches):
            raise ZeroDivisionError
        return run_merged(program, batches)

    monkeypatch.setattr(Program, "run_merged", with_bug)
    results = merged_outputs(exported, (1, 2, 5, 3))
    assert isinstance(results.pop(2), ZeroDivisionError)
    for size, result in zip((1, 2, 3), results, strict=True):
        np.testing.assert_allclose(result.outputs["output"], original_scores(size), atol=1e-5)

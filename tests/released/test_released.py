"""What a release stored opens whole in this one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tierserve.export.placement.options import PlacementOptions
from tierserve.export.reshard import reshard
from tierserve.serving import Predictor, TierserveError
from tierserve.serving.folder.checksums import check_folder
from tierserve.serving.settings import Settings


@pytest.mark.parametrize("release", ["format1", "format2"])
def test_a_released_folder_serves_takes_writes_rolls_back_and_reshards(release, tmp_path):
    stored = Path(__file__).with_name(release)
    answers = json.loads((stored / "answers.json").read_text())
    folder = shutil.copytree(stored / "model", tmp_path / "model")

    def check(predictor, expected, version):
        prediction = predictor.predict(answers["inputs"])
        np.testing.assert_allclose(prediction.outputs["output"], answers[expected], atol=1e-5)
        assert prediction.version == version

    assert check_folder(Settings(str(folder))) == []
    with Predictor(folder) as predictor:
        check(predictor, "latest", answers["version"])
        tables = predictor.describe()["tables"]
        assert tables["films"]["stored"] == tables["films"]["rows"]  # one was added, and one deleted
        if tables["users"]["expire_s"]:
            assert tables["users"]["stored"] == tables["users"]["rows"] + 101
        with pytest.raises(TierserveError, match="has no id 4"):
            predictor.read("films", [4])
        assert predictor.apply(answers["retried"], [{"table": "films", "ids": [4]}], id="first") == 1
        version = predictor.rollback(1)
        check(predictor, "first", version)
        version = predictor.rollback(answers["version"])

    reshard(Settings(str(folder)), PlacementOptions(plan=stored / "plan.toml"), format="torch")
    with Predictor(folder) as predictor:
        check(predictor, "latest", version)


def test_a_released_retrieval_folder_keeps_its_names_scans_and_data(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("format2") / "retrieval", tmp_path / "retrieval")

    def best(predictor):
        return predictor.predict({"history": [["d", ""]]}).outputs["output"][0].tolist()

    assert check_folder(Settings(str(folder))) == []
    with Predictor(folder) as predictor:
        assert best(predictor) == ["f", "c"]  # "e" is out of stock, and "d" has been seen
        predictor.rollback(2)
        assert best(predictor) == ["g", "f"]
        predictor.apply(delete=[{"table": "films", "ids": ["g"]}])
        assert best(predictor) == ["f", "e"]

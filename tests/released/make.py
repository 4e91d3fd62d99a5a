"""Write a model folder that uses every stored form: tiers, id maps, growth, expiry, snapshots and a log."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np

from tests.support.models import DIM, dlrm, dlrm_batch
from tierserve.export import export
from tierserve.serving import Predictor

NEW_FILM = 2**63 + 5
NEW_USERS = 2**40 + np.arange(100)


def make(folder):
    model, rows = folder / "model", np.random.default_rng(0).normal(size=(400, DIM))
    export(
        dlrm(),
        dlrm_batch(4)[0],
        model,
        dtype={"users": "int4", "films": "int8", "genres": "fp16"},
        placement={"users": "cpu=25%,ssd", "*": "cpu"},
        key_value={"films": 340, "users": True},
        expire={"users": "36500d"},  # so that the stored answers stay right
    )
    inputs = dlrm_batch(6, seed=1)[1] | {"film": [[3], [NEW_FILM], [5], [6], [7], [8]]}
    inputs["user"][0] = NEW_USERS[:2].tolist()
    retried = [
        {"table": "films", "ids": [NEW_FILM], "values": rows[:1].tolist()},
        {"table": "users", "ids": NEW_USERS[:2].tolist(), "values": rows[:2].tolist()},
    ]
    with Predictor(model) as predictor:
        predictor.apply(retried, [{"table": "films", "ids": [4]}], id="first")
        first = predictor.predict(inputs).outputs["output"].tolist()
        # These are all of one bucket, a little of the next, and a new one.
        predictor.write("users", [*range(300), *NEW_USERS], rows)
        predictor.write("users", range(400), rows[::-1])
        predictor.rollback(2)
        predictor.write("films", [3], rows[1:2])
        predictor.write("users", [NEW_USERS[0], -1], rows[2:4])
        latest = predictor.predict(inputs)
    answers = {"inputs": inputs, "retried": retried, "first": first, "version": latest.version}
    (folder / "answers.json").write_text(json.dumps(answers | {"latest": latest.outputs["output"].tolist()}))
    inspect = [sys.executable, "-m", "tierserve.cli", "inspect", model, "--save-plan", folder / "plan.toml"]
    subprocess.run(inspect, check=True)


if __name__ == "__main__":
    make(Path(__file__).with_name(sys.argv[1]))

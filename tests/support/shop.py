"""A model whose output is its inputs' pooled rows, so that NumPy can say what any request must give."""

import functools
import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor

from tierserve.cli.main import main
from tierserve.export import export
from tierserve.serving.wire.calls import HttpRequest

ROWS, DIM = 200, 4
WEIGHTS = {
    name: np.random.default_rng(seed).integers(-40, 40, (ROWS, DIM)).astype(np.float32) / 8
    for seed, name in enumerate(["user", "item", "tags"])
}
INPUTS = {
    "dense": [[0.5, -1.25], [2.0, 3.0], [0.0, 1.0]],
    "user": [[7], [9], [7]],
    "item": [[1, 2], [], [199]],
    "tags": {"values": [3, 4, 5], "lengths": [1, 0, 2], "weights": [0.5, 2.0, -1.0]},
}


def _collection(names, weighted):
    configs = [
        EmbeddingBagConfig(name=f"{name}_table", num_embeddings=ROWS, embedding_dim=DIM, feature_names=[name])
        for name in names
    ]
    collection = EmbeddingBagCollection(configs, is_weighted=weighted)
    for name in names:
        collection.embedding_bags[f"{name}_table"].weight.data.copy_(torch.from_numpy(WEIGHTS[name]))
    return collection


class Shop(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.plain, self.weighted = _collection(["user", "item"], False), _collection(["tags"], True)

    def forward(self, dense, sparse, scored):
        rows = torch.cat([dense, self.plain(sparse).values(), self.weighted(scored).values()], dim=1)
        return {"rows": rows, "inverse": 1 / dense[:, 0]}


def arguments():
    """INPUTS as the model's forward takes them."""
    tags = {part: torch.tensor(value) for part, value in INPUTS["tags"].items()}
    ids, lengths = torch.tensor([7, 9, 7, 1, 2, 199]), torch.tensor([1, 1, 1, 2, 0, 1])
    return {
        "dense": torch.tensor(INPUTS["dense"]),
        "sparse": KeyedJaggedTensor(["user", "item"], ids, lengths=lengths),
        "scored": KeyedJaggedTensor(["tags"], **tags),
    }


def expected(inputs=INPUTS):
    tags = inputs["tags"]
    scaled = WEIGHTS["tags"][np.array(tags["values"], int)] * np.array(tags["weights"], np.float32)[:, None]
    pooled = [[WEIGHTS[name][np.array(bag, int)].sum(0) for bag in inputs[name]] for name in ("user", "item")]
    pooled.append([bag.sum(0) for bag in np.split(scaled, np.cumsum(tags["lengths"])[:-1])])
    return np.hstack([inputs["dense"], *pooled]).tolist()


def random_inputs(rng, size):
    """In eighths, so that sums are exact in any order."""
    lengths = rng.integers(0, 3, size)
    return {
        "dense": (rng.integers(1, 99, (size, 2)) / 8).tolist(),
        "user": rng.integers(0, ROWS, (size, 1)).tolist(),
        "item": [rng.integers(0, ROWS, length).tolist() for length in rng.integers(0, 4, size)],
        "tags": {
            "values": rng.integers(0, ROWS, lengths.sum()).tolist(),
            "lengths": lengths.tolist(),
            "weights": (rng.integers(-9, 9, lengths.sum()) / 8).tolist(),
        },
    }


@functools.cache
def _exported():
    keeper = tempfile.TemporaryDirectory()
    export(
        Shop(),
        tuple(arguments().values()),
        Path(keeper.name, "shop"),
        dtype={"tags_table": "fp16", "*": "fp32"},
        key_value={"item_table": 1000},
        format="torch",
    )
    return keeper


def shop_folder(parent):
    """A fresh copy of one export."""
    return shutil.copytree(Path(_exported().name, "shop"), parent / "shop", symlinks=True)


def post(endpoint, body, **headers):
    """The status and JSON of one request's answer."""
    (response,) = endpoint.handle([request(body, **headers)])
    return response.status, json.loads(response.body)


def request(body, **headers):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    return HttpRequest(data, {name.replace("_", "-"): str(value) for name, value in headers.items()})


def tierserve(capsys, *arguments):
    """Runs the command in this process: its exit status, output and error output."""
    before, sys.argv = sys.argv, ["tierserve", *map(str, arguments)]
    try:
        main()
    except SystemExit as end:
        return end.code or 0, *capsys.readouterr()
    finally:
        sys.argv = before

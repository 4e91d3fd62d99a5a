"""The peer of the REST benchmark: scripted TorchRec behind a plain JSON handler that merges its batch.

TorchServe imports a copy of this file, so it takes nothing from the other benchmarks.
"""

import json
import logging
import os
from typing import Any

import torch
from torchrec import KeyedJaggedTensor

from tierserve.serving.servers.torchserve.patches import take_over_reads

NAMES = [f"t{number}" for number in range(26)]

torch.set_num_threads(1)
model = torch.jit.load(os.environ["PEER_MODEL"])
if "PEER_TUNED" in os.environ:
    take_over_reads()
    logging.getLogger().setLevel(logging.WARNING)


def handle(batch: list[dict[str, Any]] | None, context: object) -> list[str]:
    if batch is None:  # TorchServe is loading the model
        return []
    requests = [read_inputs(item["body"]) for item in batch]

    bags = []
    for name in NAMES:
        for request in requests:
            bags += request[name]
    ids = []
    for bag in bags:
        ids += bag
    lengths = torch.tensor([len(bag) for bag in bags], dtype=torch.int32)
    sparse = KeyedJaggedTensor(NAMES, torch.tensor(ids), lengths=lengths)

    dense_rows = []
    for request in requests:
        dense_rows += request["dense_features"]

    with torch.no_grad():
        scores = model(torch.tensor(dense_rows), sparse)
    sizes = [len(request["dense_features"]) for request in requests]
    return [json.dumps({"outputs": {"output": part.tolist()}}) for part in scores.split(sizes)]


def read_inputs(body: dict[str, Any] | bytes) -> dict[str, Any]:
    """TorchServe's own socket reads have parsed the JSON already, and ours have not."""
    if isinstance(body, dict):
        return body["inputs"]
    return json.loads(body)["inputs"]

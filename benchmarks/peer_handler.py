"""The peer of the REST benchmark: scripted TorchRec behind a plain JSON handler that merges its batch."""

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
if os.environ["PEER_TUNED"]:
    take_over_reads()
    logging.getLogger().setLevel(logging.WARNING)


def handle(batch: list[Any] | None, context: Any) -> list[str]:
    if batch is None:
        return []
    bodies = [item["body"] for item in batch]
    requests = [(body if isinstance(body, dict) else json.loads(body))["inputs"] for body in bodies]
    bags = [bag for name in NAMES for request in requests for bag in request[name]]
    ids, lengths = [id for bag in bags for id in bag], [len(bag) for bag in bags]
    sparse = KeyedJaggedTensor(NAMES, torch.tensor(ids), lengths=torch.tensor(lengths, dtype=torch.int32))
    dense = torch.tensor([row for request in requests for row in request["dense_features"]])
    with torch.no_grad():
        scores = model(dense, sparse).split([len(request["dense_features"]) for request in requests])
    return [json.dumps({"outputs": {"output": each.tolist()}}) for each in scores]

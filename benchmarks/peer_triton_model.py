"""The second peer of the REST benchmark: scripted TorchRec in Triton's Python backend.

Triton imports a copy of this file, so it takes nothing from the other benchmarks.
"""

import os
from typing import Any

import numpy as np
import torch
import triton_python_backend_utils as backend
from torchrec import KeyedJaggedTensor

NAMES = [f"t{number}" for number in range(26)]


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        torch.set_num_threads(1)
        self._model = torch.jit.load(os.environ["PEER_MODEL"])

    def execute(self, requests: list[Any]) -> list[Any]:
        """Score the requests that the dynamic batcher has gathered, as one batch."""
        dense_parts = []
        id_parts = []
        for request in requests:
            inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
            dense_parts.append(inputs["dense_features"])
            id_parts.append(inputs["ids"])
        dense = torch.from_numpy(np.concatenate(dense_parts))
        ids = np.concatenate(id_parts)
        examples, tables, ids_per_bag = ids.shape
        lengths = torch.full((tables * examples,), ids_per_bag, dtype=torch.int32)
        sparse = KeyedJaggedTensor(NAMES, torch.from_numpy(ids.swapaxes(0, 1).ravel()), lengths=lengths)

        with torch.no_grad():
            scores = self._model(dense, sparse).numpy()
        responses = []
        start = 0
        for part in dense_parts:
            output = backend.Tensor("output", scores[start : start + len(part)])
            responses.append(backend.InferenceResponse([output]))
            start += len(part)
        return responses

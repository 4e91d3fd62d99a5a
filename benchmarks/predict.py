"""Predictor.predict on dlrm-26, beside TorchRec quantized and scripted. One thread each, same inputs."""

from typing import Any

import numpy as np
import torch

from benchmarks import workload
from benchmarks.measure import in_turns, report_times
from tierserve.serving import Predictor

USER, ITEM = workload.NAMES[:13], workload.NAMES[13:]


def compare(
    work: str, ours: Any, requests: list[Any], peer: Any, batches: list[Any], goal: float, atol: float
) -> None:
    def predict(request: tuple[Any, Any]) -> Any:
        return ours.predict(*request).outputs["output"]

    with torch.no_grad():
        np.testing.assert_allclose(predict(requests[0]), peer(*batches[0]), atol=atol)
        for arguments in batches[:20]:  # TorchScript optimizes over its first calls
            peer(*arguments)
        times = in_turns(
            {"ours": (predict, requests), "peer": (lambda given: peer(*given), batches)}, seconds=6
        )
    report_times(work, times["ours"], times["peer"], goal)


def one_user(rng: np.random.Generator) -> tuple[Any, workload.Batch]:
    """A request with 256 candidates, and the same as a batch with the user repeated."""
    ids = rng.integers(workload.ROWS, size=(26, 256))
    ids[:13] = ids[:13, :1]
    dense, sparse = workload.batch(256, rng, ids=ids)
    dense[:] = dense[0].clone()

    def keyed(keys: list[str], values: Any) -> dict[str, Any]:
        return {"keys": keys, "values": values.flatten(), "lengths": np.ones(values.size, np.int64)}

    shared = {"dense_features": dense[0], "sparse_features": keyed(USER, ids[:13, 0])}
    return ({"sparse_features": keyed(ITEM, ids[13:])}, shared), (dense, sparse)


def main() -> None:
    torch.set_num_threads(1)
    model = workload.dlrm()
    peer = workload.scripted(model)
    with workload.scratch() as folder:
        with Predictor(workload.exported(model, folder / "float"), threads=1) as ours:
            for size, goal in [(1, 1.7), (256, 1.1)]:
                batches = workload.batches(size)
                requests = [(workload.as_inputs(each), None) for each in batches]
                compare(f"predict, batch {size}", ours, requests, peer, batches, goal, 1e-5)
            rng = np.random.default_rng(0)
            shared, repeated = map(list, zip(*(one_user(rng) for _ in range(200)), strict=True))
            compare("predict, one user and 256 candidates", ours, shared, peer, repeated, 1.5, 1e-5)
        with Predictor(workload.exported(model, folder / "int8", format="onnx-int8"), threads=1) as ours:
            compare("predict, batch 256, int8 dense part", ours, requests, peer, batches, 1.7, 0.02)


if __name__ == "__main__":
    main()

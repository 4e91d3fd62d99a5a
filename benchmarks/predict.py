"""Predictor.predict on dlrm-26, beside TorchRec quantized and scripted. One thread each, same inputs."""

from typing import NamedTuple

import numpy as np
import torch

from benchmarks import workload
from benchmarks.measure import Contender, in_turns
from benchmarks.results import Results, argument_parser
from benchmarks.workload import NAMES, ROWS, TABLES, Batch
from tierserve.serving import Predictor

USER_FEATURES = 13  # the first features are the user's, and the others the candidate's
CANDIDATES = 256


class Request(NamedTuple):
    inputs: dict[str, object]
    shared: dict[str, object] | None = None


class Work(NamedTuple):
    """The same examples in the form that each side takes."""

    requests: list[Request]
    batches: list[Batch]


def plain_work(size: int) -> Work:
    batches = workload.uniform_batches(size)
    return Work([Request(batch.as_inputs()) for batch in batches], batches)


def one_user_work() -> Work:
    """Our requests give the user once. The peer's batches repeat the user for each candidate."""
    rng = np.random.default_rng(0)
    work = Work([], [])
    for _ in range(200):
        ids = rng.integers(ROWS, size=(TABLES, CANDIDATES))
        user_ids = ids[:USER_FEATURES, :1]
        ids[:USER_FEATURES] = user_ids
        batch = workload.batch_of(ids, rng)
        batch.dense[:] = batch.dense[0].clone()

        user = {"dense_features": batch.dense[0], "sparse_features": keyed(NAMES[:USER_FEATURES], user_ids)}
        candidates = {"sparse_features": keyed(NAMES[USER_FEATURES:], ids[USER_FEATURES:])}
        work.requests.append(Request(candidates, shared=user))
        work.batches.append(batch)
    return work


def keyed(keys: list[str], ids: np.ndarray) -> dict[str, object]:
    """The parts of a KeyedJaggedTensor with one id in each bag."""
    return {"keys": keys, "values": ids.flatten(), "lengths": np.ones(ids.size, np.int64)}


def compare(
    results: Results, name: str, ours: Predictor, peer: torch.nn.Module, work: Work, tolerance: float = 1e-5
) -> None:
    def run_ours(request: Request) -> np.ndarray:
        return ours.predict(*request).outputs["output"]

    def run_peer(batch: Batch) -> torch.Tensor:
        return peer(*batch)

    with torch.no_grad():
        np.testing.assert_allclose(run_ours(work.requests[0]), run_peer(work.batches[0]), atol=tolerance)
        for batch in work.batches[:20]:  # TorchScript optimizes over its first calls
            run_peer(batch)
        contenders = {"ours": Contender(run_ours, work.requests), "peer": Contender(run_peer, work.batches)}
        times = in_turns(contenders, seconds=6)
    results.compare_times("predict", name, times["ours"], times["peer"])


def main() -> None:
    options = argument_parser(__doc__).parse_args()
    results = Results()
    torch.set_num_threads(1)
    model = workload.dlrm()
    peer = workload.scripted(model)
    with workload.scratch() as folder:
        with Predictor(workload.exported(model, folder / "float"), threads=1) as ours:
            compare(results, "predict, batch 1", ours, peer, plain_work(1))
            large_batches = plain_work(256)
            compare(results, "predict, batch 256", ours, peer, large_batches)
            compare(results, "predict, one user and 256 candidates", ours, peer, one_user_work())
        with Predictor(workload.exported(model, folder / "int8", format="onnx-int8"), threads=1) as ours:
            compare(results, "predict, batch 256, int8 dense part", ours, peer, large_batches, tolerance=0.02)
    results.save(options.save)


if __name__ == "__main__":
    main()

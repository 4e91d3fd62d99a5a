"""The CPU time of an export, for a small model, one with three entries, and one with 300 tables.

    python -m benchmarks.export_time --workloads small

Each export is the first of a new process. It pays for whatever it imports, but for torch, TorchRec and
`tierserve.export` themselves.
"""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.models.dlrm import DLRM

from benchmarks.results import Results, argument_parser
from benchmarks.workload import DENSE_FEATURES, scratch
from tierserve.export import export

ROWS = 1000
DIM = 16
BATCH = 4
IDS_PER_BAG = 2


def ranked(model: DLRM, dense: torch.Tensor, sparse: KeyedJaggedTensor) -> dict[str, torch.Tensor]:
    scores, order = model(dense, sparse).squeeze(1).sigmoid().sort(descending=True)
    return {"scores": scores, "order": order}


def embedded(model: DLRM, dense: torch.Tensor, sparse: KeyedJaggedTensor) -> torch.Tensor:
    return model.dense_arch(dense) + model.sparse_arch(sparse).sum(1)


class Workload(NamedTuple):
    tables: int
    more_entries: tuple = ()


WORKLOADS = {
    "small": Workload(tables=8),
    "entries": Workload(tables=8, more_entries=(ranked, embedded)),
    "tables": Workload(tables=300),
}


def cpu_seconds(workload: Workload) -> float:
    """Export a DLRM, and return the CPU time of all this process's threads meanwhile."""
    torch.manual_seed(0)
    names = [f"t{number}" for number in range(workload.tables)]
    configs = [EmbeddingBagConfig(ROWS, DIM, name, feature_names=[name]) for name in names]
    model = DLRM(EmbeddingBagCollection(configs), DENSE_FEATURES, [32, DIM], [32, 1])

    lengths = torch.full((len(names) * BATCH,), IDS_PER_BAG, dtype=torch.int32)
    ids = torch.randint(ROWS, (int(lengths.sum()),))
    example = (torch.rand(BATCH, DENSE_FEATURES), KeyedJaggedTensor(names, ids, lengths=lengths))
    entries = {function.__name__: (function, example) for function in workload.more_entries}

    with scratch() as folder:
        started = time.process_time()
        export(model, example, folder / "model", entries=entries)
        return time.process_time() - started


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    options = parser.parse_args()

    results = Results()
    for name in options.workloads:
        workload = WORKLOADS[name]
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds = pool.submit(cpu_seconds, workload).result()
        row = {
            "Tables": str(workload.tables),
            "Entries": str(1 + len(workload.more_entries)),
            "CPU time": f"{seconds:.1f} s",
        }
        results.add_row("export_time", row)
    results.save(options.save)


if __name__ == "__main__":
    main()

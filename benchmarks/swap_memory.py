"""The memory and latency of a quantized TorchRec model, before and after `swap_tbes`.

    python -m benchmarks.swap_memory --rows 200000 --cache 32MB

The model is dlrm-26 in int8, at batch 256 with Zipf ids. Memory is the whole process's resident set.
"""

import ctypes
import gc
import statistics
import time
from collections.abc import Sequence

import numpy as np
import psutil
import torch

from benchmarks import workload
from benchmarks.results import Results, argument_parser
from benchmarks.workload import TABLES, Batch, Zipf
from tierserve.common.sizes import format_size
from tierserve.export import swap_tbes


def add_row(results: Results, state: str, batch_s: float | None = None) -> None:
    # What is already free is handed back first, so that none of it is credited to the swap.
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    row = {"The model is": state, "Resident memory": format_size(psutil.Process().memory_info().rss)}
    if batch_s is not None:
        row["A batch"] = f"{batch_s * 1e3:.1f} ms"
    results.add_row("swap", row)


@torch.inference_mode()
def score(model: torch.nn.Module, batches: Sequence[Batch]) -> tuple[torch.Tensor, float]:
    """Return all the scores, and the median seconds of a batch in the later half."""
    scores = []
    times = []
    for batch in batches:
        started = time.perf_counter()
        scores.append(model(*batch))
        times.append(time.perf_counter() - started)
    return torch.cat(scores), statistics.median(times[len(times) // 2 :])


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--rows", type=int, default=workload.ROWS, help="of each of the 26 tables")
    parser.add_argument("--cache", default="32MB")
    parser.add_argument("--batches", type=int, default=200)
    options = parser.parse_args()

    results = Results()
    torch.set_num_threads(1)
    rng = np.random.default_rng(0)
    zipf = Zipf(options.rows, rng)
    batches = [workload.batch_of(zipf.draw(TABLES, 256), rng) for _ in range(options.batches)]
    add_row(results, "Not yet built")

    model = workload.quantized(workload.dlrm(options.rows))
    before, batch_s = score(model, batches)
    add_row(results, "Quantized", batch_s)

    with workload.scratch() as folder:
        swap_tbes(model, folder, cache=options.cache)
        file_bytes = sum(path.stat().st_size for path in folder.iterdir())
        add_row(results, f"Swapped, with {format_size(file_bytes)} of rows on disk")
        after, batch_s = score(model, batches)
        add_row(results, f"Swapped, with a warm cache of {options.cache}", batch_s)
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    results.save(options.save)


if __name__ == "__main__":
    main()

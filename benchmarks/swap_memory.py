"""The memory and latency of a quantized TorchRec model, before and after `swap_tbes`.

    python -m benchmarks.swap_memory --rows 200000 --cache 32MB

dlrm-26 in int8, at batch 256 with Zipf ids. Memory is the whole process's resident set.
"""

import argparse
import ctypes
import gc
import sys
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import psutil
import torch

from benchmarks import workload
from tierserve.common.sizes import format_size
from tierserve.export import swap_tbes


def resident() -> str:
    """Without what is already free, so that none of that is credited to the swap."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return format_size(psutil.Process().memory_info().rss)


@torch.inference_mode()
def serve(model: Any, batches: Sequence[workload.Batch]) -> tuple[torch.Tensor, str]:
    """The scores; and the memory after them, with the median time of the later half."""
    scores, times = [], []
    for batch in batches:
        started = time.perf_counter()
        scores.append(model(*batch))
        times.append(time.perf_counter() - started)
    return torch.cat(scores), f"{resident()}, {np.median(times[len(times) // 2 :]) * 1e3:.1f} ms a batch"


def main(arguments: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=workload.ROWS, help="of each of the 26 tables")
    parser.add_argument("--cache", default="32MB")
    parser.add_argument("--batches", type=int, default=200)
    options = parser.parse_args(arguments)
    torch.set_num_threads(1)
    rng = np.random.default_rng(0)
    zipf = workload.Zipf(options.rows, rng)
    batches = [workload.batch(256, rng, ids=zipf.draw(26, 256)) for _ in range(options.batches)]
    print(f"With no model:      {resident()}")
    model = workload.quantized(workload.dlrm(options.rows))
    before, figures = serve(model, batches)
    print(f"Quantized:          {figures}")
    with workload.scratch() as folder:
        swap_tbes(model, folder, cache=options.cache)
        files = format_size(sum(path.stat().st_size for path in folder.iterdir()))
        print(f"Swapped:            {resident()}, with {files} of rows on disk")
        after, figures = serve(model, batches)
    print(f"Swapped, and warm:  {figures}, with a cache of {options.cache}")
    torch.testing.assert_close(after, before, rtol=0, atol=0)


if __name__ == "__main__":
    main(sys.argv[1:])

"""Start-up and memory of real workers as a table grows from 1 GB to 10 GB. Needs 13 GB of disk."""

import statistics
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import torch

from benchmarks import workload
from benchmarks.measure import private_bytes
from benchmarks.results import Ratio, Results, argument_parser
from tierserve.common.sizes import format_size
from tierserve.export.placement.options import PlacementOptions
from tierserve.export.reshard import reshard
from tierserve.serving import Client
from tierserve.serving.launcher import Server
from tierserve.serving.settings import Settings

DIM = 256
ROWS_PER_GB = 1 << 20  # in fp32
MIXED = "cpu=40%,ssd"
STARTS = 2

# Enough uniform ids to fill a worker's 256 MB cache.
REQUESTS_PER_WORKER = 400
IDS_PER_REQUEST = 2000


class ExportedTable(NamedTuple):
    gigabytes: int
    folder: Path
    weight: torch.Tensor


def export_table(gigabytes: int, parent: Path, placement: str) -> ExportedTable:
    folder = parent / str(gigabytes)
    rows = gigabytes * ROWS_PER_GB
    weight = workload.export_one_table(rows, DIM, folder, dtype="fp32", placement=placement, cache="256MB")
    return ExportedTable(gigabytes, folder, weight)


def predicting_workers() -> list[psutil.Process]:
    """TorchServe runs each worker in its model's folder."""
    children = psutil.Process().children(recursive=True)
    return [process for process in children if Path(process.cwd()).name.startswith("predict-")]


def measure_memory(results: Results, table: ExportedTable, placement: str, workers: int) -> int:
    """Add a row for a warm server, and return the private bytes of one of its workers."""
    rng = np.random.default_rng(0)
    with Server(table.folder, port=0, workers=workers) as server, Client(server.url, server.name) as client:
        for _ in range(REQUESTS_PER_WORKER * workers):
            ids = rng.integers(len(table.weight), size=IDS_PER_REQUEST)
            np.testing.assert_array_equal(client.predict({"ids": ids}).outputs["output"], table.weight[ids])
        processes = predicting_workers()
        private = private_bytes(processes[0])
        resident = processes[0].memory_info().rss
        together = sum(process.memory_full_info().pss for process in processes)

    row = {
        "Table": f"{table.gigabytes} GB",
        "Placement": f"`{placement}`",
        "Workers": str(workers),
        "A worker's private memory": format_size(private),
        "Its resident memory": format_size(resident),
        "All workers together": format_size(together),
    }
    results.add_row("scale_memory", row)
    return private


def start_up_s(table: ExportedTable) -> float:
    started = time.perf_counter()
    with Server(table.folder, port=0, workers=1):
        return time.perf_counter() - started


def compare_start_up(results: Results, small: ExportedTable, large: ExportedTable) -> None:
    small_times = []
    large_times = []
    for _ in range(STARTS):
        small_times.append(start_up_s(small))
        large_times.append(start_up_s(large))
    small_s = statistics.median(small_times)
    large_s = statistics.median(large_times)
    ratio = Ratio(large_s / small_s, lower_is_better=True)
    results.compare(
        "scale", "Start-up, table ten times larger", f"{large_s:.1f} s", f"{small_s:.1f} s", ratio
    )


def main() -> None:
    options = argument_parser(__doc__).parse_args()
    results = Results()
    with workload.scratch() as scratch:
        small = export_table(1, scratch, MIXED)
        small_bytes = measure_memory(results, small, MIXED, workers=1)

        large = export_table(10, scratch, "ssd")
        measure_memory(results, large, "ssd", workers=1)
        reshard(Settings(str(large.folder)), PlacementOptions(placement=MIXED))
        large_bytes = measure_memory(results, large, MIXED, workers=1)
        measure_memory(results, large, MIXED, workers=2)

        compare_start_up(results, small, large)
    results.compare(
        "scale",
        "Private memory, table ten times larger",
        format_size(large_bytes),
        format_size(small_bytes),
        Ratio(large_bytes / small_bytes, lower_is_better=True),
    )
    results.save(options.save)


if __name__ == "__main__":
    main()

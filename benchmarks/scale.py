"""Start-up and memory of real workers as a table grows from 1 GB to 10 GB. Needs 13 GB of disk."""

import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import torch

from benchmarks import workload
from benchmarks.measure import report
from benchmarks.writes import private_bytes
from tierserve.common.sizes import format_size
from tierserve.export.placement.options import PlacementOptions
from tierserve.export.reshard import reshard
from tierserve.serving import Client
from tierserve.serving.servers.torchserve.server import Server
from tierserve.serving.settings import Settings

DIM = 256  # in fp32, so a million rows are a gigabyte
MIXED = "cpu=40%,ssd"


class Served(NamedTuple):
    private: int  # of the first worker
    resident: int  # of the first worker, with the files that it maps
    together: int  # of all workers, with each shared page counted once


def start_s(folder: Path) -> float:
    started = time.perf_counter()
    with Server(folder, port=0, workers=1):
        return time.perf_counter() - started


def serve(folder: Path, weight: torch.Tensor, workers: int) -> Served:
    """After enough uniform ids to fill a 256 MB cache several times over."""
    rng = np.random.default_rng(0)
    with Server(folder, port=0, workers=workers) as server, Client(server.url, server.name) as client:
        for _ in range(400 * workers):
            ids = rng.integers(len(weight), size=2000)
            np.testing.assert_array_equal(client.predict({"ids": ids}).outputs["output"], weight[ids])
        found = [p for p in psutil.Process().children(recursive=True) if Path(p.cwd()).name == "predict"]
        together = sum(process.memory_full_info().pss for process in found)
        return Served(private_bytes(found[0]), found[0].memory_info().rss, together)


def main() -> None:
    private = {}
    with workload.scratch() as scratch:
        folders = {gigabytes: scratch / str(gigabytes) for gigabytes in (1, 10)}
        for gigabytes, folder in folders.items():
            weight = workload.one_table(
                gigabytes << 20, DIM, folder, dtype="fp32", placement="ssd", cache="256MB"
            )
            for placement, workers in [("ssd", 1), (MIXED, 2), (MIXED, 1)]:  # start-up is timed on the last
                reshard(Settings(str(folder)), PlacementOptions(placement=placement))
                served = serve(folder, weight, workers)
                private[gigabytes, placement, workers] = served.private
                print(
                    f"  {gigabytes:>2} GB, {placement:<12} {workers} workers: a worker "
                    f"has {format_size(served.private)} private, {format_size(served.resident)} resident; "
                    f"all together {format_size(served.together)}"
                )
        small, large = np.median([list(map(start_s, folders.values())) for _ in range(5)], axis=0)
    times = f"{large:.1f} s", f"{small:.1f} s"
    report("Start-up, table ten times larger", *times, large / small, 1.2, at_most=True)
    small, large = (private[gigabytes, MIXED, 1] for gigabytes in folders)
    sizes = format_size(large), format_size(small)
    report("Private memory, table ten times larger", *sizes, large / small, 1.2, at_most=True)


if __name__ == "__main__":
    main()

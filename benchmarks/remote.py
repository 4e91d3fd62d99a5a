"""What a remote hop costs: dlrm-26 in local RAM, against half of each table on each of two Ray nodes.

    python -m benchmarks.remote [--rows N] [--seconds S]

Both nodes are on this machine's loopback, so a real network's time comes on top.
"""

import argparse
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks import measure
from tests.support.ray_cluster import NO_NAMESPACE, Cluster, isolating, may_start

SHAPES = [(1, 1), (32, 1), (256, 1), (256, 20)]  # examples, and ids a bag


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--seconds", type=float, default=4)
    options = parser.parse_args()
    if may_start():
        compare(options.rows, options.seconds)
    elif prefix := isolating():
        sys.exit(subprocess.call([*prefix, sys.executable, "-m", "benchmarks.remote", *sys.argv[1:]]))
    else:
        sys.exit(NO_NAMESPACE)


def compare(rows: int, seconds: float) -> None:
    from benchmarks import workload
    from tierserve.export.placement.options import PlacementOptions
    from tierserve.export.reshard import reshard
    from tierserve.serving import Predictor
    from tierserve.serving.settings import Settings

    print(measure.machine())
    rng = np.random.default_rng(0)

    def batch(size: int, bag: int) -> Any:
        return workload.batch(size, rng, ids=rng.integers(rows, size=(26, size * bag)), bag=bag)

    with workload.scratch() as folder, Cluster() as cluster:
        workload.export(workload.dlrm(rows), batch(4, 1), folder / "local", buckets=2)
        shutil.copytree(folder / "local", folder / "remote")
        reshard(Settings(str(folder / "remote")), PlacementOptions(placement="remote:a=50%,remote:b"))
        with (
            Predictor(folder / "local", threads=1) as local,
            Predictor(folder / "remote", threads=1, ray=cluster.address) as remote,
        ):
            for size, bag in SHAPES:
                inputs = [workload.as_inputs(batch(size, bag)) for _ in range(max(10, 4000 // (size * bag)))]
                times = measure.in_turns(
                    {"remote": (remote.predict, inputs), "local": (local.predict, inputs)}, seconds
                )
                work = f"two remote shards, batch {size}, {bag} a bag"
                measure.report_times(work, times["remote"], times["local"], None)
                (alone,) = cpu_us(local.predict, inputs, seconds / 2, [psutil.Process()])
                both = [psutil.Process(), cluster.actor("a")]
                worker, actor = cpu_us(remote.predict, inputs, seconds / 2, both)
                print(
                    f"  CPU a batch: worker {worker:,.0f} µs ({alone:,.0f} if local), actor {actor:,.0f} µs"
                )
        file_costs(folder)


def cpu_us(
    call: Callable[[Any], object], inputs: Sequence[Any], seconds: float, processes: list[psutil.Process]
) -> list[float]:
    """Each process's CPU time a call, with Ray's own threads."""
    before, calls, ends = [sum(p.cpu_times()[:2]) for p in processes], 0, time.perf_counter() + seconds
    while time.perf_counter() < ends:
        call(inputs[calls % len(inputs)])
        calls += 1
    return [(sum(p.cpu_times()[:2]) - at) / calls * 1e6 for p, at in zip(processes, before, strict=True)]


def file_costs(folder: Path, count: int = 2000) -> None:
    """What each worker pays for each bucket's file: at its start, and after each compaction."""
    from tierserve.tables.spec import Part, Shard, Table
    from tierserve.tables.store.blobs import Blobs
    from tierserve.tables.store.files import open_files

    blobs = Blobs(folder)
    part = Part(count, 68, (blobs.put([bytes(68)], "rows"),) * count)
    table = Table("t", "t", (), 64, "int8", count, part, (Shard("remote:a", 0, count, 0, count),))
    files = None
    for when in ("at the start", "after a compaction"):
        started = time.process_time()
        files = open_files((table,), blobs, former=files)
        print(f"CPU a file {when}: {(time.process_time() - started) / count * 1e6:.1f} µs")


if __name__ == "__main__":
    main()

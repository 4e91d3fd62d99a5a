"""Durable writes in process, lookups over updated rows, and what endless writes leave behind."""

import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks import workload
from benchmarks.lookup import Ours
from benchmarks.measure import in_turns, report, report_rates
from tierserve.common.sizes import format_size
from tierserve.serving import Predictor
from tierserve.tables.kernels.index import entry_count

REQUEST_ROWS = 10_000


def lookups_over_updates(folder: Path) -> None:
    """Spread evenly, so that no bucket has changed enough to be rewritten."""
    rng = np.random.default_rng(0)
    workload.exported(workload.dlrm(), folder / "model", format="torch")
    with Predictor(folder / "model", folder / "state") as predictor:
        for name in workload.NAMES:
            for ids in np.array_split(rng.permutation(workload.ROWS)[: -(-1_000_000 // 26)], 4):
                predictor.write(name, ids, rng.random((len(ids), workload.DIM), np.float32))
    compare_lookups(folder, "half in the log", delta_rows=500_000)  # as many as it holds
    with Predictor(folder / "model", folder / "state") as predictor:
        predictor.write(name, ids[:1], np.zeros((1, workload.DIM)))  # starts the compaction that is due
    compare_lookups(folder, "compacted", delta_rows=1_000_000)


def compare_lookups(folder: Path, state: str, delta_rows: int) -> None:
    updated, plain = Ours(folder / "model", folder / "state"), Ours(folder / "model", folder / "none")
    layout = updated.tiers.view.layout
    assert entry_count(layout.tail) + entry_count(layout.delta) >= 1_000_000
    assert 0 <= entry_count(layout.delta) - delta_rows < 1000
    for size, bag in [(1, 1), (256, 1), (256, 20)]:
        inputs = Ours.inputs(workload.batches(size, bag))
        times = in_turns({"updated": (updated, inputs), "plain": (plain, inputs[::-1])}, seconds=6)
        work = f"1M updated rows, {state}, batch {size}" + f" x {bag}" * (bag > 1)
        report_rates(work, 1 / times["updated"], 1 / times["plain"], 0.7)


def endless_writes(folder: Path, rows: int = 4_000_000) -> None:
    """Ten times the table, at uniform ids: the worst case for compaction, whose time is included."""
    rng, model = np.random.default_rng(0), folder / "table"
    workload.one_table(rows, 64, model)
    values, seconds = rng.random((REQUEST_ROWS, 64), np.float32), 0.0
    print(f"  {'written':>8} {'rows/s':>10} {'state on disk':>14} {'private memory':>15} {'restart':>8}")
    with Predictor(model) as predictor:
        for lap in range(1, 11):
            started, disk, memory = time.perf_counter(), 0, 0
            for number in range(rows // REQUEST_ROWS):
                ids = rng.integers(rows, size=REQUEST_ROWS)
                predictor.write("table", ids, values)
                if number % 20 == 0:  # the peaks, since each compaction brings them down
                    disk, memory = (
                        max(disk, _size(model / "state")),
                        max(memory, private_bytes(psutil.Process())),
                    )
            took, started = time.perf_counter() - started, time.perf_counter()
            with Predictor(model) as restarted:
                restart_s = time.perf_counter() - started
                np.testing.assert_allclose(restarted.read("table", ids[-1:]), values[-1:], atol=0.01)
            seconds += took
            print(
                f"  {lap:>7}x {rows / took:>10,.0f} {format_size(disk):>14} {format_size(memory):>15} "
                f"{restart_s:>7.2f}s"
            )
    report(
        "Durable rows written", f"{10 * rows / seconds:,.0f}/s", "500,000/s", 10 * rows / seconds / 500_000, 1
    )


def private_bytes(process: psutil.Process) -> int:
    """Resident memory that is no mapped file."""
    memory = process.memory_info()
    return int(memory.rss - memory.shared)


def _size(folder: Path) -> int:
    while True:
        try:
            return sum(path.stat().st_size for path in folder.rglob("*"))
        except FileNotFoundError:  # compaction removed it just now
            pass


def main() -> None:
    with workload.scratch() as folder:
        endless_writes(folder)
        lookups_over_updates(folder)


if __name__ == "__main__":
    main()

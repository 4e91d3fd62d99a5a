"""Durable writes in process, what endless writes leave behind, and lookups over updated rows."""

import math
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from benchmarks import workload
from benchmarks.lookup import OurLookup, lookup_inputs
from benchmarks.measure import Contender, in_turns, private_bytes
from benchmarks.results import Results, argument_parser
from benchmarks.workload import DIM, NAMES, TABLES
from tierserve.common.sizes import format_size
from tierserve.serving import Predictor
from tierserve.tables.kernels.index import entry_count

TABLE_ROWS = 4_000_000
REQUEST_ROWS = 10_000
PASSES = 10  # each writes as many rows as the table has

UPDATED_ROWS = 1_000_000
LOG_ROWS = 500_000  # as many as the log holds before a compaction
SHAPES = [(1, 1), (256, 1), (256, 20)]  # the batch size, and the ids in a bag


class WritePass(NamedTuple):
    """The sizes are peaks, since each compaction brings them down."""

    seconds: float
    state_bytes: int
    private_bytes: int
    restart_s: float


def folder_bytes(folder: Path) -> int:
    while True:
        try:
            return sum(path.stat().st_size for path in folder.rglob("*"))
        except FileNotFoundError:  # a compaction removed a file during the walk
            continue


def write_one_pass(predictor: Predictor, folder: Path, rng: np.random.Generator) -> WritePass:
    values = rng.random((REQUEST_ROWS, DIM), np.float32)
    state_bytes = 0
    memory_bytes = 0
    started = time.perf_counter()
    for number in range(TABLE_ROWS // REQUEST_ROWS):
        ids = rng.integers(TABLE_ROWS, size=REQUEST_ROWS)
        predictor.write("table", ids, values)
        if number % 20 == 0:
            state_bytes = max(state_bytes, folder_bytes(folder / "state"))
            memory_bytes = max(memory_bytes, private_bytes(psutil.Process()))
    seconds = time.perf_counter() - started

    started = time.perf_counter()
    with Predictor(folder) as restarted:
        restart_s = time.perf_counter() - started
        np.testing.assert_allclose(restarted.read("table", ids[-1:]), values[-1:], atol=0.01)
    return WritePass(seconds, state_bytes, memory_bytes, restart_s)


def endless_writes(results: Results, folder: Path) -> None:
    """Uniform ids are the worst case for compaction, whose time is included."""
    rng = np.random.default_rng(0)
    workload.export_one_table(TABLE_ROWS, DIM, folder)
    passes = []
    with Predictor(folder) as predictor:
        for number in range(1, PASSES + 1):
            done = write_one_pass(predictor, folder, rng)
            passes.append(done)
            print(
                f"  Pass {number}: {TABLE_ROWS / done.seconds:,.0f} rows/s, "
                f"{format_size(done.state_bytes)} of state, {format_size(done.private_bytes)} of memory",
                flush=True,
            )

    rows_per_s = PASSES * TABLE_ROWS / sum(done.seconds for done in passes)
    second_half = passes[PASSES // 2 :]
    restarts_s = [done.restart_s for done in passes]
    row = {
        "Durable rows a second": f"{round(rows_per_s, -3):,.0f}",
        "State on disk": size_range([done.state_bytes for done in second_half]),
        "Private memory": size_range([done.private_bytes for done in second_half]),
        "Restart": f"{min(restarts_s):.2f} to {max(restarts_s):.2f} s",
    }
    results.add_row("durable_writes", row)


def size_range(sizes: list[int]) -> str:
    return f"{format_size(min(sizes))} to {format_size(max(sizes))}"


def lookups_over_updates(results: Results, folder: Path) -> None:
    """The updates are spread evenly, so that no bucket has changed enough to be rewritten."""
    rng = np.random.default_rng(0)
    model = workload.exported(workload.dlrm(), folder / "model", format="torch")
    rows_per_table = math.ceil(UPDATED_ROWS / TABLES)
    with Predictor(model, folder / "state") as predictor:
        for name in NAMES:
            updated_ids = rng.permutation(workload.ROWS)[:rows_per_table]
            for ids in np.array_split(updated_ids, 4):
                predictor.write(name, ids, rng.random((len(ids), DIM), np.float32))
    compare_lookups(results, folder, "half in the log", compacted_rows=UPDATED_ROWS - LOG_ROWS)

    with Predictor(model, folder / "state") as predictor:
        predictor.write(
            NAMES[-1], updated_ids[:1], np.zeros((1, DIM))
        )  # it starts the compaction that is due
    compare_lookups(results, folder, "compacted", compacted_rows=UPDATED_ROWS)


def compare_lookups(results: Results, folder: Path, case: str, compacted_rows: int) -> None:
    updated = OurLookup(folder / "model", state=folder / "state")
    plain = OurLookup(folder / "model", state=folder / "no-updates")

    # The rows must lie where the name of the case says.
    layout = updated.tiers.view.layout
    assert entry_count(layout.tail) + entry_count(layout.delta) >= UPDATED_ROWS
    assert 0 <= entry_count(layout.delta) - compacted_rows < 1000

    for size, ids_per_bag in SHAPES:
        inputs = lookup_inputs(workload.uniform_batches(size, ids_per_bag))
        # In opposite orders, so that neither side finds its rows cached by the other.
        contenders = {"updated": Contender(updated, inputs), "plain": Contender(plain, inputs[::-1])}
        times = in_turns(contenders, seconds=2)
        work = f"1M updated rows, {case}, {workload.batch_name(size, ids_per_bag)}"
        results.compare_rates("updated_lookups", work, 1 / times["updated"], 1 / times["plain"])


def main() -> None:
    options = argument_parser(__doc__).parse_args()
    results = Results()
    with workload.scratch() as folder:
        endless_writes(results, folder / "table")
        lookups_over_updates(results, folder)
    results.save(options.save)


if __name__ == "__main__":
    main()

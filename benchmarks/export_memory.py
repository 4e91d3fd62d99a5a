"""Peak private memory and time of exporting large checkpoints into a model built on meta.

    python -m benchmarks.export_memory --gb 1 2 4 8 --folder /mnt/ssd

The folder needs twice the largest size free. Each export runs in a new process, whose anonymous and
shared memory is sampled. Mapped files are left out, since the kernel can drop their pages at any time.
"""

import multiprocessing
import os
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from benchmarks.results import Results, Row, argument_parser
from tierserve.export import export

DIM = 64
ROW_BYTES = 4 * DIM
SAMPLE_S = 0.005


def save_distributed(state: dict[str, torch.Tensor], path: Path) -> None:
    with warnings.catch_warnings(action="ignore"):  # it warns that there is only one process
        dcp.save(state, checkpoint_id=path)


SAVERS = {"torch": torch.save, "safetensors": save_file, "dcp": save_distributed}


class OneLargeTable(torch.nn.Module):
    """One table holds nearly all the bytes, so that loading even one table or stored chunk would show."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.table = torch.nn.EmbeddingBag(rows, DIM, device="meta")
        self.top = torch.nn.Linear(DIM, 1)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.top(self.table(ids))


def save_checkpoint(kind: str, rows: int, folder: Path) -> None:
    """The table is made in a mapped file, so that it may be larger than RAM."""
    torch.manual_seed(0)
    backing_file = folder / "scratch"
    table = torch.from_file(str(backing_file), shared=True, size=rows * DIM).view(rows, DIM)
    table.uniform_(-1, 1)
    state = OneLargeTable(rows).state_dict() | {"table.weight": table}
    SAVERS[kind](state, folder / "checkpoint")
    backing_file.unlink()


def timed_export(rows: int, folder: Path) -> float:
    started = time.perf_counter()
    ids = torch.randint(rows, (4, 3))
    export(OneLargeTable(rows), (ids,), folder / "model", checkpoint=folder / "checkpoint")
    return time.perf_counter() - started


def anonymous_and_shared_bytes(pid: int) -> int:
    kilobytes = 0
    for line in Path(f"/proc/{pid}/status").read_text().splitlines():
        name, _, value = line.partition(":")
        if name in ("RssAnon", "RssShmem"):
            kilobytes += int(value.removesuffix("kB"))
    return 1024 * kilobytes


def measure_export(rows: int, folder: Path) -> Row:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pid = pool.submit(os.getpid).result()
        idle_bytes = anonymous_and_shared_bytes(pid)
        peak_bytes = idle_bytes
        job = pool.submit(timed_export, rows, folder)
        while wait([job], SAMPLE_S).not_done:
            peak_bytes = max(peak_bytes, anonymous_and_shared_bytes(pid))
    return {
        "Private memory after imports": f"{idle_bytes / 1e6:.0f} MB",
        "At its peak": f"**{peak_bytes / 1e6:.0f} MB**",
        "Time": f"{job.result():.1f} s",
    }


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--gb", type=float, nargs="+", default=[2], help="checkpoint sizes")
    parser.add_argument("--kinds", nargs="+", choices=list(SAVERS), default=list(SAVERS))
    parser.add_argument("--folder", type=Path, default=Path(), help="on a disk, not in tmpfs")
    options = parser.parse_args()

    results = Results()
    for kind in options.kinds:
        for gigabytes in options.gb:
            rows = int(gigabytes * 1e9) // ROW_BYTES
            with tempfile.TemporaryDirectory(dir=options.folder) as folder:
                save_checkpoint(kind, rows, Path(folder))
                figures = measure_export(rows, Path(folder))
            results.add_row("export", {"Checkpoint": kind, "Size": f"{gigabytes:g} GB"} | figures)
    results.save(options.save)


if __name__ == "__main__":
    main()

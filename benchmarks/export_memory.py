"""Peak private memory and time of exporting large checkpoints into a model built on meta.

    python -m benchmarks.export_memory --gb 1 2 4 8 --folder /mnt/ssd

The folder needs twice the largest size free. Each export runs in a new process, whose anonymous and
shared memory is sampled: mapped files are left out, as the kernel can drop their pages at any time.
"""

import argparse
import multiprocessing
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, wait
from os import getpid
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from tierserve.export import export

DIM = 64
SAMPLE_S = 0.005
SAVERS = {
    "torch": torch.save,
    "safetensors": save_file,
    "dcp": lambda state, path: dcp.save(state, checkpoint_id=path),
}


class Model(torch.nn.Module):
    """One table holds nearly all the bytes, so that loading even one table or stored chunk would show."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.table = torch.nn.EmbeddingBag(rows, DIM, device="meta")
        self.top = torch.nn.Linear(DIM, 1)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.top(self.table(ids))


def save_checkpoint(kind: str, rows: int, folder: Path) -> None:
    warnings.filterwarnings("ignore", "torch.distributed is")
    torch.manual_seed(0)
    scratch = folder / "scratch"
    table = torch.from_file(str(scratch), shared=True, size=rows * DIM).view(rows, DIM).uniform_(-1, 1)
    SAVERS[kind]({**Model(rows).state_dict(), "table.weight": table}, folder / "checkpoint")
    scratch.unlink()


def timed_export(rows: int, folder: Path) -> float:
    started = time.perf_counter()
    ids = torch.randint(rows, (4, 3))
    export(Model(rows), (ids,), folder / "model", checkpoint=folder / "checkpoint")
    return time.perf_counter() - started


def private_bytes(pid: int) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(("RssAnon", "RssShmem")))


def measure(kind: str, rows: int, folder: Path) -> tuple[int, int, float]:
    """Private bytes after imports, at their peak, and the export's seconds."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context) as pool:
        pool.submit(save_checkpoint, kind, rows, folder).result()
    with ProcessPoolExecutor(1, context) as pool:
        pid = pool.submit(getpid).result()
        idle = peak = private_bytes(pid)
        job = pool.submit(timed_export, rows, folder)
        while wait([job], SAMPLE_S).not_done:
            peak = max(peak, private_bytes(pid))
        return idle, peak, job.result()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--gb", type=float, nargs="+", default=[1, 2, 4, 8], help="checkpoint sizes")
    parser.add_argument("--kinds", nargs="+", choices=list(SAVERS), default=list(SAVERS))
    parser.add_argument("--folder", type=Path, default=Path(), help="on a disk, not in tmpfs")
    options = parser.parse_args()
    print(
        "| checkpoint | GB | after imports, MB | peak, MB | seconds | seconds per GB |\n" + "|---" * 6 + "|"
    )
    for kind in options.kinds:
        for gb in options.gb:
            with tempfile.TemporaryDirectory(dir=options.folder) as folder:
                idle, peak, seconds = measure(kind, int(gb * 1e9) // (4 * DIM), Path(folder))
            figures = f"{idle / 1e6:.0f} | {peak / 1e6:.0f} | {seconds:.1f} | {seconds / gb:.1f}"
            print(f"| {kind} | {gb:g} | {figures} |", flush=True)


if __name__ == "__main__":
    main()

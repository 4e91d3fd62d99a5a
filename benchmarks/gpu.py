"""The Triton kernel beside torch's embedding_bag and the card's copy bandwidth; then `predict` on a GPU.

    python -m benchmarks.gpu

26 tables of 200,000 rows and dim 64, with uniform ids. It needs neither TorchRec nor Java.
"""

import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.functional import embedding_bag

from benchmarks.measure import in_turns
from tierserve.export import export
from tierserve.serving import Predictor
from tierserve.tables.formats import FORMATS, RowFormat
from tierserve.tables.gpu.choice import Pool, choose_pool
from tierserve.tables.gpu.copies import send
from tierserve.tables.kernels.records import JOB

TABLES, ROWS, DIM, DENSE = 26, 200_000, 64, 13
BATCHES = [(1, 1), (256, 1), (256, 20), (4096, 20)]  # examples, and ids a bag
PLACEMENTS = [("cuda", "cuda"), ("cuda", "cuda=25%,cpu"), ("cuda", "cpu"), ("cpu", "cpu")]  # dense, tables


def gpu_seconds(call: Callable[[], object]) -> float:
    """The median time on the card. Clearing 1 GB first empties its cache, and hides the launch's cost."""
    flush, times = torch.empty(1 << 30, dtype=torch.uint8, device="cuda"), []
    for _ in range(50):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        flush.zero_()
        start.record()
        call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3)
    return statistics.median(times)


def copy_bandwidth(device: torch.device) -> float:
    """Bytes a second, read and written."""
    source, target = torch.empty((2, 1 << 28), dtype=torch.uint8, device=device)
    return 2 * source.nbytes / gpu_seconds(partial(target.copy_, source))


def ours(pool: Pool, buffer: torch.Tensor, form: RowFormat, ids: Any) -> Callable[[], torch.Tensor]:
    _, size, bag = ids.shape
    jobs, numbers = np.zeros(TABLES, JOB), np.arange(TABLES)
    jobs["bits"], jobs["dim"], jobs["width"], jobs["out_start"] = form.bits, DIM, TABLES * DIM, numbers * DIM
    jobs["first_bag"], jobs["bags"], jobs["out_rows"], jobs["ids"] = numbers * size, size, size, size * bag
    jobs["first_id"] = jobs["start"] = numbers * size * bag
    offsets, places = np.arange(0, ids.size + 1, bag), ids.ravel() * form.row_bytes(DIM)
    sent = send([jobs.view(np.int64), offsets, np.zeros(0, np.float32), places], buffer.device)
    return partial(pool, buffer, jobs, *sent, size * TABLES * DIM)


def peer(floats: torch.Tensor, ids: Any) -> Callable[[], torch.Tensor]:
    """Its best set-up: all tables in one matrix, so one call, with the bags in the output's order."""
    flat = torch.from_numpy(ids.transpose(1, 0, 2).flatten()).to(floats.device)
    offsets = torch.arange(0, ids.size, ids.shape[2], device=floats.device)
    return partial(embedding_bag, flat, floats, offsets, mode="sum")


def kernels(device: torch.device) -> None:
    pool, bandwidth, rng = choose_pool(device), copy_bandwidth(device), np.random.default_rng(0)
    print(f"Kernel: {pool.__module__}. Copies within the card: {bandwidth / 1e9:,.0f} GB/s.")
    print("format  batch x ids   ours µs   GB/s  of copy   embedding_bag µs: fp32      fp16")
    for form in FORMATS.values():
        stored = form.quantize(rng.uniform(-0.3, 0.3, (ROWS, DIM)).astype(np.float32))
        buffer = torch.from_numpy(stored).to(device).repeat(TABLES, 1).flatten()
        floats = torch.from_numpy(form.dequantize(stored, DIM)).to(device).repeat(TABLES, 1)
        for size, bag in BATCHES:
            ids = rng.integers(ROWS, size=(TABLES, size, bag)) + ROWS * np.arange(TABLES)[:, None, None]
            calls = ours(pool, buffer, form, ids), peer(floats, ids), peer(floats.half(), ids)
            torch.testing.assert_close(calls[0](), calls[1]().flatten(), rtol=1e-4, atol=1e-4)
            mine, fp32, fp16 = map(gpu_seconds, calls)
            rate = (ids.size * (form.row_bytes(DIM) + 8) + 4 * size * TABLES * DIM) / mine
            print(
                f"{form.name:<6} {size:>6} x {bag:<3} {mine * 1e6:9,.1f} {rate / 1e9:6,.0f} "
                f"{rate / bandwidth:8.0%} {fp32 * 1e6:24,.1f} {fp16 * 1e6:9,.1f}"
            )


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(ROWS, DIM, mode="sum") for _ in range(TABLES))
        self.top = nn.Sequential(
            nn.Linear(DENSE + TABLES * DIM, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 1)
        )

    def forward(self, dense: torch.Tensor, ids: dict[str, torch.Tensor]) -> torch.Tensor:
        rows = [table(ids[f"t{number}"]) for number, table in enumerate(self.tables)]
        return self.top(torch.cat([dense, *rows], 1))


def inputs(size: int, bag: int) -> dict[str, Any]:
    ids = {f"t{number}": torch.randint(ROWS, (size, bag)) for number in range(TABLES)}
    return {"dense": torch.rand(size, DENSE), "ids": ids}


def predictions() -> None:
    """From host arrays to host arrays, int8, with every check and copy."""
    torch.manual_seed(0)
    model, first = Model(), {}
    batches = {shape: [inputs(*shape) for _ in range(10)] for shape in BATCHES}
    for device, placement in PLACEMENTS:
        with tempfile.TemporaryDirectory() as folder:
            export(model, tuple(inputs(4, 3).values()), folder, device=device, placement=placement)
            with Predictor(folder) as predictor:
                for (size, bag), given in batches.items():
                    scores = predictor.predict(given[0]).outputs["output"]
                    np.testing.assert_allclose(scores, first.setdefault((size, bag), scores), atol=1e-3)
                    seconds = in_turns({"": (predictor.predict, given)}, seconds=2)[""]
                    where = f"dense part on {device}, tables on {placement}"
                    print(f"predict, {where:<43} {size:>6} x {bag:<3} {seconds * 1e6:9,.0f} µs")


def main() -> None:
    if not torch.cuda.is_available():
        print("The GPU benchmark needs a CUDA device, and torch finds none here. Nothing was measured.")
        return
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    kernels(torch.device("cuda", 0))
    predictions()


if __name__ == "__main__":
    main()

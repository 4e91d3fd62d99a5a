"""Dequantize and pool in plain ATen ops, a table at a time: the reference, and the fallback."""

import torch

from tierserve.tables.formats import HEADER_BYTES
from tierserve.tables.kernels.records import DROPPED, JOB, MEAN, SEQUENCE, Records


def pool(
    buffer: torch.Tensor,
    jobs: Records,
    jobs_on_device: torch.Tensor,
    offsets: torch.Tensor,
    weights: torch.Tensor,
    places: torch.Tensor,
    size: int,
) -> torch.Tensor:
    """Every output, end to end. `places` are byte offsets in `buffer`, or ZEROS or DROPPED."""
    out = torch.empty(size, device=buffer.device)
    for job in (dict(zip(JOB.names or (), fields, strict=True)) for fields in jobs.tolist()):
        if job["out_rows"] == 0:
            continue
        mine = places[job["start"] : job["start"] + job["ids"]]
        rows = torch.where(
            (mine >= 0)[:, None], _dequantize(buffer, mine.clamp(min=0), job["bits"], job["dim"]), 0
        )
        if job["weighted"]:
            rows = rows * weights[job["first_id"] : job["first_id"] + job["ids"], None]
        if job["pooling"] != SEQUENCE:
            lengths = offsets[job["first_bag"] : job["first_bag"] + job["bags"] + 1].diff()
            bag_of = torch.repeat_interleave(lengths, output_size=job["ids"])
            rows = rows.new_zeros(job["bags"], job["dim"]).index_add_(0, bag_of, rows)
            if job["pooling"] == MEAN:
                counts = rows.new_zeros(job["bags"]).index_add_(0, bag_of, (mine != DROPPED).float())
                rows = rows / counts.clamp(min=1)[:, None]
        out.as_strided((job["out_rows"], job["dim"]), (job["width"], 1), job["out_start"]).copy_(rows)
    return out


def _dequantize(buffer: torch.Tensor, places: torch.Tensor, bits: int, dim: int) -> torch.Tensor:
    def take(columns: torch.Tensor) -> torch.Tensor:
        return buffer[(places[:, None] + columns).clamp(max=len(buffer) - 1)]  # a masked row may not fit

    def first(count: int) -> torch.Tensor:
        return torch.arange(count, device=buffer.device)

    if bits > 8:
        return take(first(dim * bits // 8)).view(torch.float32 if bits == 32 else torch.float16).float()
    header = take(first(HEADER_BYTES)).view(torch.float16).float()
    bit = first(dim) * bits
    codes = (take(HEADER_BYTES + bit // 8) >> (bit % 8)) & (2**bits - 1)
    return codes * header[:, :1] + header[:, 1:]

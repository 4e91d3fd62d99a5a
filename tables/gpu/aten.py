"""Dequantize and pool in plain ATen ops, a table at a time: the reference, and the fallback."""

import torch

from tierserve.tables.formats import HEADER_BYTES, RowFormat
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
    """Every output, end to end. `places` are byte offsets in `buffer`, or ZEROS or DROPPED.

    An integer row may start at any byte, and a float row at any multiple of its values' size.
    """
    out = torch.empty(size, dtype=torch.float32, device=buffer.device)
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
    row_bytes = RowFormat("", bits).row_bytes(dim)
    rows = buffer.unfold(0, row_bytes, 1)[places]  # a view with a row at every byte
    if bits > 8:
        return _floats(rows, torch.float32 if bits == 32 else torch.float16)
    header = _floats(rows[:, :HEADER_BYTES], torch.float16)
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=buffer.device)
    codes = (rows[:, HEADER_BYTES:, None] >> shifts) & (2**bits - 1)
    return torch.addcmul(header[:, 1:], codes.flatten(1)[:, :dim].float(), header[:, :1])


def _floats(rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return rows.flatten().view(dtype).view(len(rows), rows.shape[1] // dtype.itemsize).float()

"""Dequantize and pool in Triton: one launch for all of a step's lookups. `aten.pool` is its reference.

Formats and sizes are read from the jobs on the device, never compiled in, so one binary serves every
table and batch. A program makes one tile of one job's output, walking its bags in request order.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

import torch
import triton
import triton.language as tl

from tierserve.tables import formats
from tierserve.tables.kernels import records
from tierserve.tables.kernels.records import JOB, Records

_TILE_ROWS, _TILE_COLUMNS = 16, 64

# A kernel may read only the globals that are marked as constants.
_ROWS, _COLUMNS = tl.constexpr(_TILE_ROWS), tl.constexpr(_TILE_COLUMNS)
_HEADER_BYTES, _DROPPED = tl.constexpr(formats.HEADER_BYTES), tl.constexpr(records.DROPPED)
_MEAN, _SEQUENCE = tl.constexpr(records.MEAN), tl.constexpr(records.SEQUENCE)
_JOB_WORDS = tl.constexpr(JOB.itemsize // 8)


def _words(fields: str):
    return [tl.constexpr((JOB.names or ()).index(name)) for name in fields.split()]


_BITS, _DIM, _POOLING, _WEIGHTED = _words("bits dim pooling weighted")
_FIRST_BAG, _BAGS, _FIRST_ID, _IDS, _START = _words("first_bag bags first_id ids start")
_OUT_START, _OUT_ROWS, _WIDTH = _words("out_start out_rows width")


def pool(
    buffer: torch.Tensor,
    jobs: Records,
    jobs_on_device: torch.Tensor,
    offsets: torch.Tensor,
    weights: torch.Tensor,
    places: torch.Tensor,
    size: int,
) -> torch.Tensor:
    """As `aten.pool`."""
    out = torch.empty(size, dtype=torch.float32, device=buffer.device)
    if size:
        rows, columns = int(jobs["out_rows"].max()), int(jobs["dim"].max())
        # Only a grid's first axis may pass 65,535.
        grid = -(-rows // _TILE_ROWS), -(-columns // _TILE_COLUMNS), len(jobs)
        with torch.cuda.device_of(buffer):  # Triton launches on the current device, wherever the data is
            kernel[grid](buffer, jobs_on_device, offsets, weights, places, out)
    return out


@triton.jit(do_not_specialize=["buffer", "jobs", "offsets", "weights", "places", "out"])
def kernel(buffer, jobs, offsets, weights, places, out):
    job = jobs + tl.program_id(2) * _JOB_WORDS
    first_row, first_column = tl.program_id(0).to(tl.int64) * _ROWS, tl.program_id(1) * _COLUMNS
    out_rows, dim = tl.load(job + _OUT_ROWS), tl.load(job + _DIM).to(tl.int32)
    if (first_row < out_rows) & (first_column < dim):  # the grid is sized for the largest job
        rows, columns = first_row + tl.arange(0, _ROWS), first_column + tl.arange(0, _COLUMNS)
        firsts, lengths = _bags(job, offsets, rows, rows < out_rows)
        pooled = _pool_tile(buffer, job, weights, places, firsts, lengths, columns, columns < dim)
        targets = out + tl.load(job + _OUT_START) + rows[:, None] * tl.load(job + _WIDTH) + columns[None, :]
        tl.store(targets, pooled, (rows < out_rows)[:, None] & (columns < dim)[None, :])


@triton.jit
def _bags(job, offsets, rows, wanted):
    """For each output row: where its bag starts among the job's ids, and its length."""
    if tl.load(job + _POOLING) == _SEQUENCE:
        ids = tl.load(job + _IDS)
        firsts = tl.where(rows < ids, rows, 0)
        lengths = (wanted & (firsts < ids)).to(tl.int64)
    else:
        bags = tl.load(job + _BAGS)
        bag = tl.where(rows < bags, rows, 0)  # a lone bag is given to every row
        bounds, held = offsets + tl.load(job + _FIRST_BAG) + bag, wanted & (bag < bags)
        starts = tl.load(bounds, held, 0)
        firsts = starts - tl.load(job + _FIRST_ID)
        lengths = tl.load(bounds + 1, held, 0) - starts
    return firsts, lengths


@triton.jit
def _pool_tile(buffer, job, weights, places, firsts, lengths, columns, in_row):
    bits, weighted = tl.load(job + _BITS).to(tl.int32), tl.load(job + _WEIGHTED) != 0
    first_places = places + tl.load(job + _START) + firsts
    first_weights = weights + tl.load(job + _FIRST_ID) + firsts
    sums, counts = tl.zeros((_ROWS, _COLUMNS), tl.float32), tl.zeros((_ROWS,), tl.int32)
    longest, at = tl.max(lengths), tl.zeros((), tl.int64)
    while at < longest:
        place = tl.load(first_places + at, at < lengths, _DROPPED)
        weight = tl.load(first_weights + at, (place >= 0) & weighted, 1.0)
        sums += weight[:, None] * _dequantize(buffer + place, place >= 0, bits, columns, in_row)
        counts += (place != _DROPPED).to(tl.int32)
        at += 1
    divisors = tl.where(tl.load(job + _POOLING) == _MEAN, tl.maximum(counts, 1), 1)
    return sums / divisors.to(tl.float32)[:, None]


@triton.jit
def _dequantize(rows, held, bits, columns, in_row):
    """These columns of each row that is held, and zeros for the others."""
    mask = held[:, None] & in_row[None, :]
    if bits == 32:
        values = tl.load(rows.to(tl.pointer_type(tl.float32))[:, None] + columns[None, :], mask, 0.0)
    elif bits == 16:
        halves = tl.load(rows.to(tl.pointer_type(tl.float16))[:, None] + columns[None, :], mask, 0.0)
        values = halves.to(tl.float32)
    else:
        bit = (columns * bits)[None, :]
        packed = tl.load(rows[:, None] + _HEADER_BYTES + (bit >> 3), mask, 0).to(tl.int32)
        codes = (packed >> (bit & 7)) & ((1 << bits) - 1)
        values = codes.to(tl.float32) * _half(rows, held)[:, None] + _half(rows + 2, held)[:, None]
    return values


@triton.jit
def _half(addresses, held):
    """Read by the byte: an integer row can start at an odd address, where a wider load would fault."""
    low, high = tl.load(addresses, held, 0).to(tl.uint16), tl.load(addresses + 1, held, 0).to(tl.uint16)
    return (low | (high << 8)).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)

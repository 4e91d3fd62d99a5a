"""A tensor put together from the blocks that ranks saved, a few rows at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise
from typing import NamedTuple, Protocol

import torch

from tierserve.common.errors import ExportError

COMPARED_VALUES = 1 << 22  # at a time, when two copies of a block are compared


class StoredTensor(Protocol):
    """A tensor that need not fit in memory. What it returns is a contiguous copy on the CPU."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    def chunks(self, max_rows: int) -> Iterator[torch.Tensor]:
        """Consecutive whole rows from row 0, at most `max_rows` at a time."""

    def take(self, rows: torch.Tensor) -> torch.Tensor:
        """The rows with these numbers. Only they are read."""

    def whole(self) -> torch.Tensor: ...


class Block(NamedTuple):
    """A box of a tensor's values. `view` maps it, and is called only for tensors that are wanted."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    view: Callable[[], torch.Tensor]


class SavedTensor(NamedTuple):
    """What one file holds of a tensor: all of it, some shards, or only its shape."""

    origin: str
    shape: tuple[int, ...]
    blocks: list[Block]


class _Placed(NamedTuple):
    origin: str
    box: tuple[slice, ...]
    values: torch.Tensor


@dataclass
class _Assembled:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    blocks: list[_Placed]

    def chunks(self, max_rows: int) -> Iterator[torch.Tensor]:
        for start in range(0, self.shape[0], max_rows):
            stop = min(start + max_rows, self.shape[0])
            chunk = self._empty(stop - start)
            for _, (span, *rest), values in self.blocks:
                low, high = max(start, span.start), min(stop, span.stop)
                if low < high:
                    target = chunk[(slice(low - start, high - start), *rest)]
                    target.copy_(values[low - span.start : high - span.start])
            yield chunk

    def take(self, rows: torch.Tensor) -> torch.Tensor:
        flat = rows.reshape(-1).to("cpu", torch.int64)
        if ((flat < 0) | (flat >= self.shape[0])).any():
            raise IndexError(f"{self.name} has rows 0 to {self.shape[0] - 1}.")
        taken = self._empty(len(flat))
        for _, (span, *rest), values in self.blocks:
            inside = (flat >= span.start) & (flat < span.stop)
            taken[(slice(None), *rest)][inside] = values[flat[inside] - span.start].cpu()
        return taken.view((*rows.shape, *self.shape[1:]))

    def whole(self) -> torch.Tensor:
        tensor = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        for _, box, values in self.blocks:
            tensor[box].copy_(values)
        return tensor

    def _empty(self, rows: int) -> torch.Tensor:
        return torch.empty((rows, *self.shape[1:]), dtype=self.dtype, device="cpu")


def in_memory(name: str, tensor: torch.Tensor) -> StoredTensor:
    """A tensor that is already loaded, on any device. It is not copied."""
    shape = tuple(tensor.shape)
    box = tuple(slice(0, size) for size in shape)
    return _Assembled(name, shape, tensor.dtype, [_Placed("memory", box, tensor.detach())])


def assemble(name: str, parts: Sequence[SavedTensor], is_buffer: bool) -> StoredTensor:
    """Join the parts, once it is sure that they give each value, and give it one way only."""
    first = parts[0]
    blocks: dict[tuple[tuple[int, ...], ...], _Placed] = {}
    for part in parts:
        if part.shape != first.shape:
            raise _mixed(name, first.origin, part.origin)
        for block in part.blocks:
            placed = _place(name, part, block)
            kept = blocks.setdefault((block.offsets, block.sizes), placed)
            may_differ = is_buffer and block.sizes == part.shape
            if kept is not placed and not may_differ and not _same_bits(kept.values, placed.values):
                raise _mixed(name, kept.origin, part.origin)
    filled = [block for block in blocks.values() if block.values.numel()]
    if first.shape and all(first.shape):
        _check_covered(name, first.shape, filled)
    dtype = next((block.values.dtype for block in filled or blocks.values()), torch.float32)
    for placed in filled:
        if placed.values.dtype != dtype:
            raise _mixed(name, filled[0].origin, placed.origin)
    return _Assembled(name, first.shape, dtype, filled)


def _place(name: str, part: SavedTensor, block: Block) -> _Placed:
    values = block.view()
    if values.is_meta:
        raise ExportError(
            f"{name} has no values in {part.origin}: it was saved from the meta device. "
            "Save the trained model's state dict."
        )
    box = tuple(slice(at, at + size) for at, size in zip(block.offsets, block.sizes, strict=False))
    fits = tuple(values.shape) == block.sizes and len(box) == len(part.shape)
    if not fits or any(s.start < 0 or s.stop > size for s, size in zip(box, part.shape, strict=True)):
        raise ExportError(
            f"{part.origin} is damaged: a shard of {name} with shape {tuple(values.shape)} at "
            f"{block.offsets} does not fit its shape {part.shape}. Save or copy the checkpoint again."
        )
    return _Placed(part.origin, box, values.detach())


def _check_covered(name: str, shape: tuple[int, ...], blocks: list[_Placed]) -> None:
    edges = {edge for block in blocks for edge in (block.box[0].start, block.box[0].stop)}
    gaps = []
    for start, stop in pairwise(sorted({0, shape[0], *edges})):
        band = [block for block in blocks if block.box[0].start <= start < block.box[0].stop]
        for a, b in combinations(band, 2):
            if all(x.start < y.stop and y.start < x.stop for x, y in zip(a.box, b.box, strict=True)):
                raise _mixed(name, a.origin, b.origin)
        if sum(math.prod(block.values.shape[1:]) for block in band) < math.prod(shape[1:]):
            gaps.append(f"{'some columns of ' if band else ''}rows {start} to {stop - 1}")
    if gaps:
        more = f" and {len(gaps) - 5} more ranges" if len(gaps) > 5 else ""
        raise ExportError(
            f"The checkpoint lacks {', '.join(gaps[:5])}{more} of {name}. A rank's file is missing: "
            "give every rank's file, as a folder, a glob or a list."
        )


def _same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Compares bytes, so that NaN equals itself and is later reported as what it is."""
    if a.dtype != b.dtype or not a.numel():
        return a.dtype == b.dtype
    a, b = torch.atleast_1d(a), torch.atleast_1d(b)
    rows = max(1, COMPARED_VALUES // a[0].numel())
    pairs = zip(a.split(rows), b.split(rows), strict=True)
    return all(torch.equal(_bytes(x), _bytes(y)) for x, y in pairs)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).view(-1).view(torch.uint8)


def _mixed(name: str, one: str, other: str) -> ExportError:
    return ExportError(
        f"{one} and {other} disagree about {name}, so they are not parts of one checkpoint. "
        "Give only the files that one training step saved."
    )

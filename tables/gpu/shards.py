"""One GPU's shards of every table, in one buffer, kept up to date with the log."""

from collections.abc import Iterator

import numpy as np
import torch

from tierserve.tables.formats import Ints
from tierserve.tables.gpu import aten
from tierserve.tables.gpu.choice import Pool, choose_pool
from tierserve.tables.gpu.copies import device_errors, send
from tierserve.tables.kernels.bags import Bags
from tierserve.tables.kernels.locate import read_rows
from tierserve.tables.kernels.resolve import resolve_offsets
from tierserve.tables.lookup import Lookups
from tierserve.tables.store.view import View

_CHUNK_BYTES = 16 << 20
_ALIGN = 16


class GpuShards:
    @device_errors()
    def __init__(self, view: View, planned: str, device: torch.device) -> None:
        """Holds the shards planned for one GPU. `device` is that GPU, or the CPU where there is none."""
        self._view, self._device = view, device
        self._shards = []  # (table's number, shard, its first byte in the buffer)
        origins, size = [], 0
        for number, table in enumerate(view.tables):
            for shard in table.shards:
                origins.append((shard.device == planned, size - shard.row_offset * table.data.row_bytes))
                if shard.device == planned:
                    self._shards.append((number, shard, size))
                    size += -(-shard.rows * table.data.row_bytes // _ALIGN) * _ALIGN
        self._origins = np.array(origins, np.int64)
        self.buffer = torch.zeros(size, dtype=torch.uint8, device=device)
        self._pool: Pool = choose_pool(device) if self.buffer.is_cuda and size else aten.pool
        self.update(None)

    @device_errors()
    @torch.inference_mode()  # the buffer may have been made in that mode, on another thread
    def update(self, changed: list[Ints] | None) -> None:
        """Copy in the rows with these keys, or every row."""
        keys = None if changed is None else np.unique(np.concatenate(changed))
        for number, shard, start in self._shards:
            row_bytes = self._view.tables[number].data.row_bytes
            stored = self.buffer[start : start + shard.rows * row_bytes].view(shard.rows, row_bytes)
            first_key = self._view.layout.parts["first_key"][number] + shard.row_offset
            for rows in _chunks(keys, first_key, shard.rows, max(1, _CHUNK_BYTES // row_bytes)):
                places, data = send(
                    [rows, read_rows(self._view.layout, number, rows + shard.row_offset)], self._device
                )
                stored[places] = data
        if self.buffer.is_cuda:  # the next batch may come from a thread with another stream
            torch.cuda.current_stream(self._device).synchronize()

    @device_errors()
    def run(self, lookups: Lookups, bags: Bags) -> list[torch.Tensor]:
        """This GPU's part of each output. The host has checked the ids and found their rows."""
        jobs, rows, outputs = lookups.resolve(bags)
        places = resolve_offsets(self._view.layout, jobs, rows, self._origins)
        sent = send([jobs.view(np.int64), bags.offsets, bags.weights, places], self._device)
        out = self._pool(self.buffer, jobs, *sent, outputs[-1][0])
        return [
            out[start : start + count * width].view(count, width)
            for (start, count), width in zip(outputs, lookups.widths, strict=False)
        ]


def _chunks(keys: Ints | None, first_key: int, rows: int, size: int) -> Iterator[Ints]:
    """The rows of one shard that are among the sorted keys; all of them for None."""
    if keys is None:
        for start in range(0, rows, size):
            yield np.arange(start, min(rows, start + size))
    else:
        low, high = np.searchsorted(keys, [first_key, first_key + rows])
        for start in range(low, high, size):
            yield keys[start : min(high, start + size)] - first_key

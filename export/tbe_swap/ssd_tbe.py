"""What `swap_tbes` leaves in a model: FBGEMM's inference TBE's `forward`, on tierserve's SSD kernel."""

import os
import threading
from collections.abc import Sequence
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Tensor, nn

from tierserve.common.errors import ExportError, RequestError
from tierserve.tables.formats import Floats
from tierserve.tables.host import HostShards
from tierserve.tables.kernels.bags import NO_WEIGHTS, Bags
from tierserve.tables.lookup import Lookups
from tierserve.tables.spec import Lookup, Pooling
from tierserve.tables.store.view import View

# By the names in FBGEMM's enums.
OUTPUT_DTYPES = {"FP32": torch.float32, "FP16": torch.float16, "BF16": torch.bfloat16}
POOLINGS: dict[str, Pooling] = {"SUM": "sum", "MEAN": "mean", "NONE": "none"}
_FATAL, _WARNING, _IGNORE = range(3)  # the bounds check modes that act on a CPU


class SharedRows:
    """The files and the row cache that all of a model's swapped modules share. One lookup at a time."""

    def __init__(self, view: View, cache_bytes: int) -> None:
        self.view, self._cache_bytes = view, cache_bytes
        self._lock = threading.Lock()
        self._open()

    def _open(self) -> None:
        self._shards = HostShards(self.view, self._cache_bytes, torch.get_num_threads())
        self.view.files.preload()
        self._pid = os.getpid()

    def run(self, lookups: Lookups, bags: Bags) -> list[Floats]:
        with self._lock:
            if self._pid != os.getpid():  # a fork inherits neither the queue of reads nor the threads
                self._open()
            return self._shards.run(self.view, lookups, bags)


class SsdTbe(nn.Module):
    def __init__(self, tbe: Any, tables: Sequence[str], rows: SharedRows, output_dtype: torch.dtype) -> None:
        """`tables` are the names in `rows` of the TBE's tables. None of its weights are kept."""
        super().__init__()
        self.embedding_specs, self.feature_table_map = tbe.embedding_specs, tbe.feature_table_map
        self.pooling_mode, self.rows_per_table = tbe.pooling_mode, tbe.rows_per_table
        self.bounds_check_warning = tbe.bounds_check_warning
        mode = tbe.bounds_check_mode_int  # unchecked, a bad id makes FBGEMM fail or read another table
        self._bounds_mode = mode if mode in (_WARNING, _IGNORE) else _FATAL
        self._rows, self._output_dtype = rows, output_dtype
        self._pooling = POOLINGS[tbe.pooling_mode.name]
        read = [tables[number] for number in tbe.feature_table_map]
        self._plain, self._weighted = self._lookups(read, False), self._lookups(read, True)

    def _lookups(self, tables: list[str], weighted: bool) -> Lookups:
        lookups = []
        for name in tables:
            shards = self._rows.view.table(name).shards
            lookups.append(Lookup(name, name, self._pooling, weighted, shards=shards, kernel="ssd"))
        groups = [[lookup] for lookup in lookups] if self._pooling == "none" else [lookups]
        return Lookups(self._rows.view, groups, range(len(lookups)))

    def forward(self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None) -> Tensor:
        if not isinstance(indices, Tensor) or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            _refuse("traced")  # a trace would keep one batch's rows as a constant
        weights = None if self._pooling == "none" else per_sample_weights  # FBGEMM ignores them there
        bags = self._bags(indices.cpu(), offsets.to("cpu", indices.dtype), weights)
        outputs = self._rows.run(self._plain if weights is None else self._weighted, bags)
        out = outputs[0] if len(outputs) == 1 else np.concatenate(outputs)
        return _rounded(torch.from_numpy(out), self._output_dtype)

    def _bags(self, indices: Tensor, offsets: Tensor, weights: Tensor | None) -> Bags:
        features = len(self.feature_table_map)
        size, extra = divmod(offsets.numel() - 1, features)
        if indices.dim() != 1 or offsets.dim() != 1 or size < 0 or extra:
            raise RequestError(
                f"Give 1-D indices, and {features} * batch size + 1 offsets, not the shapes "
                f"{tuple(indices.shape)} and {tuple(offsets.shape)}."
            )
        if weights is not None and weights.shape != indices.shape:
            raise RequestError(
                f"Give a weight for each of {len(indices)} indices, not {tuple(weights.shape)}."
            )
        # The TBE's own check. It raises, or mends ids and offsets in place, and lets -1 by: a pruned row.
        torch.ops.fbgemm.bounds_check_indices(
            self.rows_per_table, indices, offsets, self._bounds_mode, self.bounds_check_warning
        )
        bounds = offsets.numpy().astype(np.int64)
        if self._pooling == "none" and bounds[0]:
            raise RequestError(f"The offsets of a sequence lookup must start at 0, not {bounds[0]}.")
        spans = np.array([(feature * size, size) for feature in range(features)], np.int64)
        floats = NO_WEIGHTS if weights is None else weights.detach().float().cpu().contiguous().numpy()
        return Bags(indices.numpy().astype(np.int64), floats, bounds, spans)

    def split_embedding_weights(self, split_scale_shifts: bool = True) -> NoReturn:
        _refuse("exported, or asked for its weights")

    def __deepcopy__(self, memo: object) -> Self:
        return self  # nothing in it can change

    def __getstate__(self) -> NoReturn:
        _refuse("pickled")

    def __prepare_scriptable__(self) -> NoReturn:
        _refuse("scripted")


def _rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.bfloat16:  # FBGEMM rounds a tie away from zero, and torch to even
        return ((values.view(torch.int32) + 0x8000) >> 16).to(torch.int16).view(dtype)
    return values.to(dtype)


def _refuse(action: str) -> NoReturn:
    raise ExportError(
        f"After swap_tbes a model runs in eager mode only, and can't be {action}. Use the unswapped model."
    )

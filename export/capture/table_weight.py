"""The stand-in for a table's weight. The modules around it, the user's or TorchRec's, run unchanged.

While a graph is recorded it emits the lookup op, so table weights never enter the graph. Otherwise it
runs torch's own embedding functions over just the rows that a batch needs: the reference.
"""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from tierserve.common.errors import ExportError
from tierserve.export.capture.lookup_op import LOOKUP
from tierserve.export.capture.table_source import TableSource
from tierserve.export.capture.tracing import Tracing
from tierserve.tables.formats import Floats, Ints

# For some distinct ids: their rows, and which of them are dropped from their bags.
RowsOf = Callable[[TableSource, Ints], tuple[Floats, np.typing.NDArray[np.bool_]]]


class LookupState:
    """What all of a model's stand-ins do at the moment."""

    def __init__(self) -> None:
        self.rows_of: RowsOf = made_up_rows
        self.tracing: Tracing | None = None
        self.offsets_seen: set[int] = set()  # storages of the offsets that bags were given


def made_up_rows(source: TableSource, ids: Ints) -> tuple[Floats, np.typing.NDArray[np.bool_]]:
    """Good enough to see how a model behaves, before any table has been read."""
    rows = np.sin((ids % 1009)[:, None] * 12.9898 + np.arange(source.dim) * 78.233) / 4
    return rows.astype(np.float32), np.zeros(len(ids), bool)


class TableWeight:
    """Not a tensor, so that any use other than a lookup is noticed."""

    requires_grad, is_cuda, is_meta, ndim, device = False, False, False, 2, torch.device("cpu")

    def __init__(self, source: TableSource, dtype: torch.dtype, stage: LookupState) -> None:
        self.source, self.dtype, self.shape = source, dtype, torch.Size((source.rows, source.dim))
        self._stage = stage
        self._matrix: torch.Tensor | None = None

    def size(self, axis: int | None = None) -> Any:
        return self.shape if axis is None else self.shape[axis]

    def dim(self) -> int:
        return 2

    def __len__(self) -> int:
        return self.source.rows

    def __getitem__(self, index: Any) -> torch.Tensor:
        """Indexing by ids is a lookup like any other."""
        if isinstance(index, torch.Tensor) and index.dtype in (torch.int32, torch.int64):
            return functional.embedding(index, self)  # type: ignore[arg-type]
        return self.as_matrix()[index]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (functional.embedding, functional.embedding_bag):
            call = inspect.signature(func).bind(*args, **(kwargs or {}))
            call.apply_defaults()
            weight = call.arguments.pop("weight")
            return weight._look_up(func, call.arguments.pop("input"), call.arguments).to(weight.dtype)
        args, kwargs = tree_map_only(cls, lambda weight: weight.as_matrix(), (args, kwargs or {}))
        return func(*args, **kwargs)

    def as_matrix(self) -> torch.Tensor:
        if self._matrix is None:
            if self._stage.tracing:
                raise ExportError(f"Table '{self.source.name}' is used as a matrix for some inputs only.")
            rows = self.source.take(np.arange(self.source.rows))
            self._matrix, self.source.used_as_matrix = torch.from_numpy(rows).to(self.dtype), True
        return self._matrix

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(name)
        if name.startswith("new_"):  # these read its dtype alone
            return getattr(torch.empty(0, dtype=self.dtype), name)
        return getattr(self.as_matrix(), name)

    def _look_up(self, func: Any, ids: torch.Tensor, options: dict[str, Any]) -> torch.Tensor:
        if ids.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"table '{self.source.name}' takes int32 or int64 ids, not {ids.dtype}")
        if options.get("padding_idx") is not None:
            options["padding_idx"] %= self.source.rows
        if self._stage.tracing is None:
            return self._reference(func, ids, options)
        if func is functional.embedding:
            return _renormed(self._emit(ids, None, None, "none", None), options)
        return self._emit_bags(ids, options, self._stage.tracing)

    def _reference(self, func: Any, ids: torch.Tensor, options: dict[str, Any]) -> torch.Tensor:
        if options.get("offsets") is not None:
            self._stage.offsets_seen.add(options["offsets"].untyped_storage().data_ptr())
            options["offsets"] = options["offsets"].long()
            if options["include_last_offset"] and options["offsets"][-1] != len(ids):
                raise ExportError(f"The bags of '{self.source.name}' don't end where its ids do.")
        distinct, places = np.unique(ids.numpy().astype(np.int64), return_inverse=True)
        places = places.reshape(ids.shape)
        rows, dropped = self._stage.rows_of(self.source, distinct)
        if func is functional.embedding_bag:  # a row of zeros is added, for the ids that are left out
            dropped = dropped | (distinct == options["padding_idx"])
            places, options["padding_idx"] = np.where(dropped[places], len(rows), places), len(rows)
            if options["per_sample_weights"] is not None:
                options["per_sample_weights"] = options["per_sample_weights"].float()
        else:
            options["padding_idx"] = None
        table = torch.from_numpy(np.vstack([rows, np.zeros((1, self.source.dim), np.float32)]))
        result: torch.Tensor = func(torch.from_numpy(places), table, **options)
        return result

    def _emit(
        self, ids: Any, lengths: Any, weights: Any, pooling: str, padding_id: int | None
    ) -> torch.Tensor:
        rows: torch.Tensor = LOOKUP(
            ids, lengths, weights, self.source.name, self.source.dim, pooling, padding_id
        )
        return rows

    def _emit_bags(self, ids: torch.Tensor, options: dict[str, Any], tracing: Tracing) -> torch.Tensor:
        lengths, weights = None, options["per_sample_weights"]
        if ids.dim() == 1:
            lengths = tracing.lengths_of(options["offsets"], ids, options["include_last_offset"])
        if options["mode"] != "max" and options["max_norm"] is None:
            weights = None if weights is None else weights.float()
            return self._emit(ids, lengths, weights, options["mode"], options["padding_idx"])
        # The kernels only sum rows as they are stored, so these two are pooled in the graph.
        flat = ids.reshape(-1)
        rows = _renormed(self._emit(flat, None, None, "none", None), options)
        rows = rows if weights is None else rows * weights.reshape(-1, 1)
        lengths = ids.new_full(ids.shape[:1], ids.shape[1]) if lengths is None else lengths
        bags, bag_of = lengths.shape[0], tracing.bag_numbers(lengths, flat.shape[0])
        if options["padding_idx"] is not None:
            bag_of = torch.where(flat == options["padding_idx"], bags, bag_of)  # to a spare bag
        how = {"max": "amax"}.get(options["mode"], options["mode"])
        pooled = rows.new_zeros(bags + 1, self.source.dim)
        return pooled.scatter_reduce(0, bag_of[:, None].expand_as(rows), rows, how, include_self=False)[:bags]


def _renormed(rows: torch.Tensor, options: dict[str, Any]) -> torch.Tensor:
    if options["max_norm"] is None:
        return rows
    norms = torch.linalg.vector_norm(rows, options["norm_type"], dim=-1, keepdim=True)
    return torch.where(norms > options["max_norm"], rows * (options["max_norm"] / (norms + 1e-7)), rows)


def _as_matrix(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(self.as_matrix(), name)(*others)


for _name in "matmul rmatmul add radd sub rsub mul rmul truediv pow neg".split():  # noqa: SIM905
    setattr(TableWeight, f"__{_name}__", _as_matrix(f"__{_name}__"))  # Python looks these up on the class

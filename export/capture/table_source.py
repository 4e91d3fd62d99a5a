"""A trained table's rows, wherever they are stored, read a chunk at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from tierserve.export.capture.id_maps import IdMap
from tierserve.export.checkpoints import StoredTensor
from tierserve.tables.formats import Bytes, Floats, Ints, RowFormat


@dataclass(eq=False)
class TableSource:
    name: str
    weight: str  # its key in the model's state dict
    stored: StoredTensor
    dim: int
    features: list[str] = field(default_factory=list)
    quantized: RowFormat | None = None  # if `stored` holds FBGEMM's rows rather than floats
    id_map: IdMap | None = None
    used_as_matrix: bool = False

    @property
    def rows(self) -> int:
        return self.stored.shape[0]

    @property
    def size(self) -> int:
        return self.rows * self.stored.shape[1] * self.stored.dtype.itemsize

    def chunks(self, max_rows: int) -> Iterator[Floats | Bytes]:
        """Floats; or, if it is quantized already, its rows' bytes."""
        return map(self._plain, self.stored.chunks(max_rows))

    def take(self, rows: Ints) -> Floats:
        taken = self._plain(self.stored.take(torch.from_numpy(rows)))
        return self.quantized.dequantize(taken, self.dim) if self.quantized else taken

    def _plain(self, rows: torch.Tensor):  # type: ignore[no-untyped-def]
        if self.quantized:
            return (
                rows[:, : self.quantized.row_bytes(self.dim)].contiguous().numpy()
            )  # without FBGEMM's padding
        return rows.float().numpy()

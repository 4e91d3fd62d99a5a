"""Row formats, byte for byte those of FBGEMM's inference TBE, without its padding."""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt

Floats = npt.NDArray[np.float32]
Bytes = npt.NDArray[np.uint8]
Ints = npt.NDArray[np.int64]

HEADER_BYTES = 4  # an integer row starts with its fp16 scale and fp16 bias


class UnfitRowError(ValueError):
    """A row that a format can't hold. Callers know its table and id, and say so."""

    def __init__(self, row: int, reason: str) -> None:
        super().__init__(reason)
        self.row = row


class RowFormat(NamedTuple):
    name: str
    bits: int

    def row_bytes(self, dim: int) -> int:
        return (HEADER_BYTES if self.bits <= 8 else 0) + (dim * self.bits + 7) // 8

    def quantize(self, values: Floats) -> Bytes:
        with np.errstate(all="ignore"):
            if self.bits > 8:
                floats = np.ascontiguousarray(values, dtype=f"float{self.bits}")
                self._check(values, floats)
                return floats.view(np.uint8)
            header = _scale_and_bias(values, self.bits)
            self._check(values, header)
        scale, bias = header[:, :1].astype(np.float32), header[:, 1:].astype(np.float32)
        codes = values - bias
        codes *= np.float32(1) / scale  # FBGEMM multiplies by the inverse; dividing changes codes
        np.clip(np.rint(codes, out=codes), 0, 2**self.bits - 1, out=codes)
        return np.hstack([header.view(np.uint8), _pack(codes.astype(np.uint8), self.bits)])

    def checked(self, rows: Bytes) -> Bytes:
        """Rows that were quantized elsewhere, unless one would give a value that is not finite."""
        floats = np.ascontiguousarray(rows if self.bits > 8 else rows[:, :HEADER_BYTES])
        if not (finite := np.isfinite(floats.view(f"float{max(16, self.bits)}"))).all():
            raise UnfitRowError(int(finite.all(axis=1).argmin()), "holds NaN or infinity")
        return rows

    def dequantize(self, rows: Bytes, dim: int) -> Floats:
        if self.bits > 8:
            return np.ascontiguousarray(rows).view(f"float{self.bits}").astype(np.float32)
        # Double precision rounds once, as the kernels' fused multiply-add does.
        header = np.ascontiguousarray(rows[:, :HEADER_BYTES]).view(np.float16).astype(np.float64)
        bit = np.arange(dim) * self.bits
        codes = (rows[:, HEADER_BYTES + bit // 8] >> (bit % 8).astype(np.uint8)) & (2**self.bits - 1)
        values: Floats = (codes * header[:, :1] + header[:, 1:]).astype(np.float32)
        return values

    def _check(self, values: Floats, stored: npt.NDArray[np.float16]) -> None:
        if np.isfinite(stored).all():
            return
        row = int(np.argmin(np.isfinite(stored).all(axis=1)))
        if not np.isfinite(values[row]).all():
            raise UnfitRowError(row, "holds NaN or infinity")
        largest = np.abs(values[row]).max()
        raise UnfitRowError(row, f"holds {largest:g}, too large for {self.name} (only fp32 tables hold it)")


FORMATS = {
    name: RowFormat(name, bits)
    for name, bits in [("fp32", 32), ("fp16", 16), ("int8", 8), ("int4", 4), ("int2", 2)]
}


def _scale_and_bias(values: Floats, bits: int) -> npt.NDArray[np.float16]:
    bias = values.min(axis=1).astype(np.float16)
    scale = ((values.max(axis=1) - bias.astype(np.float32)) / np.float32(2**bits - 1)).astype(np.float16)
    scale[scale == 0] = 1
    return np.stack([scale, bias], axis=1)


def _pack(codes: Bytes, bits: int) -> Bytes:
    """Several codes a byte, the first in the lowest bits."""
    per_byte = 8 // bits
    packed = codes[:, ::per_byte].copy()
    for place in range(1, per_byte):
        later = codes[:, place::per_byte]
        packed[:, : later.shape[1]] |= later << np.uint8(place * bits)
    return packed

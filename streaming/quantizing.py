"""Quantize rows before they are sent: int8 takes a quarter of the bytes, and spares the one writer."""

import contextlib
from collections.abc import Mapping

import numpy as np

from tierserve.streaming.collector import Upsert
from tierserve.tables.formats import FORMATS, UnfitRowError


def quantized(upserts: list[Upsert], dtypes: Mapping[str, str]) -> list[Upsert]:
    """Tables of one format and dim go together, since each NumPy call waits for the trainer's GIL."""
    result = [dict(upsert) for upsert in upserts]
    alike: dict[tuple[str, int], list[Upsert]] = {}
    for upsert in result:
        if (dtype := dtypes[upsert["table"]]) != "fp32":
            alike.setdefault((dtype, upsert["values"].shape[1]), []).append(upsert)
    for (dtype, _), group in alike.items():
        with contextlib.suppress(UnfitRowError):  # sent as floats, which the server refuses by table and id
            rows = FORMATS[dtype].quantize(np.concatenate([upsert["values"] for upsert in group]))
            for upsert in group:
                count = len(upsert["ids"])
                upsert["values"], upsert["dtype"], rows = rows[:count], dtype, rows[count:]
    return result

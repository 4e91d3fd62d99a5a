"""The options of `export()` and `reshard` that say where things lie."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from tierserve.export.options import PerTable

Size = str | int


class PlacementOptions(NamedTuple):
    """The options of `export()` that say where things lie. None leaves one open."""

    device: Any = None
    placement: PerTable[str] | None = None
    buckets: PerTable[int] | None = None
    cache: Size | None = None
    gpu_memory: Size | Mapping[str, Size] | None = None
    ram: Size | None = None
    workers: int | None = None
    sample: Any = None
    plan: str | os.PathLike[str] | None = None

"""The options of export and reshard that say where things lie."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from tierserve.export.options import PerTable

Size = str | int  # a number of bytes, or text such as '256MB'


class PlacementOptions(NamedTuple):
    """The options as the user gave them, not yet checked. None leaves an option open."""

    device: object = None  # where the dense part runs: text, or a torch.device
    placement: PerTable[str] | None = None  # a table's tiers, such as 'cpu=25%,ssd'
    buckets: PerTable[int] | None = None
    cache: Size | None = None  # each worker's SSD row cache
    gpu_memory: Size | Mapping[str, Size] | None = None  # the budget of one GPU, or of each by name
    ram: Size | None = None  # the budget of this host's RAM
    workers: int | None = None  # how many workers to plan for
    sample: object = None  # typical requests, in a form that `sample.as_requests` takes
    plan: str | os.PathLike[str] | None = None  # a plan file to follow

"""The flags that export and reshard share, and how their text becomes the options of `export()`."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from tierserve.common.errors import RequestError, shown

if TYPE_CHECKING:
    from tierserve.export.placement.sample import Requests
    from tierserve.serving.messages import Query

_SAMPLE_BATCH = 256


def per_table_flag(value: str, help: str) -> Any:
    return Option(metavar=f"[GLOB=]{value}", help=f"{help} Repeatable.")


Device = Annotated[str | None, Option(help="Where the dense part runs: cpu, cuda or cuda:N.")]
Placement = Annotated[list[str] | None, per_table_flag("TIERS", "Such as users=cuda=12.5%,cpu=25%,ssd.")]
Buckets = Annotated[list[str] | None, per_table_flag("N", "How many buckets a table has.")]
Format = Annotated[str | None, Option(help="The engine: auto, torch, torchscript, onnx or onnx-int8.")]
Cache = Annotated[str | None, Option(metavar="SIZE", help="Each worker's SSD row cache.")]
GpuMemory = Annotated[
    list[str] | None, Option(metavar="[cuda:N=]SIZE", help="Plan within this much of a GPU. Repeatable.")
]
Ram = Annotated[str | None, Option(metavar="SIZE", help="Plan within this much RAM.")]
Workers = Annotated[int | None, Option(help="The workers to plan for. Default: as `serve` would start here.")]
Sample = Annotated[
    Path | None, Option(metavar="FILE", help="Typical requests, in a file such as `predict` reads.")
]
PlanFile = Annotated[Path | None, Option(metavar="FILE", help="Follow this TOML plan. Other flags win.")]
SavePlan = Annotated[Path | None, Option(metavar="FILE", help="Save the placement as a TOML plan.")]


def placement_options(
    placement: list[str] | None, buckets: list[str] | None, gpu_memory: list[str] | None, sample: Path | None
) -> dict[str, Any]:
    return {
        # In cpu=25%,ssd the text before '=' is a tier, not a glob: a share follows it.
        "placement": per_table("--placement", placement, pair=r"([^=]*)=(?!\s*[\d.])(.*)"),
        "buckets": per_table("--buckets", buckets, whole_number),
        "gpu_memory": per_table("--gpu-memory", gpu_memory, default="cuda"),
        "sample": sample and _requests_in(sample),
    }


def per_table(
    flag: str,
    items: list[str] | None,
    parse: Callable[[str], Any] = str,
    pair: str = r"(.*)=(.*)",
    default: str = "*",
) -> dict[str, Any] | None:
    """GLOB=VALUE items as a mapping. A bare VALUE is for whatever no other item names."""
    named: dict[str, Any] = {}
    bare: dict[str, Any] = {}
    for item in items or ():
        match = re.fullmatch(pair, item)
        key, value = (match[1].strip(), match[2]) if match else (default, item)
        if key in named or key in bare:
            raise RequestError(f"{flag} is given twice for {shown(key)}. Give it once.")
        try:
            (named if match else bare)[key] = parse(value.strip())
        except ValueError:
            raise RequestError(f"{flag} {shown(item)}: {shown(value)} is not a whole number.") from None
    return named | bare or None


def whole_number(text: str) -> int:
    return int(re.sub(r",(?=\d{3}\b)", "", text))


def _requests_in(path: Path) -> "Requests":
    from tierserve.cli.files.examples import read_requests
    from tierserve.cli.files.kinds import kind_of

    kind_of(path)  # a wrong path is reported now, not after the tables are written

    def requests(description: dict[str, Any]) -> "Iterator[tuple[str, Query]]":
        batch = _SAMPLE_BATCH if description["merges_requests"] else 1
        for request in read_requests(path, description["inputs"], None, batch):
            yield f"{path}, {request.place}", request.query

    return requests

"""The op that stands for one feature's lookup in a captured graph. It is recorded, never run."""

import torch

_library = torch.library.Library("tierserve", "DEF")
_library.define(
    "lookup(Tensor ids, Tensor? lengths, Tensor? weights, str table, int dim, str pooling, int? padding_id)"
    " -> Tensor"
)


@torch.library.register_fake("tierserve::lookup", lib=_library)  # type: ignore[untyped-decorator]
def _shape(
    ids: torch.Tensor,
    lengths: torch.Tensor | None,
    weights: torch.Tensor | None,
    table: str,
    dim: int,
    pooling: str,
    padding_id: int | None,
) -> torch.Tensor:
    rows = ids.shape if pooling == "none" else (ids if lengths is None else lengths).shape[:1]
    return ids.new_empty((*rows, dim), dtype=torch.float32)


LOOKUP = torch.ops.tierserve.lookup.default

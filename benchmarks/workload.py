"""dlrm-26: TorchRec's DLRM with 26 tables of 200,000 rows and dim 64, and its batches."""

import contextlib
import copy
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.fx import Tracer
from torchrec.inference.modules import quantize_inference_model
from torchrec.models.dlrm import DLRM

from tierserve.export import export

NAMES = [f"t{number}" for number in range(26)]
ROWS, DIM, DENSE = 200_000, 64, 13
TORCH_DTYPES = {"int8": torch.qint8, "int4": torch.quint4x2, "fp16": torch.float16}
Batch = tuple[torch.Tensor, KeyedJaggedTensor]


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """Under build/, since /tmp may be in memory."""
    Path("build/bench").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir="build/bench") as folder:
        yield Path(folder).absolute()


def dlrm(rows: int = ROWS, device: str = "cpu") -> DLRM:
    torch.manual_seed(0)
    configs = [
        EmbeddingBagConfig(rows, DIM, name, feature_names=[name], weight_init_min=-0.3, weight_init_max=0.3)
        for name in NAMES
    ]
    return DLRM(
        EmbeddingBagCollection(configs, device=torch.device(device)), DENSE, [512, 256, DIM], [512, 256, 1]
    )


def exported(model: DLRM, folder: Path, **options: Any) -> Path:
    export(model, batch(4, np.random.default_rng(0)), folder, **options)
    return folder


def batch(size: int, rng: np.random.Generator, bag: int = 1, ids: Any = None) -> Batch:
    """Uniform ids, unless `ids` gives them for each table."""
    ids = rng.integers(ROWS, size=(len(NAMES), size * bag)) if ids is None else ids
    lengths = torch.full((len(NAMES) * size,), bag, dtype=torch.int32)
    dense = torch.from_numpy(rng.random((size, DENSE), np.float32))
    return dense, KeyedJaggedTensor(NAMES, torch.from_numpy(ids).flatten(), lengths=lengths)


def batches(size: int, bag: int = 1) -> list[Batch]:
    """Enough that their rows don't fit in the processor's cache, or 4,000 small ones."""
    rng = np.random.default_rng(size + bag)
    return [batch(size, rng, bag) for _ in range(min(4000, 1_500_000 // (26 * size * bag)))]


def as_inputs(arguments: Batch) -> dict[str, Any]:
    return {"dense_features": arguments[0], "sparse_features": arguments[1]}


class Zipf:
    """Ids by Zipf's law over a finite table, with the busy ones scattered."""

    def __init__(self, rows: int, rng: np.random.Generator, exponent: float = 1.05) -> None:
        weights = np.arange(1, rows + 1) ** -exponent
        self.cumulative, self._ids, self._rng = weights.cumsum() / weights.sum(), rng.permutation(rows), rng

    def draw(self, *shape: int) -> Any:
        return self._ids[np.searchsorted(self.cumulative, self._rng.random(shape))]


def quantized(model: DLRM, dtype: str = "int8") -> Any:
    with warnings.catch_warnings(action="ignore"):
        return quantize_inference_model(copy.deepcopy(model).eval(), quantization_dtype=TORCH_DTYPES[dtype])


def scripted(model: DLRM) -> Any:
    """TorchRec's fastest form on a CPU: quantized, traced with the TBE as a leaf, and scripted."""
    peer = quantized(model)
    peer(*batch(4, np.random.default_rng(0)))
    graph = Tracer(leaf_modules=["IntNBitTableBatchedEmbeddingBagsCodegen"]).trace(peer)
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.script(torch.fx.GraphModule(peer, graph))


class OneTable(torch.nn.Module):
    """A model that is nothing but a lookup."""

    def __init__(self, rows: int, dim: int) -> None:
        super().__init__()
        self.table = torch.nn.Embedding(rows, dim, device="meta")

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.table(ids)


def one_table(rows: int, dim: int, folder: Path, **options: Any) -> torch.Tensor:
    """Export a table of any size, and return its weights: each row is a window on one random vector."""
    weight = torch.randn(rows + dim, generator=torch.Generator().manual_seed(0)).as_strided(
        (rows, dim), (1, 1)
    )
    export(OneTable(rows, dim), (torch.arange(3),), folder, {"table.weight": weight}, **options)
    return weight

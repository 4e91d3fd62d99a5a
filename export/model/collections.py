"""TorchRec's collections whose state is more than float tables: quantized and managed-collision ones.

Each is replaced by a plain one, and TorchRec is never imported: a model that uses it has loaded it.
"""

import dataclasses
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from tierserve.export.model.tracing import keyed
from tierserve.tables.errors import ExportError
from tierserve.tables.formats import FORMATS, RowFormat


def is_a(module: nn.Module, home: str, *names: str) -> bool:
    loaded = sys.modules.get(f"torchrec.{home}")
    return loaded is not None and isinstance(module, tuple(getattr(loaded, name) for name in names))


def is_quantized(module: nn.Module) -> bool:
    return is_a(module, "quant.embedding_modules", "EmbeddingBagCollection", "EmbeddingCollection")


def is_managed(module: nn.Module) -> bool:
    return is_a(module, "modules.mc_embedding_modules", "BaseManagedCollisionEmbeddingCollection")


def tables_of(module: nn.Module) -> Iterator[tuple[Any, str]]:
    """If this is a TorchRec collection: each table's config, and its module's path within it."""
    for configs, holder in (("embedding_bag_configs", "embedding_bags"), ("embedding_configs", "embeddings")):
        if hasattr(module, configs) and isinstance(getattr(module, holder, None), nn.ModuleDict):
            yield from ((config, f"{holder}.{config.name}") for config in getattr(module, configs)())


class QuantizedRows(NamedTuple):
    format: RowFormat
    rows: torch.Tensor  # uint8, as the TBE holds them


def quantized_rows(module: Any) -> dict[str, QuantizedRows]:
    """By table name."""
    found = {}
    for tbe in module._emb_modules:
        weights = tbe.split_embedding_weights(split_scale_shifts=False)
        for (name, _, _, kind, _), (rows, _) in zip(tbe.embedding_specs, weights, strict=True):
            if kind.value not in FORMATS:
                raise ExportError(
                    f"Table '{name}' is quantized to {kind.value}. Use one of {', '.join(FORMATS)}."
                )
            found[name] = QuantizedRows(FORMATS[kind.value], rows)
    return found


def unquantized(module: Any) -> nn.Module:
    """A float collection on `meta` that gives the same keys in the same order."""
    import torchrec

    def as_float(config: Any) -> Any:
        return dataclasses.replace(config, data_type=torchrec.DataType.FP32)

    meta = torch.device("meta")
    plain: nn.Module
    if hasattr(module, "embedding_bag_configs"):
        configs = [as_float(config) for group in module._key_to_tables.values() for config in group]
        plain = torchrec.EmbeddingBagCollection(configs, module.is_weighted(), meta)
    else:
        plain = torchrec.EmbeddingCollection(
            [*map(as_float, module.embedding_configs())], meta, module.need_indices()
        )
    if module.output_dtype() != torch.float32:
        raise ExportError(
            f"This model was quantized with output_dtype={module.output_dtype()}. Use torch.float32."
        )
    return plain


class RawIds(nn.Module):
    """In place of a ManagedCollisionCollection: ids go on as they are, to key-value tables."""

    def __init__(self, collection: Any) -> None:
        super().__init__()
        self._modules_by_feature = {
            feature: collection._managed_collision_modules[table]
            for feature, table in collection._feature_to_table.items()
        }

    def forward(self, features: Any, mutate_miss_lengths: bool = True) -> Any:
        given = features.to_dict()
        hashed = [
            module.preprocess({name: given[name]})[name] for name, module in self._modules_by_feature.items()
        ]
        return keyed(sys.modules["torchrec.sparse.jagged_tensor"], list(self._modules_by_feature), hashed)

    def evict(self) -> dict[str, None]:
        return {}

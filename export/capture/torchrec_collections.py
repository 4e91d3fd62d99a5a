"""TorchRec's collections and their tables. A quantized one is replaced by a plain one.

TorchRec is never imported: a model that uses it has loaded it.
"""

import dataclasses
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from tierserve.common.errors import ExportError
from tierserve.tables.formats import FORMATS, RowFormat

MANAGER = "_managed_collision_collection"
_BEFORE_LOOKUP = ("feature_processor", MANAGER)  # what a quantized collection may put its features through


def is_a(module: nn.Module, home: str, *names: str) -> bool:
    loaded = sys.modules.get(f"torchrec.{home}")
    return loaded is not None and isinstance(module, tuple(getattr(loaded, name) for name in names))


def is_quantized(module: nn.Module) -> bool:
    return is_a(module, "quant.embedding_modules", "EmbeddingBagCollection", "EmbeddingCollection")


def is_managed(module: nn.Module) -> bool:
    return MANAGER in module._modules


def parts_of(module: nn.Module) -> dict[str, nn.Module]:
    """Its children, less those that only hold a quantized collection's rows."""
    parts = {name: child for name, child in module._modules.items() if child is not None}
    return {name: parts[name] for name in _BEFORE_LOOKUP if name in parts} if is_quantized(module) else parts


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


def unquantized(module: Any, copied: Callable[[nn.Module], nn.Module]) -> nn.Module:
    """A float collection on `meta` that gives the same keys in the same order, with copies of its parts."""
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
    for name, part in parts_of(module).items():
        plain.add_module(name, copied(part))
        plain.register_forward_pre_hook(partial(_through, name), with_kwargs=True)
    if is_managed(module):
        plain.register_forward_hook(lambda _module, _inputs, rows: (rows, None))
    return plain


def _through(part: str, collection: nn.Module, args: Any, kwargs: Any) -> Any:
    return (collection.get_submodule(part)(*args, **kwargs),), {}

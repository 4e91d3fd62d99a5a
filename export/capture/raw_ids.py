"""Managed-collision collections in the model's copy: raw ids go straight to key-value tables.

Slots are the server's business, so whatever would show one to the model is refused.
"""

import sys
from collections.abc import Mapping
from typing import Any, NoReturn

from torch import nn

from tierserve.common.errors import ExportError
from tierserve.export.capture.id_maps import IdMap, id_map
from tierserve.export.capture.torchrec_collections import MANAGER, is_a, is_managed, tables_of
from tierserve.export.capture.tracing import keyed
from tierserve.export.checkpoints import StoredTensor


def id_maps(model: nn.Module, stored: Mapping[str, StoredTensor]) -> dict[str, IdMap]:
    """By the state-dict name of each managed table's weight."""
    maps, used = {}, set()
    for path, module in model.named_modules():
        if not is_managed(module):
            continue
        path = f"{path}." if path else ""
        inner = getattr(module, "_embedding_module", module)  # a quantized one holds its tables itself
        for config, holder in tables_of(inner):
            name = f"{path}{MANAGER}._managed_collision_modules.{config.name}"
            state = {key[len(name) + 1 :]: stored[key] for key in stored if key.startswith(f"{name}.")}
            weight = f"{path}{'' if inner is module else '_embedding_module.'}{holder}.weight"
            maps[weight] = id_map(model.get_submodule(name), state)
            used.add(model.get_submodule(name))
    for path, module in model.named_modules():
        if is_a(module, "modules.mc_modules", "ManagedCollisionModule") and module not in used:
            raise ExportError(
                f"'{path}' remaps ids, but for no table that can be told. Put it and its tables in a "
                "ManagedCollisionEmbeddingBagCollection or a ManagedCollisionEmbeddingCollection."
            )
    return maps


class RawIds(nn.Module):
    """In place of a ManagedCollisionCollection. Only its input_hash_func stays in the graph."""

    def __init__(self, manager: Any) -> None:
        super().__init__()
        self._preprocess = {
            feature: manager._managed_collision_modules[table].preprocess
            for feature, table in manager._feature_to_table.items()
        }

    def forward(self, features: Any, mutate_miss_lengths: bool = True) -> Any:
        given = features.to_dict()
        hashed = [preprocess({name: given[name]})[name] for name, preprocess in self._preprocess.items()]
        return keyed(sys.modules["torchrec.sparse.jagged_tensor"], list(self._preprocess), hashed)

    def evict(self) -> dict[str, None]:
        return {}


class _SlotsError(ExportError, AttributeError):
    """An AttributeError too, so that `hasattr` finds no tensor in slots that the model only returns."""


class _Slots:
    def __getattr__(self, name: str) -> NoReturn:
        _refuse()

    def __getitem__(self, key: str) -> NoReturn:
        _refuse()


def _refuse(*_: object, **__: object) -> NoReturn:
    raise _SlotsError(
        "It reads a managed-collision table's slots (remapped features, need_indices or a mask of hits), "
        "which only the server knows. Use the raw ids, or their lengths."
    )


def hide_slots(module: Any) -> None:
    """Else the model's copy would take raw ids for slots, and no verification could tell."""
    module.register_forward_hook(_without_slots)
    module.lookup_remapped_lengths_mask = module.lookup_remapped_lengths_mask_and_runtime_meta = _refuse


def _without_slots(module: nn.Module, inputs: Any, outputs: Any) -> Any:
    embeddings, remapped = outputs
    for jagged in embeddings.values() if isinstance(embeddings, dict) else ():
        if jagged.weights_or_none() is not None:  # need_indices put them there
            jagged.weights = _refuse
            jagged._weights = _Slots()
    return embeddings, None if remapped is None else _Slots()

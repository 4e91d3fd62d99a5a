"""The part of a swap that changes the model: each TBE becomes an SsdTbe, and its weights are freed."""

import contextlib
import ctypes
import gc
import logging
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from tierserve.export.tbe_swap.ssd_tbe import SsdTbe
from tierserve.export.tbe_swap.tbes import Tbe, tables_of

log = logging.getLogger("tierserve")


def replace_tbes(
    modules: Iterable[nn.Module], replacements: Mapping[Tbe, SsdTbe], table_names: Mapping[Tbe, list[str]]
) -> None:
    """Turn each TBE into its replacement, and take its weights out of all the model's `modules`."""
    storages = {}  # by the name of each TBE's first table
    addresses = set()
    for tbe in replacements:
        first_table = table_names[tbe][0]
        storages[first_table] = weakref.ref(tbe.weights_host.untyped_storage())
        addresses.add(tbe.weights_host.untyped_storage().data_ptr())

    for module in modules:
        _drop_views(module, addresses)
        _drop_copies(module, replacements)
    for tbe, replacement in replacements.items():
        _become(tbe, replacement)

    _return_freed_memory()
    still_held = [table for table, storage in storages.items() if storage() is not None]
    if still_held:
        log.warning(
            "The former weights of table '%s' stay in memory while something else refers to them, "
            "such as an earlier state_dict().",
            still_held[0],
        )


def _drop_views(module: nn.Module, addresses: set[int]) -> None:
    """TorchRec's collections hold views of their TBEs' weights as buffers. Delete those."""
    for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
        tensor = getattr(buffer, "elem", buffer)  # Views of int4 and int2 rows are wrapped.
        if tensor.layout == torch.strided and tensor.untyped_storage().data_ptr() in addresses:
            delattr(module, name)


def _drop_copies(module: Any, replacements: Mapping[Tbe, SsdTbe]) -> None:
    """TorchRec's collections also keep the quantized rows that they built their TBEs from. Delete those."""
    copies = getattr(module, "_table_name_to_quantized_weights", None)
    if not copies:
        return
    swapped_tables: set[str] = set()
    for tbe in module._emb_modules:
        if tbe in replacements:
            swapped_tables.update(table.name for table in tables_of(tbe))
    kept = {name: rows for name, rows in copies.items() if name not in swapped_tables}
    module._table_name_to_quantized_weights = kept


def _become(tbe: Tbe, replacement: SsdTbe) -> None:
    """Change the object itself, so that whatever refers to it follows: lists, FX graphs, hooks."""
    forward_hooks = {name: value for name, value in vars(tbe).items() if name.startswith("_forward_")}
    attributes = {**vars(replacement), **forward_hooks, "training": tbe.training}
    tbe.__class__ = SsdTbe
    tbe.__dict__ = attributes


def _return_freed_memory() -> None:
    gc.collect()
    # glibc keeps freed blocks of up to 32 MB unless it is asked. Other C libraries lack this function.
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)

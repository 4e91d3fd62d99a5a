"""`swap_tbes`: make a quantized TorchRec model read its tables from SSD, in place.

All that can fail comes first, so a model is either swapped or untouched. FBGEMM is never imported:
a model that uses it has loaded it.
"""

import contextlib
import ctypes
import gc
import logging
import os
import sys
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tierserve.common.errors import ExportError, FolderError
from tierserve.common.sizes import parse_size
from tierserve.export.capture.table_source import TableSource
from tierserve.export.checkpoints import in_memory
from tierserve.export.options import by_table
from tierserve.export.passes.quantize import write_rows
from tierserve.export.tbe_swap.ssd_tbe import OUTPUT_DTYPES, SharedRows, SsdTbe
from tierserve.tables.formats import FORMATS, HEADER_BYTES
from tierserve.tables.spec import Shard, Table
from tierserve.tables.store.blobs import Blobs
from tierserve.tables.store.files import open_files
from tierserve.tables.store.view import view_of

log = logging.getLogger("tierserve")
_FBGEMM = "fbgemm_gpu.split_table_batched_embeddings_ops_inference"
_TBE = "IntNBitTableBatchedEmbeddingBagsCodegen"
Tbe = Any


def swap_tbes(
    model: nn.Module,
    folder: str | os.PathLike[str],
    tables: str | Sequence[str] | None = None,
    cache: str | int = "256MB",
) -> None:
    """Write the tables to `folder`, read them from there from now on, and free their memory.

    `tables` are names or globs; the default is all. `cache` is the size of the model's one row cache.
    docs/swap.md says what is honoured and what is refused.
    """
    cache_bytes = parse_size(cache)
    modules = _modules(model)
    names = _table_names(modules)
    globs = ["*"] if tables is None else [tables] if isinstance(tables, str) else tables
    chosen = by_table("tables", dict.fromkeys(globs, True), [n for each in names.values() for n in each])
    names = {tbe: each for tbe, each in names.items() if any(chosen[name] for name in each)}
    if not names:
        raise ExportError("`tables` is empty. Name some tables, or leave it out to swap them all.")
    for tbe, each in names.items():
        if option := next(_unsupported(tbe), None):
            raise ExportError(
                f"The TBE of table '{each[0]}' can't be swapped: {option}. Nothing was changed."
            )

    with _files_in(Path(folder).expanduser().absolute()) as files:
        written = tuple(table for tbe, each in names.items() for table in _write(tbe, each, chosen, files))
        rows = SharedRows(view_of(written, open_files(written, files)), cache_bytes)
        swapped = {tbe: _checked(tbe, each, rows) for tbe, each in names.items()}

    storages = {names[tbe][0]: weakref.ref(tbe.weights_host.untyped_storage()) for tbe in swapped}
    for module in modules:
        _drop_weights(module, swapped)
    for tbe, new in swapped.items():
        _become(tbe, new)
    _release(storages)


def _modules(model: nn.Module) -> dict[nn.Module, str]:
    """Each module and its path. TorchRec keeps TBEs in a plain list: those get their holder's path."""
    if not isinstance(model, nn.Module):
        raise ExportError(f"swap_tbes takes a torch.nn.Module, not a {type(model).__name__}.")
    found: dict[nn.Module, str] = {}

    def visit(module: nn.Module, path: str) -> None:
        if module in found:
            return
        found[module] = path
        for name, value in vars(module).items():
            items = value.values() if isinstance(value, dict) else value
            if name != "_modules" and isinstance(value, list | tuple | dict):
                for item in items:
                    if isinstance(item, nn.Module):
                        visit(item, path)
        for name, child in module.named_children():
            visit(child, f"{path}.{name}".lstrip("."))

    visit(model, "")
    return found


def _table_names(modules: dict[nn.Module, str]) -> dict[Tbe, list[str]]:
    """The path goes in front where two names collide, and a number behind where they still do."""
    kind = getattr(sys.modules.get(_FBGEMM), _TBE, ())
    tbes: list[Tbe] = [module for module in modules if isinstance(module, kind)]
    if not tbes:
        raise ExportError(
            f"This model has no {_TBE}. Give one that is quantized, as by "
            "torchrec.inference.modules.quantize_inference_model, and not yet scripted or swapped."
        )
    places = [(modules[tbe], spec[0]) for tbe in tbes for spec in tbe.embedding_specs]
    plain = Counter(name for _, name in places)
    full = [name if name and plain[name] == 1 else f"{path}.{name}".strip(".") for path, name in places]
    counts = Counter(full)
    unique = (name if name and counts[name] == 1 else f"{name}#{n}" for n, name in enumerate(full))
    return {tbe: [next(unique) for _ in tbe.embedding_specs] for tbe in tbes}


def _output_type(tbe: Tbe) -> str:
    name: str = sys.modules[_FBGEMM].SparseType.from_int(tbe.output_dtype).name
    return name


def _unsupported(tbe: Tbe) -> Iterator[str]:
    if type(tbe).__name__ != _TBE:
        yield f"it is a {type(tbe).__name__}, and only a plain {_TBE} is supported"
    if tbe.current_device.type != "cpu":
        yield f"its device is {tbe.current_device}; quantize the model on the CPU"
    if not tbe.weight_initialized:
        yield "its weights aren't initialized; load them first"
    for name, rows, _, kind, _ in tbe.embedding_specs:
        if kind.value not in FORMATS:
            yield f"'{name}' is stored as {kind.name}; use one of {', '.join(FORMATS)}"
        if rows == 0:
            yield f"'{name}' has no rows"
    if _output_type(tbe) not in OUTPUT_DTYPES:
        yield f"its output_dtype is {_output_type(tbe)}; use one of {', '.join(OUTPUT_DTYPES)}"
    remappings = tbe.index_remappings_array.numel() + tbe.index_remapping_hash_table.numel()
    if remappings or tbe.index_remapping_hash_table_cpu is not None:
        yield "it has an index_remapping; remap pruned ids before the lookup"
    if tbe.reverse_qparam:
        yield "it has reverse_qparam; keep each row's scale and bias at its start"
    if tbe.scale_bias_size_in_bytes != HEADER_BYTES:
        yield f"its scale_bias_size_in_bytes is {tbe.scale_bias_size_in_bytes}; use {HEADER_BYTES}"


@contextlib.contextmanager
def _files_in(folder: Path) -> Iterator[Blobs]:
    """A failure takes the new files away again."""
    before = set(folder.glob("*.rows"))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield Blobs(folder)
    except BaseException as error:
        for path in set(folder.glob("*.rows")) - before:
            path.unlink(missing_ok=True)
        if isinstance(error, OSError):
            raise FolderError(
                f"Can't write the tables to {folder}: {error.strerror}. Choose another folder."
            ) from error
        raise


def _write(tbe: Tbe, names: list[str], chosen: dict[str, Any], files: Blobs) -> Iterator[Table]:
    """A TBE's tables share one allocation, so those that weren't chosen move too: to a mapping in RAM."""
    weights = tbe.split_embedding_weights(split_scale_shifts=False)
    for name, (_, rows, dim, kind, _), (stored, _) in zip(names, tbe.embedding_specs, weights, strict=True):
        form = FORMATS[kind.value]
        source = TableSource(name, "in its TBE", in_memory(name, stored), dim, quantized=form)
        data, _ = write_rows(source, form, rows, 1, files, lambda _: None)
        shard = Shard("ssd" if chosen[name] else "cpu", 0, rows, 0, 1)
        # After the TBE's bounds check, the one id without a row is -1, which adds zeros.
        yield Table(name, name, (), dim, form.name, rows, data, (shard,), missing="zeros")


def _checked(tbe: Tbe, names: list[str], rows: SharedRows) -> SsdTbe:
    """The new module, once it gives the TBE's first and last rows. This also compiles its kernels."""
    new = SsdTbe(tbe, names, rows, OUTPUT_DTYPES[_output_type(tbe)])
    ids = torch.stack([torch.zeros_like(tbe.rows_per_table), tbe.rows_per_table - 1], 1).flatten()
    offsets = torch.arange(len(ids) + 1)
    ours, theirs = new(ids, offsets), tbe.forward(ids, offsets)
    if ours.shape != theirs.shape or not torch.allclose(ours, theirs, rtol=1e-2, atol=1e-5):
        raise ExportError(
            f"The TBE of table '{names[0]}' gives other rows than its weights hold in FBGEMM 1.8's layout, "
            "so it can't be swapped. Nothing was changed."
        )
    return new


def _drop_weights(module: Any, swapped: dict[Tbe, SsdTbe]) -> None:
    """TorchRec's collections hold views of their TBEs' weights as buffers, and a second copy besides."""
    addresses = {tbe.weights_host.untyped_storage().data_ptr() for tbe in swapped}
    for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
        plain = getattr(buffer, "elem", buffer)  # int4 and int2 views are wrapped
        if plain.layout == torch.strided and plain.untyped_storage().data_ptr() in addresses:
            delattr(module, name)
    if copies := getattr(module, "_table_name_to_quantized_weights", None):
        gone = {spec[0] for tbe in module._emb_modules if tbe in swapped for spec in tbe.embedding_specs}
        module._table_name_to_quantized_weights = {n: rows for n, rows in copies.items() if n not in gone}


def _become(tbe: Tbe, new: SsdTbe) -> None:
    """Change the object itself, so that whatever refers to it follows: lists, FX graphs, hooks."""
    hooks = {name: value for name, value in vars(tbe).items() if name.startswith("_forward_")}
    tbe.__class__, tbe.__dict__ = SsdTbe, {**vars(new), **hooks, "training": tbe.training}


def _release(storages: dict[str, weakref.ref[Any]]) -> None:
    gc.collect()
    with contextlib.suppress(AttributeError):  # glibc keeps freed blocks of up to 32 MB unless asked
        ctypes.CDLL(None).malloc_trim(0)
    if held := [name for name, storage in storages.items() if storage() is not None]:
        log.warning(
            "The former weights of table '%s' stay in memory while something else refers to them, "
            "such as an earlier state_dict().",
            held[0],
        )

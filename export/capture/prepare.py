"""A copy of the user's model, in eval mode on the CPU, with trained dense weights and no tables."""

import copy
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from tierserve.common.errors import ExportError
from tierserve.export.capture import raw_ids, torchrec_collections
from tierserve.export.capture.table_source import TableSource
from tierserve.export.capture.table_weight import LookupState, TableWeight
from tierserve.export.checkpoints import StoredTensor, in_memory

# From the names and shapes wanted, the groups of tied names and the buffers' names, to stored tensors.
OpenCheckpoint = Callable[..., dict[str, StoredTensor]]


class Prepared(NamedTuple):
    model: nn.Module
    sources: dict[str, TableSource]
    lookups: LookupState


def prepare(model: nn.Module, open_checkpoint: OpenCheckpoint | None) -> Prepared:
    """The user's object is left as it was, and no table is copied or loaded."""
    while isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel) or _is_compiled(model):
        model = next(model.children())
    _check_exportable(model)
    own = dict(_state(model, ""))
    stored = _stored(model, own, open_checkpoint)
    stage = LookupState()
    memo: dict[int, Any] = {}  # deepcopy takes whatever is in the memo in place of the original
    sources = _find_tables(model, stored)
    for source, parameter in sources:
        if parameter is not None:
            memo[id(parameter)] = TableWeight(source, parameter.dtype, stage)
    for manager in (
        getattr(m, torchrec_collections.MANAGER)
        for m in model.modules()
        if torchrec_collections.is_managed(m)
    ):
        memo[id(manager)] = raw_ids.RawIds(manager)
    for name, tensor in _dense_tensors(model, "", memo):
        memo[id(tensor)] = _trained(name, tensor, stored.get(name))
    for path, module in model.named_modules():
        if torchrec_collections.is_quantized(module):
            memo[id(module)] = plain = torchrec_collections.unquantized(
                module, lambda part: _copy(part, memo)
            )
            for _, holder in torchrec_collections.tables_of(plain):
                source = next(s for s, _ in sources if s.weight == _join(path, holder, "weight"))
                table: Any = plain.get_submodule(holder)
                table._parameters["weight"] = TableWeight(source, torch.float32, stage)
    return Prepared(_copy(model, memo), {source.name: source for source, _ in sources}, stage)


def _join(*parts: str) -> str:
    return ".".join(filter(None, parts))


def _is_compiled(model: Any) -> bool:
    return "_orig_mod" in getattr(model, "_modules", ())


def _check_exportable(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise ExportError(f"The model is a {type(model).__name__}, not a torch.nn.Module.")
    for path, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule) or torchrec_collections.is_a(
            module, "distributed.types", "ShardedModule"
        ):
            raise ExportError(
                f"'{path or 'model'}' is sharded or scripted. Build the plain model (its tables may be on "
                "the meta device), and give the trained weights as `checkpoint`."
            )


def _state(module: nn.Module, path: str) -> Iterator[tuple[str, torch.Tensor]]:
    """The state dict, with a quantized collection's tables as the bytes that its TBEs hold."""
    if torchrec_collections.is_quantized(module):
        rows = torchrec_collections.quantized_rows(module)
        yield from (
            (_join(path, holder, "weight"), rows[c.name].rows)
            for c, holder in torchrec_collections.tables_of(module)
        )
    for name, tensor in (module._parameters | module._buffers).items():
        if tensor is not None and name not in module._non_persistent_buffers_set:
            yield _join(path, name), tensor
    for name, child in torchrec_collections.parts_of(module).items():
        yield from _state(child, _join(path, name))


def _stored(
    model: nn.Module, own: dict[str, torch.Tensor], open_checkpoint: OpenCheckpoint | None
) -> dict[str, StoredTensor]:
    if open_checkpoint is None:
        if empty := [name for name, tensor in own.items() if tensor.is_meta]:
            raise ExportError(f"{empty[0]} is on the meta device, so it has no values. Give a checkpoint.")
        return {name: in_memory(name, tensor) for name, tensor in own.items()}
    names_of = defaultdict(list)
    for name, tensor in own.items():
        names_of[id(tensor)].append(name)
    return open_checkpoint(
        {name: tuple(tensor.shape) for name, tensor in own.items()},
        tied=[names for names in names_of.values() if len(names) > 1],
        buffers=[name for name, tensor in own.items() if not isinstance(tensor, nn.Parameter)],
    )


def _find_tables(
    model: nn.Module, stored: Mapping[str, StoredTensor]
) -> list[tuple[TableSource, torch.Tensor | None]]:
    """Each table, and its parameter if it is not quantized. Modules that share a weight share a table."""
    found: dict[Any, tuple[TableSource, torch.Tensor | None]] = {}
    homes = {}
    for path, module in model.named_modules():
        rows = (
            torchrec_collections.quantized_rows(module) if torchrec_collections.is_quantized(module) else None
        )
        for config, holder in torchrec_collections.tables_of(module):
            weight = _join(path, holder, "weight")
            parameter = None if rows else module.get_parameter(f"{holder}.weight")
            source = TableSource(config.name, weight, stored[weight], config.embedding_dim)
            source = found.setdefault(weight if rows else id(parameter), (source, parameter))[0]
            source.features += config.feature_names
            source.quantized, homes[source] = rows[config.name].format if rows else None, path
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and (weight := _join(path, "weight")) in stored:
            name = path.replace("._orig_mod", "") or "weight"  # torch.compile's wrapper is no part of a name
            source = TableSource(name, weight, stored[weight], module.embedding_dim)
            found.setdefault(id(module.weight), (source, module.weight))
    tables = list(found.values())
    id_maps = raw_ids.id_maps(model, stored)
    for source, _ in tables:
        source.id_map = id_maps.get(source.weight)
    uses = Counter(source.name for source, _ in tables)
    for source, path in homes.items():
        source.name = source.name if uses[source.name] == 1 else _join(path, source.name)
    return tables


def _dense_tensors(
    module: nn.Module, path: str, replaced: dict[int, Any]
) -> Iterator[tuple[str, torch.Tensor]]:
    if id(module) in replaced:
        return
    for name, tensor in (module._parameters | module._buffers | vars(module)).items():
        if isinstance(tensor, torch.Tensor) and id(tensor) not in replaced:
            yield _join(path, name), tensor
    for name, child in torchrec_collections.parts_of(module).items():
        yield from _dense_tensors(child, _join(path, name), replaced)


def _trained(name: str, tensor: torch.Tensor, stored: StoredTensor | None) -> torch.Tensor:
    if stored is None and tensor.is_meta:
        raise ExportError(
            f"{name} is on the meta device, and not in the state dict, so no checkpoint can fill it. "
            "Build the dense part on the CPU, and only the tables on meta."
        )
    value = tensor.detach().cpu().clone() if stored is None else stored.whole().to(tensor.dtype)
    if not isinstance(tensor, nn.Parameter):
        return value
    if value.isnan().any():
        raise ExportError(f"{name} holds NaN, so training diverged. Export an earlier checkpoint.")
    return nn.Parameter(value, tensor.requires_grad)


def _copy(model: nn.Module, memo: dict[int, Any]) -> nn.Module:
    try:
        copied = copy.deepcopy(model, memo)
    except (TypeError, RuntimeError) as error:
        raise ExportError(
            f"The model can't be copied: {error}. Take what it doesn't need for scoring off it, "
            "or build a new one and give the weights as `checkpoint`."
        ) from error
    for module in copied.modules():
        for name in [name for name, value in module._parameters.items() if isinstance(value, TableWeight)]:
            vars(module)[name] = module._parameters.pop(name)
            # Models ask next(self.parameters()) for its device, and may have no other parameter.
            module._parameters[f"{name}_removed"] = nn.Parameter(vars(module)[name].new_zeros(0))
        if torchrec_collections.is_managed(module):
            raw_ids.hide_slots(module)
    return copied.eval()

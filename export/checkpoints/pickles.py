"""Unpickle checkpoints without running their code, and without a process group.

The classes that describe shards are replaced by records, which keep their state and do nothing.
"""

import logging
import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import torch
from torch import serialization

from tierserve.common.errors import ExportError, shown


class PickledObject:
    """Any pickled object: its attributes are kept, and its arguments and any other state dropped."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        for attributes in state if isinstance(state, tuple) else [state]:  # a pair, with __slots__
            if isinstance(attributes, dict):
                self.__dict__.update(attributes)


class TensorRecord(torch.Tensor):
    """A pickled tensor subclass that only wraps others."""

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        return NotImplemented


class ShardedRecord(TensorRecord):
    """A ShardedTensor, whose own unpickling demands the process group that saved it."""

    ProcessGroupState = PickledObject

    def __setstate__(self, state: Any) -> None:
        self._local_shards = state[0]


_SHARD = "torch.distributed._shard."
_DCP = "torch.distributed.checkpoint."
_RECORDS = (
    _SHARD + "metadata.ShardMetadata",
    _SHARD + "sharded_tensor.api.ShardedTensor.ProcessGroupState",
    _SHARD + "sharded_tensor.metadata.MEM_FORMAT_ENCODING",
    _SHARD + "sharded_tensor.metadata.ShardedTensorMetadata",
    _SHARD + "sharded_tensor.metadata.TensorProperties",
    _SHARD + "sharded_tensor.shard.Shard",
    _SHARD + "sharding_spec.api.EnumerableShardingSpec",
    _SHARD + "sharding_spec.chunk_sharding_spec.ChunkShardingSpec",
    "torch.distributed.remote_device._remote_device",
    _DCP + "filesystem._StorageInfo",
    _DCP + "metadata.BytesStorageMetadata",
    _DCP + "metadata.ChunkStorageMetadata",
    _DCP + "metadata.Metadata",
    _DCP + "metadata.MetadataIndex",
    _DCP + "metadata.StorageMeta",
    _DCP + "metadata.TensorProperties",
    _DCP + "metadata.TensorStorageMetadata",
    _DCP + "metadata._MEM_FORMAT_ENCODING",
    "pathlib.PosixPath",
    "pathlib._local.PosixPath",
)
_TENSORS: dict[str, Any] = {
    _SHARD + "sharded_tensor.api.ShardedTensor": ShardedRecord,
    "torchrec.distributed.shards_wrapper.LocalShardsWrapper": TensorRecord,
}


def _nested_class(owner: object, name: str) -> type[PickledObject]:
    """Pickle spells ShardedTensor.ProcessGroupState as a call of getattr. This allows no other."""
    if owner is not ShardedRecord or name != "ProcessGroupState":
        raise pickle.UnpicklingError("GLOBAL builtins.getattr")
    return PickledObject


class _FullUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _TENSORS.get(f"{module}.{name}") or super().find_class(module, name)


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        path = f"{module}.{name}"
        if path in _RECORDS or path == "torch.serialization._get_layout":
            return PickledObject
        if path == "torch.Size":
            return torch.Size
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        raise pickle.UnpicklingError(f"GLOBAL {path}")


def load_metadata(path: Path, allow_pickle: bool) -> Any:
    """The `.metadata` of a distributed checkpoint."""
    with path.open("rb") as file, _refusing(path):
        return (_FullUnpickler if allow_pickle else _MetadataUnpickler)(file).load()


def load_saved(file: IO[bytes], path: Path, device: str, allow_pickle: bool) -> Any:
    """What torch.save wrote."""
    import torch.distributed.tensor  # allows DTensor under weights_only

    with _quiet_meshes():
        if allow_pickle:
            module = SimpleNamespace(__name__="pickle", Unpickler=_FullUnpickler, load=pickle.load)
            return torch.load(file, device, module, weights_only=False)
        with _stand_ins_allowed(), _refusing(path):
            return torch.load(file, device, weights_only=True)


@contextmanager
def _quiet_meshes() -> Iterator[None]:
    """Each DeviceMesh warns that it has no process group, which reading its shape does not need."""
    logger = logging.getLogger("torch.distributed.device_mesh")
    before, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = before


@contextmanager
def _stand_ins_allowed() -> Iterator[None]:
    """torch's allowlist has no order, so real classes of the same names leave it meanwhile."""
    ours = dict.fromkeys(_RECORDS, PickledObject) | _TENSORS | {"builtins.getattr": _nested_class}
    before = serialization.get_safe_globals()
    others = [entry for entry in before if _allowed_name(entry) not in ours]
    serialization.clear_safe_globals()
    try:
        serialization.add_safe_globals([*others, *((value, name) for name, value in ours.items())])
        yield
    finally:
        serialization.clear_safe_globals()
        serialization.add_safe_globals(before)


def _allowed_name(entry: Any) -> str:
    return str(entry[1]) if isinstance(entry, tuple) else f"{entry.__module__}.{entry.__qualname__}"


@contextmanager
def _refusing(path: Path) -> Iterator[None]:
    try:
        yield
    except pickle.UnpicklingError as error:
        found = re.search(r"GLOBAL (\S+)", str(error)) or re.search(r"Unpickler error:\s*(.+)", str(error))
        if not found:
            raise
        raise ExportError(
            f"{path} needs full unpickling ({shown(found[1], 160)}), which can run any code. "
            "If you trust the file, pass --allow-pickle (allow_pickle=True)."
        ) from None

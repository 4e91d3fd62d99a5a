"""The formats of checkpoint files: how each is recognized, and how its tensors are found."""

import json
from collections.abc import Iterator
from enum import Enum, auto
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open

from tierserve.common.errors import ExportError
from tierserve.export.checkpoints.archive import Archive
from tierserve.export.checkpoints.distributed import DistributedCheckpoint
from tierserve.export.checkpoints.mapped import file_beside, map_file, reading, view_as
from tierserve.export.checkpoints.pickles import load_saved
from tierserve.export.checkpoints.snapshot import METADATA_NAME, Snapshot
from tierserve.export.checkpoints.state_dicts import find_tensors
from tierserve.export.checkpoints.stored import SavedTensor

_HEAD_BYTES = 16  # enough to tell the formats apart
_ZIP_MAGIC = b"PK\x03\x04"
_PICKLE_PROTOCOL_BYTES = 2
_LEGACY_MAGIC = b"\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"  # torch's magic number, as pickle writes it
_SAFETENSORS_LENGTH_BYTES = 8  # such a file starts with the length of its JSON header
_SAFETENSORS_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


class CheckpointFormat(Enum):
    """A kind of checkpoint file. A folder is read as the first of these that it holds."""

    DISTRIBUTED = auto()  # the `.metadata` of torch.distributed.checkpoint
    SNAPSHOT = auto()  # the `.snapshot_metadata` of torchsnapshot
    INDEX = auto()  # JSON that names the files which one state dict was split over
    SAFETENSORS = auto()
    TORCH_ZIP = auto()  # what torch.save writes
    TORCH_LEGACY = auto()  # what torch.save wrote before torch 1.6


def format_of(path: Path) -> CheckpointFormat | None:
    """Tell a file's format from its name and its first bytes. Return None if it is no checkpoint."""
    with reading(path), path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    if path.name == METADATA_NAME:
        return CheckpointFormat.SNAPSHOT
    if path.name.endswith(".metadata"):
        return CheckpointFormat.DISTRIBUTED
    if path.name.endswith(".index.json"):
        return CheckpointFormat.INDEX
    if path.name.endswith(".safetensors") or head.startswith(b'{"', _SAFETENSORS_LENGTH_BYTES):
        return CheckpointFormat.SAFETENSORS
    # A `.distcp` file is a run of archives, which only its checkpoint's `.metadata` can make sense of.
    if head.startswith(_ZIP_MAGIC) and not path.name.endswith(".distcp"):
        return CheckpointFormat.TORCH_ZIP
    if head.startswith(_LEGACY_MAGIC, _PICKLE_PROTOCOL_BYTES):
        return CheckpointFormat.TORCH_LEGACY
    return None


def read_file(path: Path, allow_pickle: bool) -> list[tuple[str, SavedTensor]]:
    """Return the key of each tensor in a file, with what the file holds of it.

    Raises:
        ExportError: The file is no checkpoint, is damaged, or needs `allow_pickle`.
    """
    with reading(path):
        match format_of(path):
            case CheckpointFormat.DISTRIBUTED:
                tensors = DistributedCheckpoint(path, allow_pickle).tensors()
            case CheckpointFormat.SNAPSHOT:
                tensors = Snapshot(path, allow_pickle).tensors()
            case CheckpointFormat.INDEX:
                tensors = _read_index(path, allow_pickle)
            case CheckpointFormat.SAFETENSORS:
                tensors = _read_safetensors(path)
            case CheckpointFormat.TORCH_ZIP:
                archive = Archive(map_file(path), path, allow_pickle)
                tensors = find_tensors(archive.content, str(path), archive.view)
            case CheckpointFormat.TORCH_LEGACY:
                tensors = _read_legacy(path, allow_pickle)
            case None:
                raise ExportError(
                    f"{path} is no checkpoint. Give a file from torch.save or safetensors, or the folder "
                    "that torch.distributed.checkpoint wrote."
                )
        return list(tensors)


def _read_index(path: Path, allow_pickle: bool) -> Iterator[tuple[str, SavedTensor]]:
    file_by_key = json.loads(path.read_bytes())["weight_map"]
    for name in sorted(set(file_by_key.values())):
        yield from read_file(file_beside(path, name), allow_pickle)


def _read_safetensors(path: Path) -> Iterator[tuple[str, SavedTensor]]:
    """The library only checks the file, since its own mapping would count as memory."""
    safe_open(path, "numpy")  # checks every offset and size
    data = map_file(path)
    header_length = int.from_bytes(data[:_SAFETENSORS_LENGTH_BYTES], "little")
    header_end = _SAFETENSORS_LENGTH_BYTES + header_length
    header = json.loads(bytes(data[_SAFETENSORS_LENGTH_BYTES:header_end]))
    header.pop("__metadata__", None)
    values = data[header_end:]
    for key, entry in header.items():
        start, stop = entry["data_offsets"]
        meta_tensor = torch.empty(entry["shape"], dtype=_SAFETENSORS_DTYPES[entry["dtype"]], device="meta")
        yield from find_tensors({key: meta_tensor}, str(path), partial(view_as, values[start:stop]))


def _read_legacy(path: Path, allow_pickle: bool) -> Iterator[tuple[str, SavedTensor]]:
    """This format can't be mapped, so the whole file is loaded."""
    with path.open("rb") as file:
        content = load_saved(file, path, "cpu", allow_pickle)
    return find_tensors(content, str(path))

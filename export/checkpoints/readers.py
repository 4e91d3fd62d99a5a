"""The kinds of checkpoint file, and which files a source names."""

import glob
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open

from tierserve.common.errors import ExportError, shown
from tierserve.export.checkpoints.archive import ZIP_MAGIC, Archive
from tierserve.export.checkpoints.mapped import map_file, reading, view_as
from tierserve.export.checkpoints.pickles import load_metadata, load_saved
from tierserve.export.checkpoints.state import find_parts
from tierserve.export.checkpoints.stored import Block, SavedTensor

CheckpointSource = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | Mapping[str, Any]
Parts = Iterator[tuple[str, SavedTensor]]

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


def _read_archive(path: Path, allow_pickle: bool) -> Parts:
    archive = Archive(map_file(path), path, allow_pickle)
    return find_parts(archive.content, str(path), archive.view)


def _read_legacy(path: Path, allow_pickle: bool) -> Parts:
    """torch.save's format before torch 1.6 can't be mapped."""
    with path.open("rb") as file:
        return find_parts(load_saved(file, path, "cpu", allow_pickle), str(path))


def _read_safetensors(path: Path, allow_pickle: bool) -> Parts:
    safe_open(path, "numpy")  # checks every offset and size
    data = map_file(path)
    base = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(bytes(data[8:base]))
    header.pop("__metadata__", None)
    for key, entry in header.items():
        start, stop = entry["data_offsets"]
        like = torch.empty(entry["shape"], dtype=_SAFETENSORS_DTYPES[entry["dtype"]], device="meta")
        yield from find_parts({key: like}, str(path), partial(view_as, data[base + start : base + stop]))


def _read_index(path: Path, allow_pickle: bool) -> Parts:
    """An index names the files that one state dict was split over."""
    for name in sorted(set(json.loads(path.read_bytes())["weight_map"].values())):
        yield from _read_file(_beside(path, name), allow_pickle)


def _read_distributed(path: Path, allow_pickle: bool) -> Parts:
    """`.metadata` says where each chunk lies. A chunk is what torch.save wrote for one tensor."""
    metadata = load_metadata(path, allow_pickle)
    places = {
        (index.fqn, tuple(getattr(index, "offset", None) or ())): place
        for index, place in metadata.storage_data.items()
    }
    mapped = cache(map_file)

    def view(key: str, offsets: tuple[int, ...], sizes: tuple[int, ...]) -> torch.Tensor:
        with reading(path):
            place = places[key, offsets]
            file = _beside(path, place.relative_path)
        if not file.exists():
            rows = f"rows {offsets[0]} to {offsets[0] + sizes[0] - 1} of " if offsets else ""
            raise ExportError(f"{file} is missing. It holds {rows}{key}. Copy every rank's files there.")
        if getattr(place, "transform_descriptors", None):
            raise ExportError(f"{file} is compressed or encrypted. Save it without stream extensions.")
        with reading(file):
            archive = Archive(mapped(file)[place.offset : place.offset + place.length], file, allow_pickle)
            return archive.view(archive.content)

    for key, entry in metadata.state_dict_metadata.items():
        if hasattr(entry, "chunks"):
            boxes = [(tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in entry.chunks]
            # A rank's empty shard may share its offsets, and so its place, with a real one.
            boxes = [box for box in boxes if all(box[1])] or boxes[:1]
            blocks = [Block(at, sizes, partial(view, key, at, sizes)) for at, sizes in boxes]
            yield key, SavedTensor(str(path), tuple(entry.size), blocks)


class CheckpointFormat(NamedTuple):
    accepts: Callable[[str, bytes], bool]  # by a file's name and first bytes
    read: Callable[[Path, bool], Parts]


# A folder is read by the first of these that accepts a file in it.
READERS = (
    CheckpointFormat(lambda name, _: name.endswith(".metadata"), _read_distributed),
    CheckpointFormat(lambda name, _: name.endswith(".index.json"), _read_index),
    CheckpointFormat(
        lambda name, head: name.endswith(".safetensors") or head[8:10] == b'{"', _read_safetensors
    ),
    CheckpointFormat(
        lambda name, head: head.startswith(ZIP_MAGIC) and not name.endswith(".distcp"), _read_archive
    ),
    CheckpointFormat(lambda _, head: head[2:14] == b"\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19", _read_legacy),
)


def read_source(source: CheckpointSource, allow_pickle: bool) -> dict[str, list[SavedTensor]]:
    """Every tensor's parts, in the order of the files. No values are read."""
    if isinstance(source, Mapping):
        found = list(find_parts(source, "the state dict"))
    else:
        paths = [source] if isinstance(source, str | os.PathLike) else source
        if not isinstance(paths, Sequence) or not all(isinstance(p, str | os.PathLike) for p in paths):
            raise ExportError(
                f"A checkpoint is a path, a list of paths or a state dict: got {shown(source)}."
            )
        files = [file for path in paths for file in _files(Path(path).expanduser())]
        found = [item for file in files for item in _read_file(file, allow_pickle)]
    parts = defaultdict(list)
    for key, part in found:
        parts[key].append(part)
    return parts


def _read_file(path: Path, allow_pickle: bool) -> list[tuple[str, SavedTensor]]:
    reader = _reader(path)
    if reader is None:
        raise ExportError(
            f"{path} is no checkpoint. Give a file from torch.save or safetensors, or the folder that "
            "torch.distributed.checkpoint wrote."
        )
    with reading(path):
        return list(reader.read(path, allow_pickle))


def _reader(path: Path) -> CheckpointFormat | None:
    with reading(path), path.open("rb") as file:
        head = file.read(16)
    return next((reader for reader in READERS if reader.accepts(path.name, head)), None)


def _files(pattern: Path) -> list[Path]:
    paths = [pattern] if pattern.exists() else [Path(name) for name in glob.glob(str(pattern))]  # noqa: PTH207
    if not paths:
        raise ExportError(f"There is no checkpoint at {pattern}.")
    return [file for path in _by_rank(paths) for file in (_in_folder(path) if path.is_dir() else [path])]


def _in_folder(folder: Path) -> list[Path]:
    with reading(folder):
        readers = {path: _reader(path) for path in folder.iterdir() if path.is_file()}
    for reader in READERS:
        if files := [path for path in readers if readers[path] is reader]:
            return _by_rank(files)
    raise ExportError(
        f"{folder} holds no checkpoint: no file from torch.save or safetensors, and no .metadata, which "
        "torch.distributed.checkpoint writes last (`cp folder/*` leaves it behind)."
    )


def _by_rank(paths: list[Path]) -> list[Path]:
    """rank2 comes before rank10."""
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda number: number[0].zfill(20), str(path)))


def _beside(index: Path, name: str) -> Path:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise ExportError(f"{index} names a file outside its folder: {shown(name)}.")
    return index.parent / name

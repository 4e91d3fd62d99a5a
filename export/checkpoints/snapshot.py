"""Read the folder that torchsnapshot wrote, with neither that library nor a process group.

`.snapshot_metadata` lists each rank's values under paths such as '0/model/table.weight'. A tensor is whole,
or in chunks or shards. Each piece is a range of some file: its plain bytes, or what torch.save wrote for it.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import torch
import yaml

from tierserve.common.errors import ExportError, shown
from tierserve.export.checkpoints.archive import Archive
from tierserve.export.checkpoints.mapped import file_beside, map_file, reading, view_as
from tierserve.export.checkpoints.stored import Block, SavedTensor

METADATA_NAME = ".snapshot_metadata"

_Entry = Mapping[str, Any]


class Snapshot:
    """One such folder. A file is opened only when one of its pieces is wanted.

    Args:
        path: The folder's `.snapshot_metadata` file.
        allow_pickle: Whether the files may run any code as they are unpickled.
    """

    def __init__(self, path: Path, allow_pickle: bool) -> None:
        self._path = path
        self._allow_pickle = allow_pickle
        self._mapped_files: dict[Path, memoryview] = {}

    def tensors(self) -> Iterator[tuple[str, SavedTensor]]:
        """Yield each tensor's key, with what each rank saved of it, in the order of the ranks."""
        blocks_by_key: dict[str, dict[int, list[Block]]] = defaultdict(dict)
        for path, entry in self._manifest().items():
            rank, *names = path.split("/")
            key = ".".join(map(unquote, names))
            blocks = self._blocks(key, entry)
            if blocks:
                blocks_by_key[key][int(rank)] = blocks

        for key, blocks_by_rank in blocks_by_key.items():
            shape = _whole_shape([block for blocks in blocks_by_rank.values() for block in blocks])
            for number, blocks in sorted(blocks_by_rank.items()):
                yield key, SavedTensor(f"{self._path} (rank {number})", shape, blocks)

    def _manifest(self) -> Mapping[str, _Entry]:
        text = self._path.read_text("utf-8")
        # Early releases wrote YAML, which takes far longer to parse.
        parse = json.loads if text.startswith("{") else yaml.safe_load
        manifest: Mapping[str, _Entry] = parse(text)["manifest"]
        return manifest

    def _blocks(self, key: str, entry: _Entry) -> list[Block]:
        """Return the pieces of an entry. One that is no tensor has none."""
        if entry["type"] == "Tensor":
            pieces = [{"offsets": [0] * len(entry["shape"]), "sizes": entry["shape"], "tensor": entry}]
        else:
            pieces = entry.get("shards") or entry.get("chunks") or []
        blocks = []
        for piece in pieces:
            view = partial(self._view, key, piece["tensor"])
            blocks.append(Block(tuple(piece["offsets"]), tuple(piece["sizes"]), view))
        return blocks

    def _view(self, key: str, entry: _Entry) -> torch.Tensor:
        with reading(self._path):
            file = file_beside(self._path, entry["location"])
            serializer = entry["serializer"]
            like = torch.empty(entry["shape"], dtype=getattr(torch, entry["dtype"][6:]), device="meta")
            start, stop = entry.get("byte_range") or (0, None)
        if like.numel() == 0:
            return torch.empty(like.shape, dtype=like.dtype)
        if not file.exists():
            raise ExportError(f"{file} is missing. It holds values of {key}. Copy every rank's files there.")

        with reading(file):
            if file not in self._mapped_files:
                self._mapped_files[file] = map_file(file)
            data = self._mapped_files[file][start:stop]
            if serializer == "torch_save":
                archive = Archive(data, file, self._allow_pickle)
                return archive.view(archive.content)
            if serializer != "buffer_protocol":
                raise ExportError(
                    f"{key} in {file} is stored as {shown(serializer)}, which can't be mapped. "
                    "Give a snapshot of the float weights."
                )
            if len(data) != like.nbytes:
                raise ValueError(f"{key} has {len(data)} bytes, not {like.nbytes}")
            return view_as(data, like)


def _whole_shape(blocks: list[Block]) -> tuple[int, ...]:
    """A snapshot doesn't record a sharded tensor's shape, which is as far as its shards reach."""
    ends = []
    for block in blocks:
        ends.append([offset + size for offset, size in zip(block.offsets, block.sizes, strict=True)])
    return tuple(map(max, zip(*ends, strict=True)))

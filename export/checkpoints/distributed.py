"""Read the folder that torch.distributed.checkpoint wrote, with no process group.

Each rank's `.distcp` file is a run of chunks, and each chunk is what torch.save wrote for one block of a
tensor. `.metadata` says which chunks each tensor has, and where they lie.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from tierserve.common.errors import ExportError
from tierserve.export.checkpoints.archive import Archive
from tierserve.export.checkpoints.mapped import file_beside, map_file, reading
from tierserve.export.checkpoints.pickles import load_metadata
from tierserve.export.checkpoints.stored import Block, SavedTensor


class DistributedCheckpoint:
    """One such folder. A rank's file is opened only when one of its chunks is wanted.

    Args:
        path: The folder's `.metadata` file.
        allow_pickle: Whether the files may run any code as they are unpickled.
    """

    def __init__(self, path: Path, allow_pickle: bool) -> None:
        self._path = path
        self._allow_pickle = allow_pickle
        self._metadata = load_metadata(path, allow_pickle)
        self._mapped_files: dict[Path, memoryview] = {}
        self._locations = {}  # of the chunks, by their tensor's key and their offsets in it
        for index, location in self._metadata.storage_data.items():
            offsets = getattr(index, "offset", None) or ()  # a value that is no tensor has none
            self._locations[index.fqn, tuple(offsets)] = location

    def tensors(self) -> Iterator[tuple[str, SavedTensor]]:
        """Yield each tensor's key and blocks."""
        for key, entry in self._metadata.state_dict_metadata.items():
            if not hasattr(entry, "chunks"):  # a pickled value, such as the number of the step
                continue
            # A rank's empty shard may share its offsets, and so its location, with a real one.
            chunks = [chunk for chunk in entry.chunks if 0 not in chunk.sizes]
            if not chunks:  # the whole tensor is empty, and one chunk gives its dtype
                chunks = entry.chunks[:1]
            blocks = []
            for chunk in chunks:
                offsets = tuple(chunk.offsets)
                sizes = tuple(chunk.sizes)
                blocks.append(Block(offsets, sizes, partial(self._view, key, offsets, sizes)))
            yield key, SavedTensor(str(self._path), tuple(entry.size), blocks)

    def _view(self, key: str, offsets: tuple[int, ...], sizes: tuple[int, ...]) -> torch.Tensor:
        with reading(self._path):
            location = self._locations[key, offsets]
            file = file_beside(self._path, location.relative_path)
        if not file.exists():
            lost = key
            if offsets:
                lost = f"rows {offsets[0]} to {offsets[0] + sizes[0] - 1} of {key}"
            raise ExportError(f"{file} is missing. It holds {lost}. Copy every rank's files there.")
        if getattr(location, "transform_descriptors", None):
            raise ExportError(f"{file} is compressed or encrypted. Save it without stream extensions.")

        with reading(file):
            if file not in self._mapped_files:
                self._mapped_files[file] = map_file(file)
            chunk = self._mapped_files[file][location.offset : location.offset + location.length]
            archive = Archive(chunk, file, self._allow_pickle)
            return archive.view(archive.content)

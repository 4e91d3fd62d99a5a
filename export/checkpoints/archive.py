"""Map the tensors in what torch.save wrote: a whole file, or a chunk of a distributed checkpoint."""

import io
import struct
import zipfile
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from tierserve.common.errors import ExportError
from tierserve.export.checkpoints.mapped import reading, view_as
from tierserve.export.checkpoints.pickles import load_saved

ZIP_MAGIC = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the padding that follow


class Archive:
    """`content` is the saved object with meta tensors in it, and `view` gives one its values."""

    def __init__(self, data: memoryview, path: Path, allow_pickle: bool) -> None:
        self._data, self._path = data, path
        with zipfile.ZipFile(_MappedFile(data)) as archive:
            self._sizes = {
                self._start(member): member.file_size
                for member in archive.infolist()
                if member.compress_type == zipfile.ZIP_STORED
            }
            if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                raise ExportError(f"{path} is a TorchScript program. Save its state_dict() and give that.")
        try:
            with _sparse_values_unread():
                self.content: Any = load_saved(
                    io.BufferedReader(_MappedFile(data)), path, "meta", allow_pickle
                )
        except NotImplementedError as error:
            raise ExportError(
                f"{path} holds tensors that can't be mapped, such as torch.qint8 ones. "
                "Give the checkpoint from before torch's quantization."
            ) from error

    def view(self, tensor: torch.Tensor) -> torch.Tensor:
        with reading(self._path):
            storage = tensor.untyped_storage()
            start = storage._checkpoint_offset
            if start is None or not tensor.numel():  # the file holds no values for it
                return tensor if tensor.numel() else view_as(self._data, tensor)
            # torch works the offset out from the way that it writes archives.
            if self._sizes.get(start) != storage.nbytes():
                raise ExportError(
                    f"{self._path} was repacked or damaged after torch.save wrote it. "
                    "Give the original, or load it with torch.load and save it again."
                )
            return view_as(self._data[start : start + storage.nbytes()], tensor)

    def _start(self, member: zipfile.ZipInfo) -> int:
        lengths: tuple[int, int] = _LOCAL_HEADER.unpack_from(self._data, member.header_offset)
        return member.header_offset + _LOCAL_HEADER.size + sum(lengths)


class _MappedFile(io.RawIOBase):
    """A file over mapped bytes. BytesIO would copy them all."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._at = data, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, len(self._data))[whence])
        return self._at

    def readinto(self, buffer: Any) -> int:
        data = self._data[self._at : self._at + len(buffer)]
        memoryview(buffer).cast("B")[: len(data)] = data
        self._at += len(data)
        return len(data)


def _sparse_values_unread() -> AbstractContextManager[Any]:
    """From 2.14 torch checks each sparse tensor's indices, which on meta has none. None is ever read here."""
    waiting: Any = torch._utils._sparse_tensors_to_validate
    return mock.patch.object(torch._utils, "_validate_loaded_sparse_tensors", lambda **_: waiting.clear())

"""Map the tensors in what torch.save wrote: a whole file, or a chunk of a distributed checkpoint.

That is a zip archive. One member is a pickle, and each tensor's storage is another, which is not compressed.
"""

import io
import struct
import zipfile
from pathlib import Path
from typing import Any

import torch

from tierserve.common.errors import ExportError
from tierserve.export.checkpoints.mapped import reading, view_as
from tierserve.export.checkpoints.pickles import load_saved
from tierserve.export.patches.torch_load import sparse_tensors_unchecked

# The header before a zip member's bytes. It ends with the lengths of the name and the padding that follow it.
_LOCAL_HEADER = struct.Struct("<26xHH")


class Archive:
    """An archive whose pickle is loaded, and whose tensors' values stay in the file.

    Args:
        data: The archive's mapped bytes.
        path: Its file, for messages.
        allow_pickle: Whether the pickle may run any code.

    Attributes:
        content: The saved object, with meta tensors in it. `view` gives each of them its values.

    Raises:
        ExportError: It is a TorchScript program, its tensors can't be mapped, or it needs `allow_pickle`.
    """

    def __init__(self, data: memoryview, path: Path, allow_pickle: bool) -> None:
        self._data = data
        self._path = path
        self._size_by_start = {}  # of the members that are not compressed
        with zipfile.ZipFile(_MappedFile(data)) as archive:
            for member in archive.infolist():
                if member.compress_type == zipfile.ZIP_STORED:
                    self._size_by_start[self._start_of(member)] = member.file_size
            if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                raise ExportError(f"{path} is a TorchScript program. Save its state_dict() and give that.")

        file = io.BufferedReader(_MappedFile(data))
        try:
            with sparse_tensors_unchecked():
                self.content: Any = load_saved(file, path, "meta", allow_pickle)
        except NotImplementedError as error:
            raise ExportError(
                f"{path} holds tensors that can't be mapped, such as torch.qint8 ones. "
                "Give the checkpoint from before torch's quantization."
            ) from error

    def view(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the values of a tensor in `content`, mapped read-only.

        A tensor that was saved from the meta device has no values, and is returned as it is.

        Raises:
            ExportError: The values are not where torch.save would have put them.
        """
        with reading(self._path):
            if tensor.layout != torch.strided:
                return self._sparse_view(tensor)
            storage = tensor.untyped_storage()
            if tensor.numel() == 0:
                return torch.empty(tensor.shape, dtype=tensor.dtype)
            start = storage._checkpoint_offset
            if start is None:
                return tensor
            # torch works the offset out from the way that it writes archives, and doesn't look it up.
            if self._size_by_start.get(start) != storage.nbytes():
                raise ExportError(
                    f"{self._path} was repacked or damaged after torch.save wrote it. "
                    "Give the original, or load it with torch.load and save it again."
                )
            return view_as(self._data[start : start + storage.nbytes()], tensor)

    def _sparse_view(self, tensor: torch.Tensor) -> torch.Tensor:
        """The indices are checked, since torch's kernels trust them."""
        if tensor.layout != torch.sparse_coo:
            raise ExportError(
                f"{self._path} holds a {tensor.layout} tensor, which can't be mapped. Give the state dict "
                "itself as `checkpoint`, or register that buffer with persistent=False."
            )
        indices = self.view(tensor._indices())
        values = self.view(tensor._values())
        return torch.sparse_coo_tensor(
            indices, values, tensor.shape, is_coalesced=tensor.is_coalesced(), check_invariants=True
        )

    def _start_of(self, member: zipfile.ZipInfo) -> int:
        name_length, padding_length = _LOCAL_HEADER.unpack_from(self._data, member.header_offset)
        header_size: int = _LOCAL_HEADER.size + name_length + padding_length
        return member.header_offset + header_size


class _MappedFile(io.RawIOBase):
    """A file object over mapped bytes. BytesIO would copy them all."""

    def __init__(self, data: memoryview) -> None:
        self._data = data
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_CUR:
            offset += self._position
        elif whence == io.SEEK_END:
            offset += len(self._data)
        self._position = max(0, offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._data[self._position : self._position + len(buffer)]
        target = memoryview(buffer).cast("B")
        target[: len(data)] = data
        self._position += len(data)
        return len(data)

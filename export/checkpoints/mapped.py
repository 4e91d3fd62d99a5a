"""Open a checkpoint's files: map them read-only, and blame them for what goes wrong in reading them.

torch.load(mmap=True) and safetensors map files as writable and private. Linux counts such a mapping as
memory, and refuses one that is larger than RAM and swap.
"""

import mmap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from tierserve.common.errors import ExportError, TierserveError, shown


def map_file(path: Path) -> memoryview:
    """Map a whole file, read-only."""
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def view_as(data: memoryview, like: torch.Tensor) -> torch.Tensor:
    """Return a tensor that has mapped bytes as its storage. Writing to it would crash the process.

    Args:
        data: The bytes of the whole storage.
        like: A meta tensor with the dtype, the shape, the strides and the offset to give it.
    """
    if like.numel() == 0:
        return torch.empty(like.shape, dtype=like.dtype)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        flat = torch.frombuffer(data, dtype=like.dtype, count=len(data) // like.element_size())
    return flat.as_strided(like.shape, like.stride(), like.storage_offset())


def file_beside(index: Path, name: str) -> Path:
    """Return the path of a file that an index or a `.metadata` names.

    Raises:
        ExportError: The name leads out of the index's folder.
    """
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise ExportError(f"{index} names a file outside its folder: {shown(name)}.")
    return index.parent / name


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn any error into an ExportError that names the file. Damage makes parsers raise nearly anything."""
    try:
        yield
    except TierserveError:
        raise
    except (PermissionError, FileNotFoundError) as error:
        raise ExportError(f"Can't open {error.filename or path}: {error.strerror}.") from error
    except Exception as error:
        raise ExportError(
            f"{path} is cut short, damaged, or no checkpoint ({type(error).__name__}: "
            f"{shown(str(error), 200)}). Save or copy it again."
        ) from error

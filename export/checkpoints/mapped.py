"""Tensors that lie in a file, mapped read-only.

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
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def view_as(data: memoryview, like: torch.Tensor) -> torch.Tensor:
    """`data` as the storage of `like`, a meta tensor. Writing to the result would crash the process."""
    if not like.numel():
        return torch.empty(like.shape, dtype=like.dtype)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        flat = torch.frombuffer(data, dtype=like.dtype, count=len(data) // like.element_size())
    return flat.as_strided(like.shape, like.stride(), like.storage_offset())


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """A damaged file makes parsers raise nearly anything. Report it all as this file's fault."""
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

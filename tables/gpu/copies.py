"""Arrays to a GPU and back, through pinned memory, with as few copies and waits as can be."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy.typing as npt
import torch

from tierserve.common.errors import UnavailableError

Array = npt.NDArray[Any]
_ALIGN = 16


@contextlib.contextmanager
def device_errors() -> Iterator[None]:
    """Work on a GPU is queued, so its failure can surface at any later call."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UnavailableError(
            "The GPU is out of memory. Send smaller batches, run fewer workers, or move rows off it with "
            f"`tierserve reshard`. {_cause(error)}"
        ) from error
    except torch.AcceleratorError as error:
        raise UnavailableError(f"The GPU has failed, so restart this process. {_cause(error)}") from error


def _cause(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300]


def _starts(sizes: Sequence[int]) -> list[int]:
    """Where pieces of these sizes lie in one buffer, each aligned; then the buffer's size."""
    return [0, *itertools.accumulate(-(-size // _ALIGN) * _ALIGN for size in sizes)]


def send(arrays: Sequence[Array], device: torch.device) -> list[torch.Tensor]:
    """All in one asynchronous copy. torch's allocator holds the pinned memory until it has finished."""
    if not arrays:
        return []
    *starts, size = _starts([array.nbytes for array in arrays])
    packed = _staging(size, device)
    staging = packed.numpy()
    for array, start in zip(arrays, starts, strict=True):
        staging[start : start + array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
    sent = packed.to(device, non_blocking=True)
    return [
        _piece(sent, start, array, getattr(torch, array.dtype.name))
        for array, start in zip(arrays, starts, strict=True)
    ]


@device_errors()
def fetch(tensors: Sequence[torch.Tensor]) -> list[Array]:
    """Packed on the first one's device, then one copy and one wait."""
    device = tensors[0].device
    *starts, size = _starts([tensor.nbytes for tensor in tensors])
    packed = torch.empty(size, dtype=torch.uint8, device=device)
    for tensor, start in zip(tensors, starts, strict=True):
        _piece(packed, start, tensor, tensor.dtype).copy_(tensor.detach())
    fetched = _staging(size, device).copy_(packed)
    return [
        _piece(fetched, start, tensor, tensor.dtype).numpy().copy()  # callers keep it, so not pinned memory
        for tensor, start in zip(tensors, starts, strict=True)
    ]


def _staging(size: int, device: torch.device) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")


def _piece(packed: torch.Tensor, start: int, like: Array | torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return packed[start : start + like.nbytes].view(dtype).view(like.shape)

"""Arrays to a GPU and back, through pinned memory, with as few copies and waits as can be."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

_ALIGN = 16


def send(arrays: Sequence[npt.NDArray[Any]], device: torch.device) -> list[torch.Tensor]:
    """All in one asynchronous copy. torch's allocator holds the pinned memory until it has finished."""
    starts = [0]
    for array in arrays:
        starts.append(starts[-1] + -(-array.nbytes // _ALIGN) * _ALIGN)
    packed = torch.empty(starts[-1], dtype=torch.uint8, pin_memory=device.type == "cuda")
    staging = packed.numpy()
    for array, start in zip(arrays, starts, strict=False):
        staging[start : start + array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
    sent = packed.to(device, non_blocking=True)
    return [
        sent[start : start + array.nbytes].view(getattr(torch, array.dtype.name)).view(array.shape)
        for array, start in zip(arrays, starts, strict=False)
    ]


def fetch(tensors: Sequence[torch.Tensor]) -> list[npt.NDArray[Any]]:
    """Asynchronous copies into pinned memory, and one wait for them all."""
    copies = [torch.empty(t.shape, dtype=t.dtype, pin_memory=t.is_cuda) for t in tensors]
    for copy, tensor in zip(copies, tensors, strict=True):
        copy.copy_(tensor.detach(), non_blocking=True)
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()
    return [np.array(copy.numpy()) for copy in copies]  # callers keep these, so not in pinned memory

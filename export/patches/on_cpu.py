"""Keeps a model on the CPU, though it remembers the device that it was trained on."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_CPU = torch.device("cpu")


class OnCpu(TorchFunctionMode):
    """Within a `with` block of this, each call of torch's that names a device is given the CPU.

    So it doesn't matter where the model keeps the name: in `self.device`, in a config or in a global.

    Attributes:
        was_needed: Whether a call has named another device.
    """

    def __init__(self) -> None:
        self.was_needed = False

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        kwargs = dict(kwargs or {})
        if func in (Tensor.cuda, Tensor.pin_memory):
            self.was_needed = True
            tensor, *_ = args
            return tensor
        if func is Tensor.to and len(args) > 1:
            tensor, target, *others = args
            args = (tensor, self._on_cpu(target), *others)
        if "device" in kwargs:
            kwargs["device"] = self._on_cpu(kwargs["device"])
        return func(*args, **kwargs)

    def _on_cpu(self, target: object) -> object:
        """A number is a GPU's. What names no device, such as a dtype, stays as it is."""
        if not isinstance(target, torch.device | str | int) or str(target).startswith("cpu"):
            return target
        self.was_needed = True
        return _CPU

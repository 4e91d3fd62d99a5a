"""Python's len() must return an int, so len(tensor) would fix the batch size in a graph."""

import contextlib
import traceback
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode


class LenCallers(TorchFunctionMode):
    """While it is entered, it notes the modules that call len(tensor)."""

    def __init__(self) -> None:
        self._globals: dict[int, dict[str, Any]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__len__:
            for frame, _ in traceback.walk_stack(None):
                if frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "tierserve"):
                    self._globals[id(frame.f_globals)] = frame.f_globals
                    break
        return func(*args, **(kwargs or {}))

    @contextlib.contextmanager
    def symbolic(self) -> Iterator[None]:
        """Lend those modules a len() that leaves a size symbolic, and is otherwise Python's."""
        with contextlib.ExitStack() as stack:
            for names in self._globals.values():
                if names.setdefault("len", _len) is _len:
                    stack.callback(names.pop, "len", None)
            yield


def _len(value: Any) -> Any:
    return value.shape[0] if isinstance(value, Tensor) and value.dim() else len(value)

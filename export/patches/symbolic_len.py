"""A `len` that leaves a tensor's size symbolic.

Python's own must return an int, so `len(tensor)` would fix the batch size in a graph. A run of the model
first shows which modules make that call. While the graph is recorded, they get a global named `len`.
"""

import contextlib
import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from types import FrameType

from torch import Tensor
from torch.overrides import TorchFunctionMode


class LenCallers(TorchFunctionMode):
    """The Python modules that called `len(tensor)` inside a `with` block of this object."""

    def __init__(self) -> None:
        self._namespaces: dict[int, dict[str, object]] = {}  # each module's globals, by their id

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if func is Tensor.__len__:
            self._note_caller()
        return func(*args, **(kwargs or {}))

    def _note_caller(self) -> None:
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            if package_of(frame) not in ("torch", "tierserve"):
                self._namespaces[id(frame.f_globals)] = frame.f_globals
                return

    @contextlib.contextmanager
    def symbolic(self) -> Iterator[None]:
        """Lend the symbolic `len` to each of those modules that has no `len` of its own."""
        patched = [namespace for namespace in self._namespaces.values() if "len" not in namespace]
        for namespace in patched:
            namespace["len"] = _symbolic_len
        try:
            yield
        finally:
            for namespace in patched:
                namespace.pop("len", None)


def package_of(frame: FrameType) -> str:
    """Return the top-level package whose code a frame runs."""
    module_name: str = frame.f_globals.get("__name__", "")
    package, _, _ = module_name.partition(".")
    return package


def _symbolic_len(value: Sized) -> int:
    if isinstance(value, Tensor) and value.dim() > 0:
        return value.shape[0]
    return len(value)

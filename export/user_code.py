"""Find the line of the user's code that an error passed through, or that is running now."""

import inspect
import linecache
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import NamedTuple

_LIBRARIES = frozenset(
    ("torch", "torchrec", "tierserve", "fbgemm_gpu", "sympy", "numpy", "typing_extensions")
)
_MAX_CODE_CHARACTERS = 100


class Line(NamedTuple):
    """One line of a source file. Its `str` is 'path:number'."""

    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"

    @property
    def code(self) -> str:
        return linecache.getline(self.file, self.number).strip()

    @property
    def without_path(self) -> str:
        """How a model folder names the line, since it holds no path of the exporting machine."""
        place = f"{Path(self.file).name}:{self.number}"
        if not self.code:
            return place
        return f"{place} `{self.code[:_MAX_CODE_CHARACTERS]}`"


def package_of(frame: FrameType) -> str:
    """Return the top-level package whose code a frame runs."""
    module_name: str = frame.f_globals.get("__name__", "")
    package, _, _ = module_name.partition(".")
    return package


def is_users(frame: FrameType) -> bool:
    """Return whether a frame runs the model's own code, or that of a library of models."""
    package = package_of(frame)
    if package in _LIBRARIES:
        return False
    if package in sys.stdlib_module_names:  # the user's own file may have such a name, as `code.py` has
        return not frame.f_code.co_filename.startswith((str(Path(traceback.__file__).parent), "<"))
    return not frame.f_code.co_filename.startswith("<eval_with_key>")  # the code of an FX graph


def running_line() -> Line | None:
    """Return the innermost line of the user's code on the stack."""
    return _first_of_users(traceback.walk_stack(inspect.currentframe()))


def variable_names() -> dict[int, str]:
    """Return what the innermost function of the user's code calls each object, by the object's id."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if is_users(frame):
            variables = dict(frame.f_locals)
            attributes: dict[str, object] = {}
            if frame.f_code.co_argcount:  # the first argument is `self`, or an entry's model
                attributes = getattr(variables.get(frame.f_code.co_varnames[0]), "__dict__", {})
            return {id(value): name for name, value in reversed([*variables.items(), *attributes.items()])}
    return {}


def line_of(error: BaseException) -> Line | None:
    """Return the innermost line of the user's code that the error passed through."""
    return _first_of_users(reversed(list(traceback.walk_tb(error.__traceback__))))


def _first_of_users(frames: Iterable[tuple[FrameType, int]]) -> Line | None:
    for frame, number in frames:
        if is_users(frame):
            return Line(frame.f_code.co_filename, number)
    return None

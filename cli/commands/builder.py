"""Finds and calls the user's function that builds a model: MODULE_OR_FILE:FUNCTION."""

import contextlib
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from tierserve.common.errors import ExportError, TierserveError, choices, shown
from tierserve.export import export

_RETURNS = "(model, example_inputs), with a dict of further export() arguments as a third item if needed"


def build(target: str) -> tuple[str, dict[str, Any]]:
    """The module's own name, and the arguments for `export()` that the function gives."""
    where, _, name = target.rpartition(":")
    if not where or not name.isidentifier():
        raise ExportError(
            f"{shown(target)} names no function. Write it like model.py:build or package.module:build, "
            f"where build() returns {_RETURNS}."
        )
    sys.path.insert(0, str(Path.cwd()))
    is_file = where.endswith(".py") or "/" in where
    with _users_code(f"Importing {where}"):
        module = _import_file(Path(where).expanduser()) if is_file else _import_module(where)
    if not callable(function := getattr(module, name, None)):
        own = [n for n, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        raise ExportError(f"{where} has no function '{name}'. {choices(name, own) if own else ''}".strip())
    with _users_code(f"{name}()"):
        built = function()
    return Path(where).stem if is_file else where.rpartition(".")[2], _arguments(name, built)


def _import_module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise ExportError(f"There is no module {shown(name)}. For a file, give its path, with .py.") from None


def _import_file(path: Path) -> ModuleType:
    """As Python would run it, beside its own neighbours, but not as __main__."""
    name = path.stem if path.stem not in sys.modules else f"_{path.stem}_of_user"
    spec = importlib.util.spec_from_file_location(name, path.absolute())
    if not (path.is_file() and spec and spec.loader):
        raise ExportError(f"There is no Python file {path}. Give its path from the current folder.")
    sys.path.insert(0, str(path.absolute().parent))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextlib.contextmanager
def _users_code(what: str) -> Iterator[None]:
    """A failure is reported at the deepest line that is neither ours nor a library's."""
    try:
        yield
    except TierserveError:
        raise
    except SystemExit:
        raise ExportError(
            f"{what} tried to end the program. Put a script's own work under `if __name__ == '__main__':`."
        ) from None
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename != __file__]
        own = [
            f
            for f in frames
            if not f.filename.startswith(("<", sys.prefix + "/lib", sys.base_prefix + "/lib"))
        ]
        where = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
        raise ExportError(f"{what} failed{where}. {type(error).__name__}: {error}") from error


def _arguments(name: str, built: Any) -> dict[str, Any]:
    items: list[Any] = [*built, {}][:3] if isinstance(built, tuple | list) and len(built) in (2, 3) else []
    if not (items and isinstance(items[0], torch.nn.Module) and isinstance(items[2], Mapping)):
        kinds = [type(item).__name__ for item in (built if isinstance(built, tuple) else [built])]
        raise ExportError(f"{name}() returns ({', '.join(kinds[:5])}). It must return {_RETURNS}.")
    model, example_inputs, further = items
    known = list(inspect.signature(export).parameters)[2:]
    for key in further:
        if key not in known:
            raise ExportError(
                f"{name}() gives {shown(key)}, which export() doesn't take. {choices(str(key), known)}"
            )
    return {"model": model, "example_inputs": example_inputs, **further}

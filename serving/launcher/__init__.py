"""Runs a model folder under TorchServe. With `handlers`, the only code that knows TorchServe."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tierserve.serving.launcher.server import Server

__all__ = ["Server"]


def __getattr__(name: str) -> Any:
    """Loaded on first use: the handlers and export need only this package's small modules."""
    if name != "Server":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tierserve.serving.launcher.server import Server

    return Server

"""Run a model folder in this process (`Predictor`) or call a server (`Client`)."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tierserve.common.errors import TierserveError
from tierserve.serving.messages import Prediction

if TYPE_CHECKING:
    from tierserve.serving.client import Client
    from tierserve.serving.predictor import Predictor

__all__ = ["Client", "Prediction", "Predictor", "TierserveError"]

# Loaded on first use, so that Client needs neither torch nor Numba.
_LAZY = {"Client": "tierserve.serving.client", "Predictor": "tierserve.serving.predictor"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)

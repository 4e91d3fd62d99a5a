"""From a trained model to a model folder."""

from tierserve.export.pipeline import export
from tierserve.export.swap import swap_tbes

__all__ = ["export", "swap_tbes"]

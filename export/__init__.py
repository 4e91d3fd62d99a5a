"""From a trained model to a model folder."""

from tierserve.export.pipeline import export
from tierserve.export.tbe_swap.swap import swap_tbes

__all__ = ["export", "swap_tbes"]

"""From a trained model to a model folder."""

from tierserve.export.pipeline import export

__all__ = ["export"]

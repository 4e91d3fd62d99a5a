"""The lowest modules that see ids. Every collection, wrapper and pipeline ends in one of these."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import nn

from tierserve.streaming.row_set import Ids

# Gives a call's ids as (index of the weight, its local rows). It is deferred, since most eval passes
# never need it and on a GPU it waits for the device.
LookedUp = Callable[[], list[tuple[int, Ids]]]


def is_a(module: nn.Module, *class_names: str) -> bool:
    """isinstance by name, since TorchRec and FBGEMM may not be installed."""
    return any(base.__name__ in class_names for base in type(module).__mro__)


def to_ids(tensor: torch.Tensor) -> Ids:
    return tensor.cpu().numpy().astype(np.int64, copy=False).reshape(-1)


class LookupModule(ABC):
    """A module that holds one or more weights and looks rows up in them."""

    fused = False  # the backward pass itself updates the rows
    sparse = False  # the gradient holds only the rows that were looked up

    def __init__(self, module: Any) -> None:
        self.module = module

    @abstractmethod
    def weight(self, index: int) -> torch.Tensor: ...

    @abstractmethod
    def keep_ids(self, *args: Any, **kwargs: Any) -> LookedUp:
        """Copy the ids out of `forward`'s arguments: the caller may reuse their memory."""

    def settle(self) -> None:
        """Make the weights hold every update, also those queued on another CUDA stream."""
        if (weight := self.weight(0)).is_cuda:
            torch.cuda.synchronize(weight.device)


class PlainLookup(LookupModule):
    """nn.Embedding or nn.EmbeddingBag, which TorchRec's unsharded collections are made of too."""

    def __init__(self, module: nn.Embedding | nn.EmbeddingBag) -> None:
        super().__init__(module)
        self.sparse = module.sparse

    def weight(self, index: int) -> torch.Tensor:
        weight: torch.Tensor = self.module.weight
        return weight

    def keep_ids(self, input: torch.Tensor, *_: Any, **__: Any) -> LookedUp:
        ids = (input.values() if input.is_nested else input).clone()
        return lambda: [(0, to_ids(ids))]


class BatchedLookup(LookupModule):
    """FBGEMM's table-batched module: the fused one, or the dense one of data-parallel tables."""

    CLASSES = ("SplitTableBatchedEmbeddingBagsCodegen", "DenseTableBatchedEmbeddingBagsCodegen")

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.fused = hasattr(module, "optimizer") and module.optimizer.value != "none"
        self.weights: list[torch.Tensor] = module.split_embedding_weights()
        # The dense module keeps no such map, only where each feature's weight starts.
        self._weight_of_feature: list[int] = getattr(module, "feature_table_map", None) or [
            module.weights_physical_offsets.index(start) for start in module.weights_offsets.tolist()
        ]

    def weight(self, index: int) -> torch.Tensor:
        return self.weights[index]

    def keep_ids(
        self,
        indices: torch.Tensor,
        offsets: torch.Tensor,
        per_sample_weights: Any = None,
        feature_requires_grad: Any = None,
        batch_size_per_feature_per_rank: list[list[int]] | None = None,
        *_: Any,
        **__: Any,
    ) -> LookedUp:
        features = len(self._weight_of_feature)
        batches = batch_size_per_feature_per_rank or [[(len(offsets) - 1) // features]] * features
        bounds = offsets[list(accumulate(map(sum, batches), initial=0))]
        kept = indices.clone()
        return lambda: self._split(to_ids(kept), bounds.tolist())

    def settle(self) -> None:
        if self.fused:
            self.module.flush()  # the rows in its GPU cache
        super().settle()

    def _split(self, ids: Ids, bounds: list[int]) -> list[tuple[int, Ids]]:
        parts = []
        for index, start, stop in zip(self._weight_of_feature, bounds, bounds[1:], strict=False):
            part = ids[start:stop]
            # FBGEMM trains row 0 in place of an id that is out of range.
            parts.append((index, np.where((part >= 0) & (part < len(self.weights[index])), part, 0)))
        return parts

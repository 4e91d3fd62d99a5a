"""What the ranks of a training job tell each other. A single process is a job of one rank."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from tierserve.common.errors import TierserveError

T = TypeVar("T")


class Ranks:
    """Every method but `close` is collective. An error of ours on one rank is raised on all."""

    def __init__(self, timeout_s: float) -> None:
        distributed = dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank() if distributed else 0
        self.size = dist.get_world_size() if distributed else 1
        # A group of our own, since a pipeline has collectives in flight on the trainer's between steps.
        patience = timedelta(minutes=30, seconds=timeout_s)
        self._group: Any = dist.new_group(backend="gloo", timeout=patience) if self.size > 1 else None

    def from_first(self, function: Callable[[], T]) -> T:
        """Run `function` on rank 0 alone, and give every rank its result."""
        if self.size == 1:
            return function()
        box = [_outcome(function) if self.rank == 0 else None]
        dist.broadcast_object_list(box, src=0, group=self._group)
        result: T = _unwrapped(box[0])
        return result

    def from_all(self, function: Callable[[], T]) -> list[T]:
        """Run `function` on every rank, and give every rank all the results."""
        if self.size == 1:
            return [function()]
        boxes: list[Any] = [None] * self.size
        dist.all_gather_object(boxes, _outcome(function), group=self._group)
        return [_unwrapped(box) for box in boxes]

    def to_first(self, value: T) -> list[T]:
        """Give rank 0 every rank's value, and the others nothing."""
        if self.size == 1:
            return [value]
        boxes: list[Any] = [None] * self.size if self.rank == 0 else []
        dist.gather_object(value, boxes or None, dst=0, group=self._group)
        return boxes

    def close(self) -> None:
        if self._group is not None and dist.is_initialized():
            dist.destroy_process_group(self._group)
        self._group = None


def _outcome(function: Callable[[], T]) -> T | TierserveError:
    try:
        return function()
    except TierserveError as error:
        return error


def _unwrapped(outcome: Any) -> Any:
    if isinstance(outcome, TierserveError):
        raise outcome
    return outcome

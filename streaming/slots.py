"""Who owns each row of a managed-collision table, and which rows changed hands in a forward pass."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch import nn

from tierserve.common.errors import RequestError
from tierserve.streaming.lookups import LookedUp, is_a, to_ids
from tierserve.streaming.row_set import Ids

NONE: Ids = np.empty(0, dtype=np.int64)


class Slots(ABC):
    """One rank's part of an id map. Slots are numbered from that part's first row."""

    rule: str  # as the server names it

    def __init__(self, module: Any) -> None:
        self.module = module

    @abstractmethod
    def reassigned(self, looked_up: LookedUp, index: int) -> Ids:
        """At least the slots whose owner changed on the way to this lookup of weight `index`."""

    @abstractmethod
    def owners(self, slots: Ids) -> Ids:
        """The raw id in each slot. A free one has TorchRec's marker, which evicts any owner on the server."""


class SortedSlots(Slots):
    """MCHManagedCollisionModule: raw ids in order, beside their slots."""

    rule = "mch"

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._last_eviction = module._evicted_emb_indices

    def reassigned(self, looked_up: LookedUp, index: int) -> Ids:
        # Each round of admissions leaves a new tensor here. `evict()` would take it from the trainer.
        eviction = self.module._evicted_emb_indices
        if eviction is self._last_eviction:
            return NONE
        self._last_eviction = eviction
        return to_ids(eviction - self.module._output_global_offset)

    def owners(self, slots: Ids) -> Ids:
        in_order = self.module._mch_sorted_raw_ids
        by_slot = torch.empty_like(in_order)
        by_slot[self.module._mch_remapped_ids_mapping - self.module._output_global_offset] = in_order
        return to_ids(by_slot[torch.from_numpy(slots)])


class HashedSlots(Slots):
    """HashZchManagedCollisionModule: a raw id per slot."""

    rule = "hashzch"
    FREE = -1

    def reassigned(self, looked_up: LookedUp, index: int) -> Ids:
        # An id takes its slot as it is looked up.
        if not self.module.training:
            return NONE
        return np.concatenate([NONE, *(ids for other, ids in looked_up() if other == index)])

    def owners(self, slots: Ids) -> Ids:
        ids = to_ids(self.module._hash_zch_identities[torch.from_numpy(slots)])
        return np.where(ids == self.FREE, ids, self._undivided(ids, slots))

    def _undivided(self, ids: Ids, slots: Ids) -> Ids:
        """One option stores only the part of an id that its bucket doesn't imply."""
        module = self.module
        if not module.input_mapper._inference_dispatch_div_train_world_size:
            return ids
        starts = np.array(module._output_segments)
        buckets = np.searchsorted(starts, slots + starts[module._start_bucket], side="right") - 1
        count, hash_size = int(module.buckets()), int(module.input_size())
        whole: Ids = ids + buckets * -(-hash_size // count) if hash_size else ids * count + buckets
        return whole


def slots_of(module: nn.Module, table: str) -> Slots:
    if is_a(module, "MCHManagedCollisionModule"):
        return SortedSlots(module)
    if is_a(module, "HashZchManagedCollisionModule"):
        return HashedSlots(module)
    raise RequestError(
        f"Table {table!r} maps its ids with {type(module).__name__}, which can't be streamed. "
        "Use MCHManagedCollisionModule or HashZchManagedCollisionModule."
    )

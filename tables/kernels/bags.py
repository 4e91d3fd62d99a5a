"""All of a batch's sparse features in four arrays, so that no step works feature by feature."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tierserve.tables.formats import Floats, Ints
from tierserve.tables.kernels.native import kernel

NO_WEIGHTS = np.empty(0, np.float32)


class Bags(NamedTuple):
    """Kernels trust these: build them with `offsets_of`, from contiguous, writable arrays."""

    ids: Ints
    weights: Floats  # one an id, or none at all
    offsets: Ints  # bag b is ids[offsets[b]:offsets[b + 1]]
    spans: Ints  # for each feature: its first bag, and how many it has

    def feature(self, number: int) -> tuple[Ints, Ints, Floats]:
        """One feature's ids, lengths and weights."""
        first, count = self.spans[number].tolist()
        offsets = self.offsets[first : first + count + 1]
        ids = slice(offsets[0], offsets[-1])
        return self.ids[ids], offsets[1:] - offsets[:-1], self.weights[ids]


@kernel
def offsets_of(lengths: Ints, ids: int) -> Ints:
    """The bags' offsets; or nothing, if a length is negative or they don't add up to `ids`."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    for i in range(len(lengths)):
        if not 0 <= lengths[i] <= ids - offsets[i]:
            return offsets[:0]
        offsets[i + 1] = offsets[i] + lengths[i]
    return offsets if offsets[-1] == ids else offsets[:0]


def join(many: Sequence[Bags]) -> Bags:
    """The features of each, one after another."""
    if len(many) == 1:
        return many[0]
    weights = NO_WEIGHTS
    if any(len(bags.weights) for bags in many):
        each = [bags.weights if len(bags.weights) else np.ones(len(bags.ids), np.float32) for bags in many]
        weights = np.concatenate(each)
    sizes = np.array([(len(bags.ids), len(bags.offsets), len(bags.spans)) for bags in many])
    starts = sizes.cumsum(axis=0) - sizes
    offsets = np.concatenate([bags.offsets for bags in many]) + starts[:, 0].repeat(sizes[:, 1])
    spans = np.concatenate([bags.spans for bags in many])
    spans[:, 0] += starts[:, 1].repeat(sizes[:, 2])
    return Bags(np.concatenate([bags.ids for bags in many]), weights, offsets, spans)


def merge(many: Sequence[Bags]) -> Bags:
    """Requests with the same features as one: each feature has the first's bags, then the next's."""
    joined = join(many)
    return Bags(*_regroup(*joined[:3], joined.spans.reshape(len(many), -1, 2)))


@kernel
def _regroup(ids: Ints, weights: Floats, offsets: Ints, spans: Ints) -> tuple[Ints, Floats, Ints, Ints]:
    """Feature f of the result is the spans [:, f] laid end to end."""
    id_count = bag_count = 0
    for first, count in spans.reshape(-1, 2):
        id_count += offsets[first + count] - offsets[first]
        bag_count += count
    new_ids, new_weights = np.empty(id_count, np.int64), np.empty(id_count if len(weights) else 0, np.float32)
    new_offsets, new_spans = np.zeros(bag_count + 1, np.int64), np.zeros((spans.shape[1], 2), np.int64)
    bag = at = 0
    for feature in range(spans.shape[1]):
        new_spans[feature, 0] = bag
        for first, count in spans[:, feature]:
            for old in range(first, first + count):
                for i in range(offsets[old], offsets[old + 1]):
                    new_ids[at] = ids[i]
                    if len(weights):
                        new_weights[at] = weights[i]
                    at += 1
                bag += 1
                new_offsets[bag] = at
        new_spans[feature, 1] = bag - new_spans[feature, 0]
    return new_ids, new_weights, new_offsets, new_spans

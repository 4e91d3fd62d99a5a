"""All of a batch's sparse features in four arrays, so that no step has to work feature by feature.

A bag is the ids that one example has for one feature.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tierserve.tables.formats import Floats, Ints
from tierserve.tables.kernels.native import kernel

NO_WEIGHTS = np.empty(0, np.float32)

# The columns of `Bags.spans`.
FIRST_BAG = 0
BAG_COUNT = 1


class Bags(NamedTuple):
    """The bags of some features.

    Kernels trust these arrays and check no bounds. So make the offsets with `offsets_of`, and give only
    contiguous, writable arrays.
    """

    ids: Ints
    weights: Floats  # one for each id, or none at all
    offsets: Ints  # bag b is ids[offsets[b]:offsets[b + 1]]
    spans: Ints  # for each feature: its first bag, and how many bags it has

    def feature(self, number: int) -> tuple[Ints, Ints, Floats]:
        """One feature's ids, the lengths of its bags, and its weights."""
        first_bag, bag_count = self.spans[number].tolist()
        offsets = self.offsets[first_bag : first_bag + bag_count + 1]
        own_ids = slice(offsets[0], offsets[-1])
        lengths = offsets[1:] - offsets[:-1]
        return self.ids[own_ids], lengths, self.weights[own_ids]


@kernel
def offsets_of(lengths: Ints, ids: int) -> Ints:
    """The offsets of bags with these lengths.

    The result is empty if a length is negative, or if the lengths don't add up to the count `ids`.
    """
    offsets = np.zeros(len(lengths) + 1, np.int64)
    for i in range(len(lengths)):
        ids_left = ids - offsets[i]
        if not 0 <= lengths[i] <= ids_left:  # checked for each bag, so that the sum can't overflow
            return offsets[:0]
        offsets[i + 1] = offsets[i] + lengths[i]
    if offsets[-1] != ids:
        return offsets[:0]
    return offsets


def join(many: Sequence[Bags]) -> Bags:
    """Put different features together: the result has the features of each, one after another."""
    if len(many) == 1:
        return many[0]
    # Each one's offsets are kept whole, the closing one too. No span covers the bag that this leaves between.
    id_counts = np.array([len(bags.ids) for bags in many])
    offset_counts = np.array([len(bags.offsets) for bags in many])
    feature_counts = np.array([len(bags.spans) for bags in many])
    ids_before = id_counts.cumsum() - id_counts
    offsets_before = offset_counts.cumsum() - offset_counts

    ids = np.concatenate([bags.ids for bags in many])
    offsets = np.concatenate([bags.offsets for bags in many]) + ids_before.repeat(offset_counts)
    spans = np.concatenate([bags.spans for bags in many])
    spans[:, FIRST_BAG] += offsets_before.repeat(feature_counts)
    return Bags(ids, _joined_weights(many), offsets, spans)


def merge(many: Sequence[Bags]) -> Bags:
    """Batch requests that have the same features: each feature gets the first's bags, then the next's."""
    joined = join(many)
    spans_by_request = joined.spans.reshape(len(many), -1, 2)
    return Bags(*_regroup(joined.ids, joined.weights, joined.offsets, spans_by_request))


def _joined_weights(many: Sequence[Bags]) -> Floats:
    """If any has weights, those without get ones."""
    if not any(len(bags.weights) for bags in many):
        return NO_WEIGHTS
    weights = []
    for bags in many:
        if len(bags.weights):
            weights.append(bags.weights)
        else:
            weights.append(np.ones(len(bags.ids), np.float32))
    return np.concatenate(weights)


@kernel
def _regroup(
    ids: Ints, weights: Floats, offsets: Ints, spans_by_request: Ints
) -> tuple[Ints, Floats, Ints, Ints]:
    """The fields of new Bags, in which each feature is its spans in all the requests, laid end to end."""
    _, features, _ = spans_by_request.shape
    total_ids = 0
    total_bags = 0
    for first_bag, bag_count in spans_by_request.reshape(-1, 2):
        total_ids += offsets[first_bag + bag_count] - offsets[first_bag]
        total_bags += bag_count
    has_weights = len(weights) > 0
    total_weights = 0
    if has_weights:
        total_weights = total_ids

    new_ids = np.empty(total_ids, np.int64)
    new_weights = np.empty(total_weights, np.float32)
    new_offsets = np.zeros(total_bags + 1, np.int64)
    new_spans = np.zeros((features, 2), np.int64)
    ids_done = 0
    bags_done = 0
    for feature in range(features):
        new_spans[feature, FIRST_BAG] = bags_done
        for first_bag, bag_count in spans_by_request[:, feature]:
            for bag in range(first_bag, first_bag + bag_count):
                for i in range(offsets[bag], offsets[bag + 1]):
                    new_ids[ids_done] = ids[i]
                    if has_weights:
                        new_weights[ids_done] = weights[i]
                    ids_done += 1
                bags_done += 1
                new_offsets[bags_done] = ids_done
        new_spans[feature, BAG_COUNT] = bags_done - new_spans[feature, FIRST_BAG]
    return new_ids, new_weights, new_offsets, new_spans

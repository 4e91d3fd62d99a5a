"""The second stage of parsing: a canonical request is checked against an entry, and becomes a batch."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from tierserve.common.errors import LimitError, RequestError
from tierserve.serving.folder.manifest import BATCH, Axis, Entry, Feature, Tensor
from tierserve.serving.inputs.forms import CanonicalRequest, FormReader
from tierserve.serving.inputs.request_names import RequestNames
from tierserve.serving.inputs.values import Array
from tierserve.serving.messages import MAX_EXAMPLES, MAX_IDS, Query
from tierserve.tables.formats import Ints
from tierserve.tables.kernels.bags import Bags


class Batch(NamedTuple):
    """A checked request, ready to run."""

    size: int  # This is the number of examples.
    tensors: dict[str, Array]
    bags: Bags  # These are the entry's features, in its order.
    shared: frozenset[str]  # These inputs hold one example, which stands for all.


class Parser:
    """Turns queries for one entry into batches."""

    def __init__(self, entry: Entry) -> None:
        self._entry = entry
        self._forms = FormReader(entry)
        self._constrained_features = find_constrained_features(entry)

    def parse(self, query: Query, names: RequestNames | None = None) -> Batch:
        """Returns the batch that a query stands for, whichever form it is in.

        Without `names`, the query has row numbers where callers send names.

        Raises:
            RequestError: The query is not one that the entry takes.
            LimitError: The query has too many examples or ids.
        """
        request = self._forms.read(query, names)
        if self._entry.per_example:  # its numbers of ids are those of one example
            return check_request(request, self._entry, {})
        return check_request(request, self._entry, self._constrained_features)

    def check_example(self, example: Batch) -> None:
        """Checks the numbers of ids in one example, for an entry that runs one at a time.

        Raises:
            RequestError: A number is not one that the entry takes.
        """
        if not self._constrained_features:
            return
        axes = _AxisSizes(self._entry.ranges)
        for spec in self._entry.tensors:
            _check_named_axes(example.tensors[spec.name], spec, False, axes)
        id_counts = _id_counts(example.bags, 1)
        for position, feature in self._constrained_features.items():
            _check_id_count(feature, int(id_counts[position]), axes)


def check_request(request: CanonicalRequest, entry: Entry, constrained_features: dict[int, Feature]) -> Batch:
    """Checks a request's shapes, axes and limits.

    Args:
        request: The request, in canonical form.
        entry: The entry that it is for.
        constrained_features: The features whose number of ids the entry constrains, by their positions.

    Raises:
        RequestError: A size is not one that the entry takes, or two inputs disagree about one.
        LimitError: The request has too many examples or ids.
    """
    axes = _AxisSizes(entry.ranges)

    tensors = {}
    for spec in entry.tensors:
        shared = spec.name in request.shared
        array = _in_model_shape(request.tensors[spec.name], spec, shared)
        _check_named_axes(array, spec, shared, axes)
        tensors[spec.name] = array

    for group in request.groups:
        if not group.shared:
            axes.check(BATCH, group.bag_count, group.name, "examples")
        elif group.bag_count != 1:
            raise RequestError(f"'{group.name}' is shared, so it takes one bag, not {group.bag_count}.")
    size = axes.sizes.get(BATCH, 1)

    id_count = len(request.bags.ids)
    if request.shared or constrained_features:  # Few requests need their ids counted feature by feature.
        id_counts = _id_counts(request.bags, size)
        for position, feature in constrained_features.items():
            _check_id_count(feature, int(id_counts[position]), axes)
        id_count = int(id_counts.sum())
        for name, array in tensors.items():
            if name in request.shared:
                id_count += size * array.size
    if id_count > MAX_IDS:
        raise LimitError(
            f"{id_count:,} ids, with shared inputs repeated, are over the limit of {MAX_IDS:,} a request."
        )

    if size == 1:  # One example has nothing to share.
        return Batch(size, tensors, request.bags, frozenset())
    return Batch(size, tensors, request.bags, frozenset(request.shared))


class _AxisSizes:
    """The size of each named axis in one request. The first input that has an axis sets its size."""

    def __init__(self, ranges: dict[str, tuple[int, int]]) -> None:
        self.sizes: dict[str, int] = {}
        self._set_by: dict[str, str] = {}
        self._ranges = ranges

    def check(self, axis: str, size: int, name: str, unit: str, may_be_empty: bool = False) -> None:
        """Checks the size that the input `name` gives an axis. `unit` is what error messages count it in."""
        if axis in self.sizes:
            if size != self.sizes[axis]:
                raise RequestError(
                    f"'{name}' has {size} {unit}, but must match the {self.sizes[axis]} "
                    f"of '{self._set_by[axis]}'."
                )
            return

        if axis == BATCH and size > MAX_EXAMPLES:
            raise LimitError(f"'{name}' has {size:,} examples, over the limit of {MAX_EXAMPLES:,} a request.")
        if size == 0 and not may_be_empty:
            raise RequestError(f"'{name}' has no {unit}.")
        if axis in self._ranges:
            low, high = self._ranges[axis]
            if not low <= size <= high:
                raise RequestError(f"'{name}' has {size} {unit}, but the model takes {low} to {high}.")
        self.sizes[axis] = size
        self._set_by[axis] = name


def _in_model_shape(sent: Array, spec: Tensor, shared: bool) -> Array:
    """Adds the axes that a caller may leave out: a shared input's batch axis, and a last axis of size 1."""
    rank = len(spec.shape)
    array = sent
    if shared and array.ndim < rank:
        array = array[np.newaxis]
    if array.ndim == rank - 1 and spec.shape[-1] == 1:
        array = array[..., np.newaxis]

    if array.ndim != rank or (shared and len(array) != 1):
        raise _wrong_shape(sent, spec, shared)
    for number, axis in enumerate(spec.shape):
        if isinstance(axis, int) and array.shape[number] != axis:
            raise _wrong_shape(sent, spec, shared)
    return array


def _wrong_shape(sent: Array, spec: Tensor, shared: bool) -> RequestError:
    axes = spec.shape[1:] if shared else spec.shape
    wanted = ", ".join(map(str, axes))
    return RequestError(f"'{spec.name}' has shape {list(sent.shape)}, but the model takes [{wanted}].")


def _check_named_axes(array: Array, spec: Tensor, shared: bool, axes: _AxisSizes) -> None:
    for number, axis in enumerate(spec.shape):
        if isinstance(axis, int):
            continue
        if shared and number == 0:  # Its one example says nothing about the size of the batch.
            continue
        unit = "examples" if axis == BATCH else f"places on axis {number}"
        axes.check(axis, array.shape[number], spec.name, unit)


def _id_counts(bags: Bags, batch_size: int) -> Ints:
    """Returns each feature's number of ids. A shared feature's one bag counts once for each example."""
    first_bags, bag_counts = bags.spans.T
    ids_sent = bags.offsets[first_bags + bag_counts] - bags.offsets[first_bags]
    id_counts: Ints = ids_sent * (batch_size // bag_counts)
    return id_counts


def _check_id_count(feature: Feature, count: int, axes: _AxisSizes) -> None:
    if isinstance(feature.ids, str):
        axes.check(feature.ids, count, feature.name, "ids", may_be_empty=True)
    elif count != feature.ids:
        raise RequestError(
            f"'{feature.name}' has {count} ids, but must match the {feature.ids} of the model."
        )


def find_constrained_features(entry: Entry) -> dict[int, Feature]:
    """Returns, by position, the features whose number of ids is fixed, limited, or tied to another axis."""
    uses: Counter[Axis] = Counter(feature.ids for feature in entry.features)
    for tensor in entry.tensors:
        uses.update(tensor.shape)

    constrained = {}
    for position, feature in enumerate(entry.features):
        axis = feature.ids
        if isinstance(axis, int) or axis in entry.ranges or axis == BATCH or uses[axis] > 1:
            constrained[position] = feature
    return constrained

"""A query, checked against what an entry takes."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tierserve.common.errors import LimitError, RequestError, nearest, shown
from tierserve.serving.folder.manifest import BATCH, Axis, Entry, Feature, Tensor
from tierserve.serving.inputs.features import check_weighted, read_feature, read_keyed, read_plain_lists
from tierserve.serving.inputs.names import Flat, flatten, from_records
from tierserve.serving.inputs.values import Array, to_array
from tierserve.serving.messages import MAX_EXAMPLES, MAX_IDS, Query
from tierserve.tables.formats import Ints
from tierserve.tables.kernels.bags import NO_WEIGHTS, Bags, join

NO_BAGS = Bags(np.zeros(0, np.int64), NO_WEIGHTS, np.zeros(1, np.int64), np.zeros((0, 2), np.int64))


class Batch(NamedTuple):
    size: int
    tensors: dict[str, Array]
    bags: Bags  # the entry's features, in its order
    shared: frozenset[str]  # the inputs that hold one example, which stands for all


class Parser:
    def __init__(self, entry: Entry) -> None:
        self._entry = entry
        self._names = [feature.name for feature in entry.features]
        self._weighted = {feature.parameter for feature in entry.features if feature.weighted}
        self._parameters = list(dict.fromkeys(feature.parameter for feature in entry.features))
        self._name_set, self._keyed = set(self._names), [f"{name}.keys" for name in self._parameters]
        forms = [name for f in entry.features for name in (f.name, f"{f.parameter}.{f.key}")]
        self._alone = {
            *forms,
            *(f"{name}.values" for name in forms),
        }  # the keys of features that aren't packed
        self._numbers = list(range(len(self._names)))
        self._spans = lru_cache(64)(self._find_spans)
        named = [axis for tensor in entry.tensors for axis in tensor.shape] + [f.ids for f in entry.features]
        tied = {axis for axis in named if named.count(axis) > 1 or isinstance(axis, int)} | {
            BATCH,
            *entry.ranges,
        }
        self._counted = [(number, f) for number, f in enumerate(entry.features) if f.ids in tied]

    def parse(self, query: Query) -> Batch:
        if isinstance(query.inputs, list | tuple):
            inputs = from_records(query.inputs, self._name_set)
        else:
            inputs = flatten(query.inputs, "inputs")
        shared = flatten(query.shared, "shared")
        axes = _Axes(self._entry.ranges)
        once: list[str] = []
        tensors = {spec.name: self._tensor(spec, inputs, shared, axes, once) for spec in self._entry.tensors}
        bags = self._bags(inputs, shared, axes, once) if self._names else NO_BAGS
        size = axes.sizes.get(BATCH, (1, ""))[0]
        ids = len(bags.ids)
        if once or self._counted:
            counts = bags.offsets[bags.spans.sum(axis=1)] - bags.offsets[bags.spans[:, 0]]
            counts *= size // bags.spans[:, 1]  # a shared feature's one bag counts for each example
            ids = int(counts.sum()) + sum(size * tensors[name].size for name in once if name in tensors)
            for number, feature in self._counted:
                axes.check(feature.ids, int(counts[number]), feature.name, "ids")
        if ids > MAX_IDS:
            raise LimitError(
                f"{ids:,} ids, with shared inputs repeated, are over the limit of {MAX_IDS:,} a request."
            )
        return Batch(size, tensors, bags, frozenset(once if size > 1 else ()))

    def _tensor(self, spec: Tensor, inputs: Flat, shared: Flat, axes: "_Axes", once: list[str]) -> Array:
        name, rank = spec.name, len(spec.shape)
        if (name in inputs) == (name in shared):
            if f"{name}.lengths" in inputs:  # how Client sends rows of different lengths
                raise RequestError(f"'{name}' is not a regular array: pad its rows to one length.")
            raise _twice(name) if name in inputs else self._missing(name, inputs, shared)
        array = to_array((inputs if name in inputs else shared)[name], name, spec.dtype, spec.finite)
        if array.ndim == rank and spec.shape == (BATCH, *array.shape[1:]) and name in inputs:  # as most are
            axes.check(BATCH, len(array), name, "examples")
            return array
        is_shared, given = name in shared and spec.batch == "example", list(array.shape)
        if is_shared and array.ndim < rank:
            array = array[None]
        if array.ndim == rank - 1 and spec.shape[-1] == 1:
            array = array[..., None]
        fits = array.ndim == rank and not (is_shared and len(array) != 1)
        if not fits or any(
            isinstance(a, int) and a != n for a, n in zip(spec.shape, array.shape, strict=True)
        ):
            wanted = ", ".join(map(str, spec.shape[is_shared:]))
            raise RequestError(f"'{name}' has shape {given}, but the model takes [{wanted}].")
        for number in range(is_shared, rank):
            if isinstance(axis := spec.shape[number], str):
                axes.check(
                    axis,
                    array.shape[number],
                    name,
                    "examples" if axis == BATCH else f"places on axis {number}",
                )
        if is_shared:
            once.append(name)
        return array

    def _bags(self, inputs: Flat, shared: Flat, axes: "_Axes", once: list[str]) -> Bags:
        keys = inputs.keys()
        if not (shared or self._weighted) and keys >= self._name_set and keys.isdisjoint(self._keyed):
            values = [inputs[name] for name in self._names]
            if plain := read_plain_lists(values):
                axes.check(BATCH, len(values[0]), self._names[0], "examples")
                return plain
        pieces: list[Bags] = []
        found: list[int] = []  # the feature that each of the pieces' spans is
        for flat in (inputs, shared) if shared else (inputs,):
            for name, numbers, bags in self._pieces(flat, flat is shared):
                count = int(bags.spans[0, 1])
                if flat is not shared:
                    axes.check(BATCH, count, name, "examples")
                elif count == 1:
                    once += [self._names[number] for number in numbers]
                else:
                    raise RequestError(f"'{name}' is shared, so it takes one bag, not {count}.")
                pieces.append(bags)
                found += numbers
        if found == self._numbers:
            return join(pieces)
        for number, name in enumerate(self._names) if sorted(found) != self._numbers else ():
            if found.count(number) != 1:
                raise _twice(name) if number in found else self._missing(name, inputs, shared)
        joined = join(pieces)
        return joined._replace(spans=joined.spans[np.argsort(found)])

    def _pieces(self, flat: Flat, shared: bool) -> list[tuple[str, list[int], Bags]]:
        pieces = []
        for parameter in self._parameters:
            if f"{parameter}.keys" in flat:
                keys, bags = read_keyed(flat, parameter, parameter in self._weighted)
                numbers, spans = self._spans(parameter, keys, (len(bags.offsets) - 1) // len(keys))
                for number in numbers if parameter in self._weighted else ():
                    check_weighted(bags, self._entry.features[number])
                if numbers:
                    pieces.append((parameter, numbers, Bags(bags.ids, bags.weights, bags.offsets, spans)))
        for number, feature in () if self._alone.isdisjoint(flat) else enumerate(self._entry.features):
            if name := _given_as(feature, flat):
                pieces.append((name, [number], read_feature(flat, name, feature, shared)))
        return pieces

    def _find_spans(self, parameter: str, keys: tuple[str, ...], size: int) -> tuple[list[int], Ints]:
        places = {key: place for place, key in enumerate(keys)}
        mine = [
            (n, f) for n, f in enumerate(self._entry.features) if f.parameter == parameter and f.key in places
        ]
        return [n for n, _ in mine], np.array([[places[f.key] * size, size] for _, f in mine], np.int64)

    def _missing(self, name: str, inputs: Flat, shared: Flat) -> RequestError:
        known = {*self._names, *(tensor.name for tensor in self._entry.tensors)}
        sent = [key.removesuffix(".values") for key in (*inputs, *shared)]
        for flat in (inputs, shared):
            packed = (flat.get(f"{p}.keys") for p in self._parameters)  # not yet checked
            sent += [str(key) for keys in packed if isinstance(keys, list | tuple) for key in keys]
        guess = nearest(name, (key for key in sent if key not in known))
        hint = f"The nearest key sent is {shown(guess)}." if guess else "`describe` lists the inputs."
        return RequestError(f"The input '{name}' is missing. {hint}")


def _given_as(feature: Feature, flat: Flat) -> str | None:
    for name in (feature.name, f"{feature.parameter}.{feature.key}"):
        if f"{feature.parameter}.keys" in flat and name != feature.name:
            break
        if name in flat or (f"{name}.values" in flat and f"{name}.keys" not in flat):
            return name
    return None


def _twice(name: str) -> RequestError:
    return RequestError(f"'{name}' is given twice. Send it once, in 'inputs' or in 'shared'.")


class _Axes:
    """The size of each named axis in one request, and the input that first gave it."""

    def __init__(self, ranges: dict[str, tuple[int, int]]) -> None:
        self._ranges = ranges
        self.sizes: dict[Axis, tuple[int, str]] = {}

    def check(self, axis: Axis, size: int, name: str, unit: str) -> None:
        known, first = (
            (axis, "the model") if isinstance(axis, int) else self.sizes.setdefault(axis, (size, name))
        )
        if size != known:
            other = first if isinstance(axis, int) else f"'{first}'"
            raise RequestError(f"'{name}' has {size} {unit}, but must match the {known} of {other}.")
        if axis == BATCH and size > MAX_EXAMPLES:
            raise LimitError(f"'{name}' has {size:,} examples, over the limit of {MAX_EXAMPLES:,} a request.")
        if size == 0 and unit != "ids":
            raise RequestError(f"'{name}' has no {unit}.")
        if isinstance(axis, str) and axis in self._ranges:
            low, high = self._ranges[axis]
            if not low <= size <= high:
                raise RequestError(f"'{name}' has {size} {unit}, but the model takes {low} to {high}.")

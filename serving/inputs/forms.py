"""The first stage of parsing: any form that callers use becomes one canonical request.

docs/serving.md lists the forms. This stage finds each input and converts it. It refuses only what has no
canonical form, such as a missing input or text where a number belongs. `batch.py` checks all the sizes.
"""

from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np
from msgspec import Struct

from tierserve.common.errors import RequestError, nearest, shown
from tierserve.serving.folder.manifest import Entry, Feature, FeaturePart, Tensor
from tierserve.serving.inputs.features import (
    NO_SPANS,
    IdReader,
    from_bag_list,
    from_keyed_jagged,
    from_plain_lists,
    from_values_and_lengths,
    require_weights,
)
from tierserve.serving.inputs.fixed import check_fixed_arguments
from tierserve.serving.inputs.names import FlatInputs, flatten, flatten_records, part_names, split_part
from tierserve.serving.inputs.request_names import RequestNames
from tierserve.serving.inputs.values import Array, IrregularArrayError, irregular_array, to_array, to_ids
from tierserve.serving.messages import Query
from tierserve.tables.formats import Ints
from tierserve.tables.kernels.bags import NO_WEIGHTS, Bags, join

NO_BAGS = Bags(np.zeros(0, np.int64), NO_WEIGHTS, np.zeros(1, np.int64), NO_SPANS)


class FeatureGroup(Struct):
    """Features that a request gave together, each with the same number of bags."""

    name: str  # This is the name that the caller used, for error messages.
    positions: list[int]  # These are the features' places in the entry.
    bag_count: int
    shared: bool


class CanonicalRequest(Struct):
    """A request in the one form that the checks read. It has every input, but no size has been checked."""

    tensors: dict[str, Array]  # Each has the model's dtype, and the shape that it was sent in.
    bags: Bags  # These are the entry's features, in its order.
    groups: list[FeatureGroup]
    shared: set[str]  # These tensors and features were given once, for all examples.


class FormReader:
    """Turns queries for one entry into canonical requests."""

    def __init__(self, entry: Entry) -> None:
        self._fixed = entry.fixed
        self._tensors = entry.tensors
        self._features = entry.features
        self._feature_names = [feature.name for feature in entry.features]
        self._all_positions = list(range(len(entry.features)))
        self._parameters = list(dict.fromkeys(feature.parameter for feature in entry.features))
        self._weighted_parameters = {feature.parameter for feature in entry.features if feature.weighted}

        self._feature_of_key = {(feature.parameter, feature.key): feature.name for feature in entry.features}
        self._named_parameters = set()
        for feature in entry.features:
            if entry.vocabulary_of_input(feature.name):
                self._named_parameters.add(feature.parameter)

        # With these names, one set operation tells which forms a request uses.
        self._keys_names = {part_names(parameter).keys for parameter in self._parameters}
        self._single_feature_names: set[str] = set()
        for feature in entry.features:
            for name in (feature.name, _qualified_name(feature)):
                self._single_feature_names.update([name, part_names(name).values])

        # Callers send the same keys again and again.
        self._locate_keys = lru_cache(maxsize=64)(self._locate_keys_uncached)

    def read(self, query: Query, names: RequestNames | None) -> CanonicalRequest:
        """Returns the query in canonical form. Inputs that the model doesn't read are ignored.

        Without `names`, every id is a number, and is given to the model as it is.

        Raises:
            RequestError: An input is missing, is given twice, or can't be converted.
        """
        if isinstance(query.inputs, list | tuple):
            inputs = flatten_records(query.inputs, self._feature_names)
        else:
            inputs = flatten(query.inputs, "inputs")
        shared = flatten(query.shared, "shared")
        if self._fixed:
            check_fixed_arguments(self._fixed, inputs)
            check_fixed_arguments(self._fixed, shared)

        tensors = {}
        shared_names = set()
        for spec in self._tensors:
            tensors[spec.name] = self._read_tensor(spec, inputs, shared, names)
            if spec.name in shared and spec.batch == "example":
                shared_names.add(spec.name)

        bags, groups = self._read_features(inputs, shared, names)
        for group in groups:
            if group.shared:
                shared_names.update([self._feature_names[position] for position in group.positions])
        return CanonicalRequest(tensors, bags, groups, shared_names)

    def _read_tensor(
        self, spec: Tensor, inputs: FlatInputs, shared: FlatInputs, names: RequestNames | None
    ) -> Array:
        takes_names = bool(names and names.takes_names(spec.name))
        try:
            value = self._find_tensor(spec.name, inputs, shared)
            if names and takes_names:
                value = names.rows(spec.name, value, spec.name)
            return to_array(value, spec.name, spec.dtype, spec.finite)
        except IrregularArrayError as error:
            raise RequestError(f"{error} {_padding_advice(spec, takes_names)}") from None

    def _find_tensor(self, name: str, inputs: FlatInputs, shared: FlatInputs) -> object:
        if name in inputs and name not in shared:
            return inputs[name]
        if name in shared and name not in inputs:
            return shared[name]
        if part_names(name).lengths in inputs:  # This is how Client sends rows of different lengths.
            raise irregular_array(name)
        if name in inputs:
            raise _repeated_input(name)
        raise self._missing_input(name, inputs, shared)

    def _read_features(
        self, inputs: FlatInputs, shared: FlatInputs, names: RequestNames | None
    ) -> tuple[Bags, list[FeatureGroup]]:
        """Returns all the entry's features as one `Bags`, and the groups that they came in."""
        if not self._features:
            return NO_BAGS, []

        # The usual JSON request gives every feature under its own name, and can be read as one group.
        has_plain_features = not self._weighted_parameters and not self._named_parameters
        if has_plain_features and not shared and inputs.keys().isdisjoint(self._keys_names):
            plain = from_plain_lists(list(map(inputs.get, self._feature_names)))
            if plain is not None:
                bag_count = _bags_in(plain) // len(self._features)
                return plain, [
                    FeatureGroup(self._feature_names[0], self._all_positions, bag_count, shared=False)
                ]

        found = self._find_groups(inputs, names, shared=False)
        if shared:
            found += self._find_groups(shared, names, shared=True)

        pieces = []
        groups = []
        positions = []
        for bags, group in found:
            pieces.append(bags)
            groups.append(group)
            positions += group.positions
        if positions == self._all_positions:
            return join(pieces), groups

        if sorted(positions) != self._all_positions:
            for position, name in enumerate(self._feature_names):
                times_given = positions.count(position)
                if times_given == 0:
                    raise self._missing_input(name, inputs, shared)
                if times_given > 1:
                    raise _repeated_input(name)
        joined = join(pieces)
        spans_in_entry_order = joined.spans[np.argsort(positions)]
        return joined._replace(spans=spans_in_entry_order), groups

    def _find_groups(
        self, flat: FlatInputs, names: RequestNames | None, shared: bool
    ) -> list[tuple[Bags, FeatureGroup]]:
        """Reads each KeyedJaggedTensor, and then each feature that is given by itself."""
        found = []
        for parameter in self._parameters:
            if part_names(parameter).keys in flat:
                bags, group = self._read_keyed_jagged(flat, parameter, names, shared)
                if group.positions:
                    found.append((bags, group))

        if flat.keys().isdisjoint(self._single_feature_names):
            return found
        for position, feature in enumerate(self._features):
            name = _name_used_for(feature, flat)
            if name is None:
                continue
            read_ids: IdReader = to_ids
            if names and names.takes_names(feature.name):
                read_ids = partial(names.rows, feature.name)
            if name in flat:
                bags = from_bag_list(flat, name, feature.weighted, shared, read_ids)
            else:
                bags = from_values_and_lengths(flat, name, feature.weighted, shared, read_ids)
            require_weights(bags, feature)
            found.append((bags, FeatureGroup(name, [position], _bags_in(bags), shared)))
        return found

    def _read_keyed_jagged(
        self, flat: FlatInputs, parameter: str, names: RequestNames | None, shared: bool
    ) -> tuple[Bags, FeatureGroup]:
        weighted = parameter in self._weighted_parameters
        read_names = None
        if names and parameter in self._named_parameters:
            read_names = partial(self._read_keyed_names, names, parameter)
        keys, bags = from_keyed_jagged(flat, parameter, weighted, read_names)
        bag_count = _bags_in(bags) // len(keys)
        positions, spans = self._locate_keys(parameter, keys, bag_count)
        if weighted:
            for position in positions:
                require_weights(bags, self._features[position])
        group = FeatureGroup(parameter, positions, bag_count, shared)
        return Bags(bags.ids, bags.weights, bags.offsets, spans), group

    def _read_keyed_names(
        self,
        names: RequestNames,
        parameter: str,
        keys: Sequence[str],
        values: object,
        label: str,
        bounds: Ints,
    ) -> Ints:
        features = [self._feature_of_key.get((parameter, key)) for key in keys]
        return names.rows_of_keys(features, values, label, bounds)

    def _locate_keys_uncached(
        self, parameter: str, keys: tuple[str, ...], bag_count: int
    ) -> tuple[list[int], Ints]:
        """Returns the positions of the features that these keys give, and the span of each in their bags."""
        first_bags = {key: number * bag_count for number, key in enumerate(keys)}
        positions = []
        spans = []
        for position, feature in enumerate(self._features):
            if feature.parameter == parameter and feature.key in first_bags:
                positions.append(position)
                spans.append([first_bags[feature.key], bag_count])
        return positions, np.array(spans, np.int64)

    def _missing_input(self, name: str, inputs: FlatInputs, shared: FlatInputs) -> RequestError:
        known = set(self._feature_names)
        known.update(tensor.name for tensor in self._tensors)
        sent = self._names_sent(inputs) + self._names_sent(shared)
        guess = nearest(name, (key for key in sent if key not in known))
        if guess:
            return RequestError(f"The input '{name}' is missing. The nearest key sent is {shown(guess)}.")
        return RequestError(f"The input '{name}' is missing. `describe` lists the inputs.")

    def _names_sent(self, flat: FlatInputs) -> list[str]:
        """Returns every name by which the caller may have meant an input."""
        names = []
        for name in flat:
            owner, part = split_part(name)
            if owner and part is FeaturePart.VALUES:
                names.append(owner)
            else:
                names.append(name)
        for parameter in self._parameters:
            keys = flat.get(part_names(parameter).keys)
            if isinstance(keys, list | tuple):  # The keys may not have been checked yet.
                names.extend(map(str, keys))
        return names


def _padding_advice(spec: Tensor, takes_names: bool) -> str:
    if not spec.dtype.startswith(("int", "uint")):
        return "Pad them as in training."
    if spec.padding_id is None:
        filler = "the id that training used, which is usually 0"
    else:
        filler = f"the model's padding id, {spec.padding_id}"
    if takes_names:
        filler = f'the name, usually "", of {filler}'
    return f"Fill up the shorter ones with {filler}, on the same side as in training."


def _qualified_name(feature: Feature) -> str:
    return f"{feature.parameter}.{feature.key}"


def _name_used_for(feature: Feature, flat: FlatInputs) -> str | None:
    """Returns the name under which a feature is given by itself: its own, or 'PARAMETER.KEY'."""
    if _gives_one_feature(flat, feature.name):
        return feature.name
    if part_names(feature.parameter).keys in flat:  # The parameter is a whole KeyedJaggedTensor.
        return None
    qualified_name = _qualified_name(feature)
    if _gives_one_feature(flat, qualified_name):
        return qualified_name
    return None


def _gives_one_feature(flat: FlatInputs, name: str) -> bool:
    if name in flat:
        return True
    names = part_names(name)
    return names.values in flat and names.keys not in flat


def _bags_in(bags: Bags) -> int:
    return len(bags.offsets) - 1


def _repeated_input(name: str) -> RequestError:
    return RequestError(f"'{name}' is given twice. Send it once, in 'inputs' or in 'shared'.")

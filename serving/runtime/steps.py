"""Two kinds of step, ready to run: a batch of lookups on one device, and a graph on one engine."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tierserve.common.errors import ConditionError
from tierserve.serving.folder.manifest import Condition, FeaturePart, GraphStep, LookupStep, Source, Submodule
from tierserve.serving.inputs.features import checked_bags
from tierserve.serving.inputs.values import Array, for_kernel
from tierserve.serving.runtime.boundary import Arrivals, Boundary
from tierserve.serving.runtime.engines import load_engine
from tierserve.serving.runtime.faults import engine_failure
from tierserve.serving.runtime.tiers import Tiers
from tierserve.serving.runtime.values import FeatureParts, Values
from tierserve.tables.formats import Ints
from tierserve.tables.kernels.bags import Bags, join
from tierserve.tables.lookup import Lookups
from tierserve.tables.spec import Lookup

if TYPE_CHECKING:
    import torch


class Graph:
    """A piece of the dense part, or the code that computes ids."""

    def __init__(
        self, step: GraphStep, submodule: Submodule, boundary: Boundary, tiers: Tiers, threads: int
    ) -> None:
        self.submodule = submodule.name
        self._step = step
        self._inputs = boundary.arrivals(step.inputs, submodule.name)
        self._varying_inputs = {
            name for name in step.inputs if not boundary.is_constant(name, submodule.name)
        }
        self._gpu = tiers.torch_devices.get(submodule.location)
        saved = tiers.follower.store.exported.read(step.files[step.engine])
        self._engine = load_engine(step.engine, saved, self._gpu, threads)

    def run(self, values: Values) -> None:
        step = self._step
        runs_once = step.once and values.shared.issuperset(self._varying_inputs)
        inputs: list[Array] | list[torch.Tensor]
        if self._gpu is None:
            inputs = values.on_host(self._inputs, repeat_shared=not runs_once)
        else:
            inputs = values.on_gpu(self._inputs, self._gpu, repeat_shared=not runs_once)
        try:
            outputs = self._engine(inputs)
        except Exception as error:  # the engines' errors have no common base
            raise engine_failure(error) from error
        values.update(zip(step.outputs, outputs, strict=True))
        if runs_once:
            values.shared.update(step.outputs)
        for condition in step.conditions:
            if not values[condition.value]:
                raise _unmet(condition)


def _unmet(condition: Condition) -> ConditionError:
    inputs = ", ".join(f"'{name}'" for name in condition.inputs) or "the tables"
    return ConditionError(
        f"The model scores a request only if {condition.text}. That isn't so for this one: check {inputs}."
    )


class TableBatch:
    """Every lookup that one device does at one depth of the model, in one call."""

    def __init__(
        self, step: LookupStep, submodule: Submodule, boundary: Boundary, tiers: Tiers, parts: FeatureParts
    ) -> None:
        self.submodule = submodule.name
        self._follower = tiers.follower
        self._shards = tiers.shards[submodule.location]
        self._outputs = step.outputs
        self._inputs_of = {group.output: set(group.inputs) for group in step.groups}
        self._computed: list[_ComputedBags] = []
        self._shaped_like: dict[str, str] = {}  # the outputs that have a row for each place in these ids

        # Computed bags are numbered after the request's own features.
        features = []
        for group in step.groups:
            for lookup, source in zip(group.lookups, group.sources, strict=True):
                feature = _request_feature(lookup, source, parts)
                if feature is None:
                    feature = len(parts.names_of) + len(self._computed)
                    inputs = boundary.arrivals(source.names, submodule.name)
                    self._computed.append(_ComputedBags(lookup, source, inputs))
                    if lookup.pooling == "none":
                        self._shaped_like[group.output] = source.ids
                features.append(feature)
        self._lookups = Lookups(tiers.view, [group.lookups for group in step.groups], features)

    def run(self, values: Values) -> None:
        bags = values.batch.bags
        if self._computed:
            bags = join([bags, *(computed.bags(values) for computed in self._computed)])
        pooled = self._shards.run(self._follower.view, self._lookups, bags)
        values.update(zip(self._outputs, pooled, strict=True))
        for output, ids in self._shaped_like.items():
            _, dim = values[output].shape
            values[output] = values[output].reshape(*values[ids].shape, dim)
        if values.shared:
            for output, inputs in self._inputs_of.items():
                if inputs <= values.shared:
                    values.shared.add(output)


def _request_feature(lookup: Lookup, source: Source, parts: FeatureParts) -> int | None:
    """The number of the feature that a lookup reads just as the request gave it, if it reads one so."""
    ids = parts.by_name.get(source.ids)
    if ids is None or ids.part is not FeaturePart.VALUES:
        return None
    lengths = parts.by_name.get(source.lengths or "")
    if lookup.pooling != "none" and lengths != (ids.feature, FeaturePart.LENGTHS):
        return None
    if source.weights is not None and parts.by_name.get(source.weights) != (ids.feature, FeaturePart.WEIGHTS):
        return None
    return ids.feature


class _ComputedBags(NamedTuple):
    """A lookup whose ids come as a plain tensor: from the request, or from an earlier step."""

    lookup: Lookup
    source: Source
    inputs: Arrivals

    def bags(self, values: Values) -> Bags:
        names = self.inputs.names
        # If everything that it reads is shared, one example's rows stand for all.
        arrays = values.on_host(self.inputs, repeat_shared=not values.shared.issuperset(names))
        given = dict(zip(names, arrays, strict=True))

        ids = given[self.source.ids]
        if self.source.lengths is not None:
            lengths = given[self.source.lengths]
        elif self.lookup.pooling == "none":
            lengths = np.array([ids.size])
        else:
            lengths = np.full(len(ids), ids.shape[1])  # each row of the ids is a bag
        weights = None
        if self.source.weights is not None:
            weights = given[self.source.weights].reshape(-1)
        return checked_bags(self.lookup.feature, _flat_ints(ids), _flat_ints(lengths), weights)


def _flat_ints(array: Array) -> Ints:
    return for_kernel(array.astype(np.int64, copy=False).reshape(-1))

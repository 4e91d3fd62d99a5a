"""The two kinds of step, and the values that pass between them during one batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tierserve.common.errors import RequestError, UnavailableError
from tierserve.serving.folder.manifest import Entry, GraphStep, LookupStep, Source
from tierserve.serving.inputs.batch import Batch
from tierserve.serving.inputs.features import checked_bags
from tierserve.serving.inputs.values import Array, for_kernel
from tierserve.serving.runtime.engines import load_engine
from tierserve.serving.runtime.tiers import Tiers
from tierserve.tables.kernels.bags import Bags, join
from tierserve.tables.lookup import Lookups
from tierserve.tables.spec import Lookup

PARTS = ("values", "lengths", "weights")


def feature_parts(entry: Entry) -> dict[str, tuple[int, int]]:
    """For each name like 'user.lengths': the feature's number and the part's."""
    return {f"{f.name}.{part}": (n, p) for n, f in enumerate(entry.features) for p, part in enumerate(PARTS)}


class Values(dict[str, Any]):
    """By name: NumPy arrays on the host, torch tensors in a GPU submodule."""

    def __init__(self, batch: Batch, parts: dict[str, tuple[int, int]]) -> None:
        super().__init__(batch.tensors)
        self.batch, self._parts = batch, parts
        self.shared = set(batch.shared)  # those that hold one example, which stands for all
        if batch.shared:
            self.shared.update([f"{name}.{part}" for name in batch.shared for part in PARTS])

    def __missing__(self, name: str) -> Array:
        feature, part = self._parts[name]
        return self.batch.bags.feature(feature)[part]

    def on_host(self, names: Sequence[str], repeat: bool = True) -> list[Array]:
        values = [self[name] for name in names]
        for number, value in enumerate(values):
            if not isinstance(value, np.ndarray):
                from tierserve.tables.gpu.copies import fetch

                places = [n for n in range(number, len(values)) if not isinstance(values[n], np.ndarray)]
                for place, array in zip(places, fetch([values[n] for n in places]), strict=True):
                    values[place] = array
                break
        return self._repeated(names, values) if repeat and self.shared else values

    def on_device(self, names: Sequence[str], device: Any, repeat: bool) -> list[Any]:
        from tierserve.tables.gpu.copies import device_errors, send

        values = [self[name] for name in names]
        with device_errors():
            sent = iter(send([value for value in values if isinstance(value, np.ndarray)], device))
            values = [
                next(sent) if isinstance(v, np.ndarray) else v.to(device, non_blocking=True) for v in values
            ]
            return self._repeated(names, values) if repeat and self.shared else values

    def _repeated(self, names: Sequence[str], values: list[Any]) -> list[Any]:
        for number, (name, value) in enumerate(zip(names, values, strict=True)):
            if name in self.shared:
                tile = np.tile if isinstance(value, np.ndarray) else type(value).repeat
                values[number] = tile(value, (self.batch.size,) + (1,) * (value.ndim - 1))
        return values


class Graph:
    def __init__(self, step: GraphStep, device: Any, tiers: Tiers, threads: int) -> None:
        self._step, self._device = step, device
        self._run = load_engine(
            step.engine, tiers.view.files.exported.read(step.files[step.engine]), device, threads
        )

    def __call__(self, values: Values) -> None:
        step = self._step
        once = step.once and values.shared.issuperset(step.inputs)
        if self._device is None:
            inputs = values.on_host(step.inputs, not once)
        else:
            inputs = values.on_device(step.inputs, self._device, not once)
        try:
            outputs = self._run(inputs)
        except Exception as error:  # the engines' errors have no common base
            cause = str(error).strip().partition("\n")[0][-300:]
            if isinstance(error, MemoryError) or "CUDA" in cause or "allocate" in cause:
                raise UnavailableError(f"The model ran out of memory or lost its device: {cause}") from error
            raise RequestError(
                f"The model can't score these inputs, as the original couldn't: {cause}"
            ) from error
        values.update(zip(step.outputs, outputs, strict=True))
        if once:
            values.shared.update(step.outputs)


class TableBatch:
    """Every lookup that one device does at one depth of the model, in one call."""

    def __init__(self, step: LookupStep, device: str, tiers: Tiers, entry: Entry) -> None:
        self._needs = {g.output: {name for source in g.sources for name in source.names} for g in step.groups}
        self._shards = tiers.shards[device]
        self._computed: list[tuple[Lookup, Source]] = []
        self._shaped: dict[str, str] = {}  # the outputs that take the shape of their ids
        parts, sources = feature_parts(entry), []
        for group in step.groups:
            for lookup, source in zip(group.lookups, group.sources, strict=True):
                feature = _whole_feature(lookup, source, parts)
                if feature is None:
                    feature = len(entry.features) + len(self._computed)
                    self._computed.append((lookup, source))
                    if lookup.pooling == "none":
                        self._shaped[group.output] = source.ids
                sources.append(feature)
        self._lookups = Lookups(tiers.view, [group.lookups for group in step.groups], sources)
        self._outputs = step.outputs

    def __call__(self, values: Values) -> None:
        bags = values.batch.bags
        if self._computed:
            bags = join(
                [bags, *(_computed_bags(lookup, source, values) for lookup, source in self._computed)]
            )
        values.update(zip(self._outputs, self._shards.run(self._lookups, bags), strict=True))
        for output, ids in self._shaped.items():
            values[output] = values[output].reshape(*values[ids].shape, values[output].shape[1])
        if values.shared:
            values.shared.update(output for output, needs in self._needs.items() if needs <= values.shared)


def _whole_feature(lookup: Lookup, source: Source, parts: dict[str, tuple[int, int]]) -> int | None:
    """The feature's number, if the lookup reads one just as the request gave it."""
    feature, part = parts.get(source.ids, (0, None))
    lengths = lookup.pooling == "none" or parts.get(source.lengths or "") == (feature, 1)
    weights = source.weights is None or parts.get(source.weights) == (feature, 2)
    return feature if part == 0 and lengths and weights else None


def _computed_bags(lookup: Lookup, source: Source, values: Values) -> Bags:
    names = source.names
    given = dict(zip(names, values.on_host(names, not values.shared.issuperset(names)), strict=True))
    ids = given[source.ids]
    if source.lengths is not None:
        lengths = given[source.lengths]
    else:
        lengths = np.array([ids.size]) if lookup.pooling == "none" else np.full(len(ids), ids.shape[1])
    weights = None if source.weights is None else given[source.weights].reshape(-1)
    ids, lengths = (for_kernel(array.astype(np.int64, copy=False).reshape(-1)) for array in (ids, lengths))
    return checked_bags(lookup.feature, ids, lengths, weights)

"""Sparse features, in each form that a request may give them, as `Bags`."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np

from tierserve.common.errors import RequestError, shown
from tierserve.serving.folder.manifest import Feature
from tierserve.serving.inputs.names import Flat
from tierserve.serving.inputs.values import to_floats, to_ids, to_numpy
from tierserve.tables.formats import Ints
from tierserve.tables.kernels.bags import NO_WEIGHTS, Bags, offsets_of


def checked_bags(name: str, ids: Ints, lengths: Ints, weights: Any, spans: Ints | None = None) -> Bags:
    """Bags that kernels can trust. Without `spans`, they are one feature's."""
    if ids.ndim != 1 or lengths.ndim != 1:
        raise RequestError(f"'{name}': values and lengths must each be a flat list.")
    offsets = offsets_of(lengths, len(ids))
    if not len(offsets):
        raise RequestError(
            f"'{name}': lengths must be 0 or more and add up to the number of values, {len(ids)}."
        )
    if weights is None:
        weights = NO_WEIGHTS
    elif (weights := to_floats(weights, f"{name}.weights")).shape != ids.shape:
        raise RequestError(f"'{name}' has {len(ids)} values but weights of shape {list(weights.shape)}.")
    return Bags(ids, weights, offsets, np.array([[0, len(lengths)]]) if spans is None else spans)


def read_feature(flat: Flat, name: str, feature: Feature, shared: bool) -> Bags:
    """One feature, given under `name` as bags, or as its values, lengths and weights."""
    weights = flat.get(f"{name}.weights") if feature.weighted else None
    if name in flat:
        ids, lengths, inner = _from_bags(_one_bag(flat[name]) if shared else to_numpy(flat[name]), name)
        if feature.weighted and inner is not None:
            weights = inner
        elif weights is not None:
            weights = _from_rows(weights)
    else:
        ids = to_ids(flat[f"{name}.values"], f"{name}.values")
        given = flat.get(f"{name}.lengths", [ids.size] if shared else None)
        if given is None:
            raise RequestError(f"'{name}' has values but no lengths. Add the number of values in each bag.")
        lengths = to_ids(given, f"{name}.lengths")
    bags = checked_bags(name, ids, lengths, weights)
    check_weighted(bags, feature)
    return bags


def check_weighted(bags: Bags, feature: Feature) -> None:
    if feature.weighted and len(bags.weights) != len(bags.ids):
        raise RequestError(
            f"'{feature.name}' is a weighted feature. Send it as "
            '{"values": [...], "lengths": [...], "weights": [...]}.'
        )


def _one_bag(value: Any) -> Any:
    """A shared feature is one bag, and a list of one bag is taken too."""
    value = to_numpy(value)
    if isinstance(value, np.ndarray):
        return value if value.ndim == 2 else value.reshape(1, -1) if value.ndim < 2 else [value]
    nested = (
        isinstance(value, list | tuple) and value and (_is_list(value[0]) or isinstance(value[0], Mapping))
    )
    return value if nested else [value]


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def _from_rows(value: Any) -> Any:
    """Weights that are laid out as their bags are."""
    if value is None:
        return []
    if isinstance(value, list | tuple):
        return [leaf for row in value if row is not None for leaf in (row if _is_list(row) else [row])]
    return to_numpy(value).reshape(-1) if hasattr(value, "reshape") else [value]


def _from_bags(bags: Any, name: str) -> tuple[Ints, Ints, list[Any] | None]:
    if isinstance(bags, np.ndarray) and bags.dtype != object and bags.ndim in (1, 2):
        return (
            to_ids(bags, name).reshape(-1),
            np.full(len(bags), bags.shape[1] if bags.ndim == 2 else 1),
            None,
        )
    if not _is_list(bags):
        raise RequestError(
            f"'{name}' must be a list with one bag of ids for each example, not {shown(bags)}."
        )
    ids: list[Any] = []
    weights: list[Any] = []
    lengths = []
    for bag in bags:
        if isinstance(bag, Mapping):
            if "values" not in bag:
                raise RequestError(f"'{name}': a bag is a list of ids, or has 'values' and 'weights'.")
            weights.extend(_from_rows(bag.get("weights")))
            bag = bag["values"]
        members = [] if bag is None else list(to_numpy(bag)) if _is_list(bag) else [bag]
        ids += members
        lengths.append(len(members))
        if weights and len(weights) != len(ids):
            raise RequestError(f"'{name}': bag {len(lengths) - 1} needs one weight for each value.")
    flat = to_ids(ids, name)
    if flat.ndim != 1:
        raise RequestError(
            f"'{name}' is nested too deeply: it is a list of bags, and a bag is a list of ids."
        )
    return flat, np.array(lengths, np.int64), weights or None


def read_plain_lists(values: Sequence[Any]) -> Bags | None:
    """The usual JSON request in one go: every feature a list of as many lists of int64. Else None."""
    if set(map(type, values)) != {list} or len(set(map(len, values))) > 1:
        return None
    bags = list(chain.from_iterable(values))
    if set(map(type, bags)) != {list}:
        return None
    ids = list(chain.from_iterable(bags))
    if not set(map(type, ids)) <= {int}:
        return None
    try:
        array = np.fromiter(ids, np.int64, len(ids))
    except OverflowError:
        return None
    offsets = offsets_of(np.fromiter(map(len, bags), np.int64, len(bags)), len(ids))
    return Bags(array, NO_WEIGHTS, offsets, _even_spans(len(values), len(values[0])))


@lru_cache(64)
def _even_spans(features: int, size: int) -> Ints:
    return np.array([[feature * size, size] for feature in range(features)], np.int64)


def read_keyed(flat: Flat, parameter: str, weighted: bool) -> tuple[tuple[str, ...], Bags]:
    """A whole KeyedJaggedTensor: its keys, and its bags, whose spans are still to be chosen."""
    keys = flat[f"{parameter}.keys"]
    keys = keys.tolist() if isinstance(keys, np.ndarray) else keys
    if not isinstance(keys, list | tuple) or set(map(type, keys)) != {str} or len(set(keys)) != len(keys):
        raise RequestError(f"'{parameter}.keys' must be a list of feature names, each given once.")
    try:
        ids = to_ids(flat[f"{parameter}.values"], f"{parameter}.values")
        lengths = to_ids(flat[f"{parameter}.lengths"], f"{parameter}.lengths")
    except KeyError as missing:
        raise RequestError(f"{missing} is missing: '{parameter}' needs keys, values and lengths.") from None
    if lengths.size % len(keys):
        raise RequestError(
            f"'{parameter}' has {lengths.size} lengths, which its {len(keys)} keys can't share equally."
        )
    weights = flat.get(f"{parameter}.weights") if weighted else None
    return tuple(keys), checked_bags(parameter, ids, lengths.reshape(-1), weights, _NO_SPANS)


_NO_SPANS = np.zeros((0, 2), np.int64)

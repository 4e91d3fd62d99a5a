"""Read the map from raw ids to slots out of a TorchRec managed-collision module's state."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from tierserve.common.errors import ExportError
from tierserve.export.checkpoints import StoredTensor
from tierserve.tables import fallback

Owners = Iterator[tuple[npt.NDArray[np.int64], npt.NDArray[np.int64]]]

CHUNK_SLOTS = 1 << 20
MCH_FREE = 2**63 - 1  # the raw id in MCH's free slots


class IdMap(NamedTuple):
    """How a module maps raw ids, taken after its input_hash_func, to slots in eval mode."""

    rule: Literal["mch", "hashzch"]
    params: list[int]  # of tables.fallback
    drops: bool  # unseen ids leave their bag
    owners: Callable[[], Owners]  # chunks of (raw ids, slots); no id or slot comes twice


def id_map(module: torch.nn.Module, state: Mapping[str, StoredTensor]) -> IdMap:
    """`state` holds the module's own state-dict entries. The module, which may be on meta, gives settings."""
    for kind in type(module).__mro__:
        if build := _RULES.get(kind.__name__):
            return build(module, state)
    raise ExportError(f"Can't export a {type(module).__name__}. Ids may be managed by {' or '.join(_RULES)}.")


def _mch(module: Any, state: Mapping[str, StoredTensor]) -> IdMap:
    ids, slots = state["_mch_sorted_raw_ids"], state["_mch_remapped_ids_mapping"]
    # The checkpoint, not the module, knows how the table was sharded in training.
    segments = [edge for edge in state["_output_segments_tensor"].whole().tolist() if edge >= 0]
    if segments[:1] != [0] or segments[-1] != ids.shape[0] or segments != sorted(set(segments)):
        raise ExportError(
            f"{ids.name} has {ids.shape[0]} slots, but its ranks' slots are bounded by {segments[:10]}. "
            "Export the unsharded model, with a checkpoint of all ranks."
        )
    params = fallback.mch_params(module.input_size(), segments)
    return IdMap("mch", params, False, partial(_mch_owners, ids, slots, segments, np.array(params)))


def _mch_owners(
    ids: StoredTensor, slots: StoredTensor, segments: list[int], params: fallback.Params
) -> Owners:
    for start, stop in pairwise(segments):
        # To MCH the marker of a free slot is an id like any other: it finds its rank's first free slot.
        seeks_free = fallback.fallback_slot(fallback.MCH, params, MCH_FREE) == stop - 1
        for first in range(start, stop, CHUNK_SLOTS):
            rows = torch.arange(first, min(first + CHUNK_SLOTS, stop))
            keys = ids.take(rows).numpy()
            owned = keys != MCH_FREE
            if (fallback.fallback_slots(fallback.MCH, params, keys[owned]) != stop - 1).any():
                raise ExportError(
                    f"{ids.name} holds ids on ranks that the model would not send them to. "
                    "Build the model with the input_hash_size that it was trained with."
                )
            if seeks_free and not owned.all():
                owned[owned.argmin()], seeks_free = True, False
            yield keys[owned], slots.take(rows).numpy()[owned]


def _hashzch(module: Any, state: Mapping[str, StoredTensor]) -> IdMap:
    identities, segments = state["_hash_zch_identities"], list(module._output_segments)
    buckets = int(state["_hash_zch_bucket"].whole()) if "_hash_zch_bucket" in state else module.buckets()
    if buckets != len(segments) - 1 or segments[-1] != identities.shape[0]:
        raise ExportError(
            f"{identities.name} has {identities.shape[0]} slots in {buckets} buckets, but the model has "
            f"{segments[-1]} in {len(segments) - 1}. Build it unsharded, with total_num_buckets as trained."
        )
    _check_hash(identities.name)
    reserved, drops = max(module.get_reserved_slots_per_bucket(), 0), module._disable_fallback
    divides = module.input_mapper._inference_dispatch_div_train_world_size
    params = fallback.hashzch_params(module.input_size(), segments, divides, reserved, drops)
    owners = partial(_hashzch_owners, identities, segments, reserved, module._max_probe, np.array(params))
    return IdMap("hashzch", params, drops, owners)


def _check_hash(name: str) -> None:
    """With another hash than FBGEMM's, every trained id would seem out of place, and lose its row."""
    keys, size = torch.arange(-32, 32) * (2**57 + 1), 1_000_003
    free = torch.full((1, 1), -1).expand(size, 1)
    theirs, _ = torch.ops.fbgemm.zero_collision_hash(keys, free, 1, circular_probe=True, readonly=True)
    params = np.array(fallback.hashzch_params(0, [0, size], divides=False, reserved=0, drops=False))
    if not np.array_equal(theirs, fallback.fallback_slots(fallback.HASHZCH, params, keys.numpy())):
        raise ExportError(f"This FBGEMM hashes the ids of {name} in a new way. Export with FBGEMM 1.8.")


def _hashzch_owners(
    identities: StoredTensor, segments: list[int], reserved: int, max_probe: int, params: fallback.Params
) -> Owners:
    for bucket, (start, stop) in enumerate(pairwise(segments)):
        size = stop - reserved - start
        probes = min(max_probe, size)
        for first in range(0, size, CHUNK_SLOTS):
            rows = start + torch.arange(first - probes, min(first + CHUNK_SLOTS, size)) % size
            window = identities.take(rows)[:, 0].numpy()
            yield fallback.hashzch_owners(params, bucket, start + first, window, probes)


_RULES = {"MCHManagedCollisionModule": _mch, "HashZchManagedCollisionModule": _hashzch}

"""The slot that TorchRec's managed-collision modules give an id that they have never seen.

A rule's `params` are int64 values, built by `mch_params` or `hashzch_params`.
"""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
from numba import njit

MCH = 1
HASHZCH = 2
DROPPED = -2  # the id leaves its bag

Params = npt.NDArray[np.int64]

_BLOCK, _DIVIDES, _RESERVED, _DROPS, _SEGMENTS = range(5)  # positions in params
_U = np.uint64


def mch_params(input_hash_size: int, segments: Sequence[int]) -> list[int]:
    """`segments` holds each training rank's first slot, then the number of slots."""
    return hashzch_params(input_hash_size, segments, divides=False, reserved=0, drops=False)


def hashzch_params(
    input_hash_size: int, segments: Sequence[int], divides: bool, reserved: int, drops: bool
) -> list[int]:
    """`segments` bounds the buckets, and the last `reserved` slots of each are for unseen ids.

    With `divides`, an id is hashed and stored without the part that chose its bucket.
    """
    block = min(-(-input_hash_size // (len(segments) - 1)), 2**63 - 1)
    return [block, int(divides), reserved, int(drops), *segments]


@njit(cache=True)
def fallback_slot(rule: int, params: Params, key: int) -> int:
    """The slot for an id that owns none, or DROPPED."""
    if rule == MCH:
        return int(params[_SEGMENTS + _rank(params, key) + 1] - 1)
    if params[_DROPS]:
        return DROPPED
    bucket, identity = _dispatch(params, key)
    stop = params[_SEGMENTS + bucket + 1]
    size = params[_RESERVED] or stop - params[_SEGMENTS + bucket]
    return int(stop - size + np.int64(_hash(identity) % _U(size)))


@njit(cache=True)
def fallback_slots(rule: int, params: Params, keys: npt.NDArray[np.int64]) -> npt.NDArray[np.int64]:
    slots = np.empty(len(keys), np.int64)
    for i in range(len(keys)):
        slots[i] = fallback_slot(rule, params, keys[i])
    return slots


@njit(cache=True)
def hashzch_owners(
    params: Params, bucket: int, first: int, identities: npt.NDArray[np.int64], probes: int
) -> tuple[npt.NDArray[np.int64], npt.NDArray[np.int64]]:
    """The raw ids whose probing ends in a bucket's slots from `first` on, and those slots.

    `identities` starts `probes` slots earlier, wrapping around. An identity owns nothing if no id is sent
    to it, if it lies too far from its hash, or if a copy of it is probed sooner.
    """
    start = params[_SEGMENTS + bucket]
    size = params[_SEGMENTS + bucket + 1] - start - params[_RESERVED]
    keys, slots = np.empty(len(identities), np.int64), np.empty(len(identities), np.int64)
    count = 0
    for i in range(probes, len(identities)):
        identity, slot = identities[i], first + i - probes
        key = _undivided(params, bucket, identity)
        distance = (slot - start - np.int64(_hash(identity) % _U(size))) % size
        if distance >= probes or _dispatch(params, key) != (bucket, identity) or not _in_range(params, key):
            continue
        if identity not in identities[i - distance : i]:
            keys[count], slots[count] = key, slot
            count += 1
    return keys[:count], slots[:count]


@njit(cache=True)
def _rank(params: Params, key: int) -> int:
    """As FBGEMM's block_bucketize_sparse_features, which takes ids as unsigned."""
    ranks, block, unsigned = _U(len(params) - _SEGMENTS - 1), _U(params[_BLOCK]), _U(key)
    return int(np.int64(unsigned // block if unsigned < block * ranks else unsigned % ranks))


@njit(cache=True)
def _in_range(params: Params, key: int) -> bool:
    block = params[_BLOCK]
    return bool(block == 0 or 0 <= key // block < len(params) - _SEGMENTS - 1)


@njit(cache=True)
def _dispatch(params: Params, key: int) -> tuple[int, int]:
    """An id's bucket and identity. TorchRec fails past input_hash_size; here the buckets repeat."""
    buckets, block = len(params) - _SEGMENTS - 1, params[_BLOCK]
    if block == 0:
        return key % buckets, (key // buckets if params[_DIVIDES] else key)
    return key // block % buckets, (key % block if params[_DIVIDES] else key)


@njit(cache=True)
def _undivided(params: Params, bucket: int, identity: int) -> int:
    if not params[_DIVIDES]:
        return identity
    buckets, block = len(params) - _SEGMENTS - 1, params[_BLOCK]
    return int(identity * buckets + bucket if block == 0 else bucket * block + identity)


@njit(cache=True)
def _hash(identity: int) -> np.uint64:
    """MurmurHash3 x64 128, seed 0, of the id and eight zero bytes, with its halves folded by xor."""
    mixed = _rotated(_U(identity) * _U(0x87C37B91114253D5), 31) * _U(0x4CF5AD432745937F)
    low = _rotated(mixed, 27) * _U(5) + _U(0x52DCE729)
    high = (low * _U(5) + _U(0x38495AB5)) ^ _U(16)
    low = (low ^ _U(16)) + high
    low, high = _avalanche(low), _avalanche(high + low)
    low += high
    return _U(low ^ (high + low))


@njit(cache=True)
def _rotated(value: np.uint64, bits: int) -> np.uint64:
    return (value << _U(bits)) | (value >> _U(64 - bits))


@njit(cache=True)
def _avalanche(value: np.uint64) -> np.uint64:
    value = (value ^ (value >> _U(33))) * _U(0xFF51AFD7ED558CCD)
    value = (value ^ (value >> _U(33))) * _U(0xC4CEB9FE1A85EC53)
    return value ^ (value >> _U(33))

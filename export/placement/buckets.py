"""Cut a table into buckets, and give each tier its buckets as one shard."""

import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import groupby
from typing import NamedTuple

from tierserve.common.errors import ExportError, shown
from tierserve.export.passes.quantize import FILE_BYTES
from tierserve.tables.spec import Shard, bucket_start

MAX_BUCKETS = 50_000
_FINEST = 200  # buckets that are ever needed for the sake of shares alone


class Tier(NamedTuple):
    device: str
    share: Fraction | int | None  # of the table; or a count of buckets; or the rest


def bucket_count(table: str, tiers: list[Tier], asked: int | None, rows: int, row_bytes: int) -> int:
    """As asked; else the fewest that suit the shares and keep a bucket within FILE_BYTES."""
    counted = [tier.share for tier in tiers if type(tier.share) is int]
    all_counted = len(counted) == len(tiers)
    if asked is None and not counted:
        step = min(_FINEST, math.lcm(*(Fraction(tier.share or 1).denominator for tier in tiers[:-1])))
        return min(rows, max(len(tiers), step * -(-rows * row_bytes // (step * FILE_BYTES))))
    if asked is None and not all_counted:
        raise ExportError(
            f"The placement of table '{table}' counts buckets. Give `buckets` for it too, or write % after "
            "each share."
        )
    asked = sum(counted) if asked is None else asked
    least = sum(counted) + len(tiers) - len(counted)
    if type(asked) is not int or not 1 <= asked <= MAX_BUCKETS:
        raise ExportError(
            f"Table '{table}' can't have {shown(asked)} buckets. Give a number from 1 to {MAX_BUCKETS:,}."
        )
    if asked < least or (all_counted and asked != least):
        raise ExportError(
            f"Table '{table}' has buckets={asked}, but its placement takes {least}. Change one of them."
        )
    return min(asked, rows)


def cut(tiers: list[Tier], buckets: int, rows: int) -> tuple[Shard, ...]:
    """Shares are taken in order, in whole buckets, at least one each. The last tier takes the rest."""
    tiers = tiers[:buckets]  # a table may have fewer rows than its placement has tiers
    shards, first = [], 0
    for number, (device, share) in enumerate(tiers, 1):
        count = buckets - first - (len(tiers) - number)
        if share is not None and number < len(tiers):
            wanted = share if isinstance(share, int) else math.floor(share * buckets + Fraction(1, 2))
            count = min(count, max(1, wanted))
        start, end = (bucket_start(bucket, buckets, rows) for bucket in (first, first + count))
        shards.append(Shard(device, start, end - start, first, count))
        first += count
    return tuple(shards)


def shards_of(devices: Sequence[str], rows: int) -> tuple[Shard, ...]:
    """From each bucket's device."""
    return cut([Tier(device, len(list(run))) for device, run in groupby(devices)], len(devices), rows)


def shares_of(shards: Sequence[Shard]) -> list[Tier]:
    """The tiers that give the same proportions with any number of buckets."""
    buckets = sum(shard.buckets for shard in shards)
    return [Tier(shard.device, Fraction(shard.buckets, buckets)) for shard in shards]

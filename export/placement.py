"""A table's placement as users write it, 'cuda=12.5%,cpu=25%,ssd', and the shards that it means."""

import math
import re
from fractions import Fraction
from typing import NamedTuple

from tierserve.export.passes.quantize import FILE_BYTES
from tierserve.tables.errors import ExportError, shown
from tierserve.tables.spec import Shard, bucket_start

MAX_BUCKETS = 50_000
_FINEST = 200  # buckets that are ever needed for the sake of shares alone
_TIER = re.compile(r"(cpu|ram|ssd|(?:cuda|gpu)(?::\d{1,3})?)(?:\s*=\s*(\d+(?:\.\d+)?)\s*(%?))?")


class Tier(NamedTuple):
    device: str
    share: Fraction | int | None  # of the table; or a count of buckets; or the rest


def parse_device(device: object) -> str:
    name = str(device).strip().lower().replace("gpu", "cuda")
    if not re.fullmatch(r"cpu|cuda(:\d{1,3})?", name):
        raise ExportError(f"{shown(device)} is not a device for the dense part. Use cpu, cuda or cuda:N.")
    return name if name == "cpu" else f"cuda:{int(name.partition(':')[2] or 0)}"


def parse_placement(table: str, text: object, dense_device: str = "cpu") -> list[Tier]:
    """A bare 'cuda' is the dense part's GPU."""

    def wrong(problem: str) -> ExportError:
        return ExportError(
            f"The placement {shown(text)} of table '{table}' {problem}. Write it like 'cuda=12.5%,cpu=25%,ssd': "
            "each tier but the last has a share, or a number of buckets."
        )

    tiers = []
    for item in str(text).lower().split(","):
        match = _TIER.fullmatch(item.strip())
        if not match or (match[2] and not match[3] and "." in match[2]):
            raise wrong(f"has {shown(item.strip())}, which is not cpu, ssd, cuda or cuda:N with a share")
        device = {"ram": "cpu", "gpu": "cuda"}.get(match[1], match[1])
        if device == "cuda" and dense_device != "cpu":
            device = dense_device
        share = match[2] and (Fraction(match[2]) / 100 if match[3] else int(match[2]))
        if share == 0:
            raise wrong("has a share of zero")
        tiers.append(Tier(device if device == "ssd" else parse_device(device), share))
    if any(tier.share is None for tier in tiers[:-1]):
        raise wrong("leaves a tier without a share")
    total = sum(tier.share for tier in tiers if isinstance(tier.share, Fraction))
    if total > 1 or (total == 1 and tiers[-1].share is None):
        raise wrong("gives out more than the whole table")
    if all(isinstance(tier.share, Fraction) for tier in tiers) and total < Fraction(99, 100):
        raise wrong(f"covers only {float(total):.0%} of it")
    return tiers


def bucket_count(table: str, tiers: list[Tier], asked: int | None, rows: int, row_bytes: int) -> int:
    """As asked; else the fewest that suit the shares and keep a bucket within FILE_BYTES."""
    if asked is None:
        counted = [tier.share for tier in tiers if type(tier.share) is int]
        if len(counted) == len(tiers):
            return min(rows, sum(counted))
        if counted:
            raise ExportError(
                f"The placement of table '{table}' counts buckets, so give `buckets` for it too."
            )
        step = min(_FINEST, math.lcm(*(Fraction(tier.share or 1).denominator for tier in tiers[:-1])))
        asked = step * -(-rows * row_bytes // (step * FILE_BYTES))
    elif type(asked) is not int or not len(tiers) <= asked <= MAX_BUCKETS:
        raise ExportError(
            f"Table '{table}' can't have {shown(asked)} buckets. Give a whole number from {len(tiers)}, "
            f"one for each of its tiers, to {MAX_BUCKETS:,}."
        )
    return min(asked, rows)


def cut(tiers: list[Tier], buckets: int, rows: int) -> tuple[Shard, ...]:
    """Shares are taken in order, in whole buckets, at least one each. The last tier takes the rest."""
    tiers = tiers[:buckets]  # a table may have fewer rows than its placement has tiers
    shards, first = [], 0
    for number, tier in enumerate(tiers):
        count = buckets - first - (len(tiers) - 1 - number)
        if tier.share is not None and number < len(tiers) - 1:
            wanted = (
                tier.share
                if isinstance(tier.share, int)
                else math.floor(tier.share * buckets + Fraction(1, 2))
            )
            count = min(count, max(1, wanted))
        start, end = (bucket_start(bucket, buckets, rows) for bucket in (first, first + count))
        shards.append(Shard(tier.device, start, end - start, first, count))
        first += count
    return tuple(shards)

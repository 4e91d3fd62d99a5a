"""A table's placement as users write it, 'cuda=12.5%,cpu=25%,ssd', and the shards that it means."""

import re
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from tierserve.common.errors import ExportError, shown
from tierserve.export.placement.buckets import Tier
from tierserve.tables.spec import Shard

MAX_SHARDS = 256  # of one table: a lookup searches them in turn
_SHARE = re.compile(r"(\d{1,9})|(\d{1,3}(?:\.\d{1,20})?|\.\d{1,20})\s*%")


class _Spelling(NamedTuple):
    """A kind of device that can hold shards."""

    spellings: tuple[str, ...]
    label: str  # in messages
    instance: str = ""  # a pattern for what follows the colon, if there are several of this kind
    default: str = ""  # the instance that is meant without a colon


KINDS = {
    "cuda": _Spelling(("cuda", "gpu"), "cuda, cuda:N", r"0|[1-9]\d{0,2}", "0"),
    "cpu": _Spelling(("cpu", "ram"), "cpu"),
    "ssd": _Spelling(("ssd",), "ssd"),
    "remote": _Spelling(
        ("remote",), "remote:NAME, remote:NAME:ssd", r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}(:ssd)?"
    ),
}


def device_named(text: object, dense_device: str = "cpu") -> str | None:
    """The device's one spelling, if it is a device. A bare 'cuda' is the dense part's GPU."""
    word, colon, instance = (part.strip() for part in str(text).partition(":"))
    for name, kind in KINDS.items():
        if word.lower() not in kind.spellings:
            continue
        if not colon and dense_device.startswith(f"{name}:"):
            return dense_device
        if re.fullmatch(kind.instance, instance := instance if colon else kind.default):
            return f"{name}:{instance}" if instance else name
    return None


def parse_device(device: object) -> str:
    name = device_named(device)
    if name is None or name.partition(":")[0] not in ("cpu", "cuda"):
        raise ExportError(f"{shown(device)} is not a device for the dense part. Use cpu, cuda or cuda:N.")
    return name


def parse_placement(table: str, text: object, dense_device: str = "cpu") -> list[Tier]:
    def wrong(problem: str) -> ExportError:
        return ExportError(
            f"The placement {shown(text)} of table '{table}' {problem}. Write it like "
            "'cuda=12.5%,cpu=25%,ssd': each tier but the last has a share, or a number of buckets."
        )

    tiers = []
    for item in str(text).split(","):
        name, equals, amount = (part.strip() for part in item.partition("="))
        if not (device := device_named(name, dense_device)):
            raise wrong(f"has {shown(name)}, which is none of {', '.join(k.label for k in KINDS.values())}")
        if not (match := _SHARE.fullmatch(amount)) and equals:
            raise wrong(f"has {shown(amount)}, which is neither a percentage nor a whole number")
        tiers.append(Tier(device, match and (int(match[1]) if match[1] else Fraction(match[2]) / 100)))
    if problem := _fault(tiers):
        raise wrong(problem)
    return tiers


def _fault(tiers: list[Tier]) -> str | None:
    shares = [tier.share for tier in tiers]
    total = sum(share for share in shares if isinstance(share, Fraction))
    if len(tiers) > MAX_SHARDS:
        return f"has over {MAX_SHARDS} tiers"
    if 0 in shares:
        return "has a share of zero"
    if None in shares[:-1]:
        return "leaves a tier without a share"
    if total > 1 or (total == 1 and not all(isinstance(share, Fraction) for share in shares)):
        return "gives out more than the whole table"
    if all(isinstance(share, Fraction) for share in shares) and total < Fraction(99, 100):
        return f"covers only {float(total):.0%} of it"
    return None


def text_of(shards: Sequence[Shard]) -> str:
    """The placement that gives just these shards, with their number of buckets."""
    return ",".join([*(f"{shard.device}={shard.buckets}" for shard in shards[:-1]), shards[-1].device])

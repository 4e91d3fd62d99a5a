"""Explain to the user why the planner placed a table as it did."""

from collections import Counter

import numpy as np

from tierserve.export.placement.syntax import display_name
from tierserve.export.placement.traffic import Traffic
from tierserve.tables.devices import Device, DeviceKind
from tierserve.tables.spec import Table


def explain_table(table: Table, fastest_first: list[Device], traffic: Traffic | None) -> str:
    """Say where the table lies and why, and how busy it is in the sample if there is one."""
    reason = _explain_devices(table, fastest_first)
    if traffic is not None:
        reason += " " + _explain_traffic(table, fastest_first, traffic)
    return reason


def explain_ranking(traffic: Traffic | None) -> str:
    """Say how the planner ranked the rows of all tables."""
    rule = "The busiest rows go first: those with most lookups per byte"
    if traffic is None:
        return f"{rule}, with each feature taken to be as busy as any other."
    return f"{rule}, in the sample."


def _explain_devices(table: Table, fastest_first: list[Device]) -> str:
    rows_on = Counter[Device]()
    for shard in table.shards:
        rows_on[shard.location] += shard.rows
    used = [device for device in fastest_first if device in rows_on]
    slowest = used[-1]
    faster_devices = fastest_first[: fastest_first.index(slowest)]
    faster = " and ".join(map(display_name, faster_devices))

    shares = [f"{_percent(rows_on[device] / table.data.rows)} {display_name(device)}" for device in used]
    if _only_growth_is_off_gpu(table) and fastest_first[0].kind is DeviceKind.CUDA:
        return f"{', '.join(shares)}. Its last bucket is on the host, since it grows and a GPU shard can't."
    if len(used) > 1:
        return f"{', '.join(shares)}. It is cut, since {faster} can't hold it all beside busier rows."
    home = display_name(slowest)
    if faster_devices:
        return f"whole in {home}, since what busier rows leave of {faster} is too small for it."
    return f"whole in {home}, the fastest memory on offer, where it fits."


def _only_growth_is_off_gpu(table: Table) -> bool:
    host_buckets = sum(shard.buckets for shard in table.shards if shard.device_type is not DeviceKind.CUDA)
    return table.grows and host_buckets == 1


def _explain_traffic(table: Table, fastest_first: list[Device], traffic: Traffic) -> str:
    first_rows = [shard.row_offset for shard in table.shards]
    lookups_by_shard = traffic.lookups_between(table.name, np.array([*first_rows, table.data.rows]))
    lookups_on = Counter[Device]()
    for shard, lookups in zip(table.shards, lookups_by_shard, strict=True):
        lookups_on[shard.location] += int(lookups)

    total = lookups_on.total()
    per_kb = np.format_float_positional(1024 * total / table.data.size, 3, fractional=False, trim="-")
    sentence = f"The sample has {total:,} lookups of it, {per_kb} a KB"
    if len(table.shards) == 1 or total == 0:
        return f"{sentence}."
    shares = []
    for device in fastest_first:
        if lookups_on[device]:
            shares.append(f"{_percent(lookups_on[device] / total)} to {display_name(device)}")
    return f"{sentence}: {', '.join(shares)}."


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"

"""What a placement takes of each device's memory, with all its workers."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tierserve.common.errors import ExportError
from tierserve.common.sizes import format_size
from tierserve.export.capture.captured import Captured
from tierserve.tables.kernels.cache import OVERHEAD_BYTES, WAYS
from tierserve.tables.spec import Table

Needs = Mapping[str, Counter[str]]  # bytes by device, and by what they are for


class _Holding(NamedTuple):
    """How a kind of device holds a shard in memory."""

    per_worker: bool
    align_bytes: int


_HOLDINGS = {"cuda": _Holding(True, 16), "cpu": _Holding(False, 1)}


class Host(NamedTuple):
    """What a plan is made for."""

    limits: Mapping[str, int]  # bytes, for the devices that have a budget
    workers: int
    dense_device: str
    dense_bytes: int

    def cost(self, device: str, size: int) -> int:
        """Of a shard of this size. On a device that isn't memory, nothing."""
        if not (holding := _HOLDINGS.get(device.partition(":")[0])):
            return 0
        return (size + -size % holding.align_bytes) * (self.workers if holding.per_worker else 1)

    def needs(self, tables: Iterable[Table], cache_bytes: int) -> Needs:
        needs: dict[str, Counter[str]] = defaultdict(Counter, {device: Counter() for device in self.limits})
        needs[self.dense_device]["dense weights"] = self.workers * self.dense_bytes
        for table in tables:
            for shard in table.shards:
                if cost := self.cost(shard.device, shard.rows * table.data.row_bytes):
                    needs[shard.device]["rows"] += cost
            if table.keys:
                needs["cpu"]["id maps"] += table.keys.cells.size
            if table.bytes_on("ssd"):
                needs["cpu"]["SSD caches"] = self.workers * cache_bytes
        return needs

    def check(self, needs: Needs) -> None:
        problems = [
            f"{title(device)} is short by {format_size(total - limit)} ({total - limit:,} bytes): it has "
            f"{format_size(limit)}, and needs {_itemized(needs[device])}."
            for device, limit in self.limits.items()
            if (total := needs[device].total()) > limit
        ]
        if problems:
            raise ExportError(
                f"The plan doesn't fit, with {self._workers}. {' '.join(problems)} Raise the budget, or ask "
                "for fewer workers, a smaller cache, or fewer rows in that memory."
            )

    def summary(self, needs: Needs) -> list[str]:
        lines = []
        for device, parts in needs.items():
            limit = f" of {format_size(self.limits[device])}" if device in self.limits else ""
            lines.append(f"{title(device)} with {self._workers}: {_itemized(parts, limit)}.")
        return lines

    @property
    def _workers(self) -> str:
        return f"{self.workers} worker{'s' * (self.workers > 1)}"


def title(device: str) -> str:
    return {"cpu": "RAM", "ssd": "SSD"}.get(device, device)


def dense_bytes(captured: Iterable[Captured]) -> int:
    """Each entry loads its own copy of the weights that it uses."""
    weights = [(node, value) for each in captured for node, value in each.graph().weights.items()]
    return sum(getattr(value, "nbytes", 0) for node, value in weights if node.users)


def smallest_cache_bytes(tables: Iterable[Table]) -> int:
    """A cache has at least one set for each size of row."""
    return sum(WAYS * (size + OVERHEAD_BYTES) for size in {table.data.row_bytes for table in tables})


def _itemized(parts: Counter[str], limit: str = "") -> str:
    items = ", ".join(f"{what} {format_size(size)}" for what, size in parts.most_common() if size)
    return format_size(parts.total()) + limit + (f" ({items})" if items else "")

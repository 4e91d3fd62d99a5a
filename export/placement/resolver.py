"""From what the user asked to a plan. Export and reshard both place their tables here.

For each table the first of these decides: `placement`, the plan file, the planner if there are
budgets, where the table lies already, and RAM.
"""

from collections.abc import Collection, Mapping, Sequence

from msgspec.structs import replace

from tierserve.common.errors import ExportError, RequestError, shown
from tierserve.common.sizes import parse_size
from tierserve.export.capture.captured import Captured
from tierserve.export.options import by_table
from tierserve.export.placement.buckets import Tier, bucket_count, cut, shares_of
from tierserve.export.placement.budget import Host, dense_bytes
from tierserve.export.placement.options import PlacementOptions, Size
from tierserve.export.placement.plan_file import Plan, PlanFile, read_plan
from tierserve.export.placement.planner import Planner
from tierserve.export.placement.sample import as_requests, count_lookups
from tierserve.export.placement.syntax import device_named, parse_device, parse_placement
from tierserve.export.placement.traffic import Traffic
from tierserve.serving.folder.generations import files_of
from tierserve.serving.folder.manifest import Manifest
from tierserve.serving.servers.torchserve.server import MAX_WORKERS, worker_count
from tierserve.serving.settings import Settings
from tierserve.tables.devices import Device
from tierserve.tables.spec import Shard, Table

DEFAULT_CACHE_BYTES = 256 << 20


class PlacementResolver:
    def __init__(self, options: PlacementOptions, former: Manifest | None = None) -> None:
        """Checks all that can be checked without the model. `former` is the generation to start from."""
        self._options = options
        self._file = PlanFile() if options.plan is None else read_plan(options.plan)
        self._requests = None if options.sample is None else as_requests(options.sample)
        asked = self._file.device if options.device is None else options.device
        self.device = parse_device(asked) if asked is not None else former.device if former else "cpu"
        self._limits = _gpu_limits(options.gpu_memory, self.device)
        if asked is None and self.device == "cpu":  # whoever offers a GPU wants the dense part on it
            self.device = next((gpu for gpu, limit in self._limits.items() if limit), "cpu")
        self.dense_device = Device.parse(self.device)
        if options.ram is not None:
            self._limits["cpu"] = _size("ram", options.ram)
        cache = self._file.cache if options.cache is None else options.cache
        self._cache_bytes = None if cache is None else _size("cache", cache)
        self._former_cache_bytes = former.cache_bytes if former else DEFAULT_CACHE_BYTES
        if options.workers is not None and options.workers not in range(1, MAX_WORKERS + 1):
            raise ExportError(
                f"workers: give a number from 1 to {MAX_WORKERS}, not {shown(options.workers)}."
            )

    def plan(
        self,
        tables: Sequence[Table],
        captured: Mapping[str, Captured],
        unused: Collection[str] = (),
        traffic: Traffic | None = None,
    ) -> Plan:
        """The tables need no files yet. Globs may also name the `unused` tables, which are left out."""
        tables, buckets = self._pinned(tables, [*(table.name for table in tables), *unused])
        devices = [
            self.device,
            *filter(self._limits.get, self._limits),
            *(shard.device for table in tables for shard in table.shards),
        ]
        workers = int(self._options.workers or worker_count(None, any(d.startswith("cuda") for d in devices)))
        host = Host(self._limits, workers, self.device, dense_bytes(captured.values()))
        planner = Planner(host, tables, buckets, traffic)
        cache_bytes = self._cache_bytes
        if cache_bytes is None:
            most = max(DEFAULT_CACHE_BYTES, self._former_cache_bytes)
            cache_bytes = planner.cache_bytes(most) if "cpu" in self._limits else self._former_cache_bytes
        placed = planner.place(cache_bytes)
        host.check(needs := host.needs(placed, cache_bytes))
        reasons, summary = planner.reasons(placed), host.summary(needs)
        if reasons:
            basis = "in the sample" if traffic else "with each feature taken to be as busy as any other"
            summary.append(f"The busiest rows go first: those with most lookups per byte, {basis}.")
        return Plan(self.device, cache_bytes, {t.name: t.shards for t in placed}, reasons, tuple(summary))

    def place(
        self,
        manifest: Manifest,
        captured: Mapping[str, Captured],
        settings: Settings,
        unused: Collection[str] = (),
    ) -> tuple[Manifest, Plan]:
        """The manifest with its tables placed, by the sample if there is one, and no entries yet."""
        traffic = count_lookups(self._requests, manifest, captured, settings) if self._requests else None
        plan = self.plan(manifest.tables, captured, unused, traffic)
        tables = [replace(table, shards=plan.shards[table.name]) for table in manifest.tables]
        if traffic:
            files, hot = files_of(settings.folder_path), traffic.hot_rows(tables, plan.cache_bytes)
            blobs = {name: files.put([rows.tobytes()], "hot") for name, rows in hot.items()}
            tables = [replace(table, hot_rows=blobs.get(table.name)) for table in tables]
            if count := sum(map(len, hot.values())):
                plan = plan._replace(
                    summary=(*plan.summary, f"The {count:,} busiest SSD rows warm each cache.")
                )
        placed = replace(
            manifest, device=plan.device, cache_bytes=plan.cache_bytes, tables=tuple(tables), entries={}
        )
        return placed, plan

    def _pinned(self, tables: Sequence[Table], names: list[str]) -> tuple[list[Table], dict[str, int | None]]:
        """The tables, without shards if they are the planner's to place; and the buckets asked for."""
        texts = by_table("placement", self._options.placement, names)
        buckets = by_table("buckets", self._options.buckets, names)
        file_texts = by_table(str(self._options.plan), self._file.placement, names)
        file_buckets = by_table(str(self._options.plan), self._file.buckets, names)

        def shards(table: Table) -> tuple[Shard, ...]:
            name, asked = table.name, buckets[table.name]
            if texts[name] is not None:
                return _cut(table, parse_placement(name, texts[name], self.device), asked)
            if file_texts[name] is not None:
                base = _cut(table, parse_placement(name, file_texts[name], self.device), file_buckets[name])
            elif self._limits:
                return ()
            else:
                base = table.shards or _cut(table, [Tier("cpu", None)], None)
            return base if asked is None else _cut(table, shares_of(base), asked)

        return [replace(table, shards=shards(table)) for table in tables], buckets


def _cut(table: Table, tiers: list[Tier], asked: int | None) -> tuple[Shard, ...]:
    rows = table.data.rows
    return cut(tiers, bucket_count(table.name, tiers, asked, rows, table.data.row_bytes), rows)


def _gpu_limits(given: Size | Mapping[str, Size] | None, dense_device: str) -> dict[str, int]:
    limits = {}
    for name, size in (
        {} if given is None else given if isinstance(given, Mapping) else {"cuda": given}
    ).items():
        gpu = device_named(name, dense_device)
        if not gpu or not gpu.startswith("cuda"):
            raise ExportError(f"gpu_memory: {shown(name)} is not a GPU. Name one like cuda:1.")
        if gpu in limits:
            raise ExportError(f"gpu_memory: {gpu} is given twice. Give each GPU one size.")
        limits[gpu] = _size("gpu_memory", size)
    return limits


def _size(option: str, size: Size) -> int:
    try:
        return parse_size(size)
    except RequestError as error:
        raise ExportError(f"{option}: {error}") from None

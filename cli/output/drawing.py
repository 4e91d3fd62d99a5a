"""A manifest, drawn for a terminal of 80 columns. Colour adds nothing that the characters don't say."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from rich.console import Console
from rich.text import Text

from tierserve.cli.output.text import printable
from tierserve.common.sizes import format_size
from tierserve.serving.folder.manifest import MAIN, Crossing, Entry, GraphStep, LookupStep, Manifest, Tensor
from tierserve.tables.spec import Shard, Table

_BAR_CELLS = 32
_BAR_COLUMN = 46
_SHARD_ROW = "{:<12} {:>14} {:>14} {:>14} {:>7} {:>8}"


class _Look(NamedTuple):
    label: str
    cell: str
    ascii_cell: str
    colour: str


_LOOKS = {
    "cuda": _Look("GPU", "█", "#", "green"),
    "cpu": _Look("RAM", "▒", "=", "cyan"),
    "ssd": _Look("SSD", "░", ".", "yellow"),
    "remote": _Look("remote", "~", "~", "magenta"),
}
_BATCH_INFO = {"example": "a row per example", "request": "once per request", "constant": "constant"}


class Page:
    """Prints lines that wrap under their own indent. Text is never read as markup."""

    def __init__(self) -> None:
        self._console = Console(markup=False, emoji=False, highlight=False)
        self.ascii_only = self._console.options.ascii_only

    def line(self, text: str | Text = "", indent: int = 0, style: str = "") -> None:
        text = text if isinstance(text, Text) else Text(one_line(text), style)
        width = max(20, min(self._console.width, 120) - indent)
        lines = [text] if text.cell_len <= width else text.wrap(self._console, width - 2)
        for number, line in enumerate(lines):
            line.rstrip()
            self._console.print(Text(" " * (indent + 2 * bool(number))) + line, soft_wrap=True)

    def heading(self, text: str) -> None:
        self.line()
        self.line(text, style="bold")

    def section(self, title: str, lines: Iterable[str]) -> None:
        for number, line in enumerate(lines):
            if number == 0:
                self.heading(title)
            self.line(line, 2)


def one_line(text: str) -> str:
    return printable(text).replace("\n", r"\n").replace("\t", r"\t")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def print_manifest(manifest: Manifest, version: int | None = None) -> None:
    page = Page()
    live = "" if version is None else f", version {version}"
    page.line(f"Export {manifest.export}, generation {manifest.generation}{live}", style="bold")
    for name, entry in manifest.entries.items():
        title = "" if name == MAIN else f" of the entry '{name}'"
        page.heading(f"Submodules{title}")
        _submodules(page, entry)
        page.heading(f"Boundary{title}")
        _boundary(page, entry)
    print_tables(page, manifest)
    page.section("Notes", manifest.notes)


def _submodules(page: Page, entry: Entry) -> None:
    page.line(" -> ".join(["request", *(sub.name for sub in entry.submodules), "response"]), 2)
    for submodule in entry.submodules:
        page.line(f"{submodule.name}, on {submodule.device}", 2, "bold")
        for number, step in enumerate(submodule.steps, 1):
            what = _graph(step) if isinstance(step, GraphStep) else "; ".join(_lookups(step))
            page.line(f"{number}. {what} -> {', '.join(step.outputs)}", 4)


def _graph(step: GraphStep) -> str:
    once = ", once if its inputs are shared" if step.once else ""
    return f"graph, {step.engine} engine ({format_size(step.files[step.engine].size)}{once})"


def _lookups(step: LookupStep) -> Iterator[str]:
    tables: dict[str, dict[str, None]] = defaultdict(dict)
    for lookup in (lookup for group in step.groups for lookup in group.lookups):
        tables[lookup.kernel][lookup.table] = None
    return (f"lookup, {kernel} kernel: {', '.join(names)}" for kernel, names in tables.items())


def _boundary(page: Page, entry: Entry) -> None:
    ways: dict[tuple[str, str], list[Crossing]] = defaultdict(list)
    for crossing in entry.boundary:
        if crossing.source != crossing.target:
            ways[crossing.source, crossing.target].append(crossing)
    owners = {f"{f.name}.{part}": f.name for f in entry.features for part in ("values", "lengths", "weights")}
    outputs = dict(zip(entry.results, (output.name for output in entry.outputs), strict=True))
    for (source, target), crossings in ways.items():
        page.line(f"{source} -> {target}", 2, "bold")
        tensors = [crossing.tensor for crossing in crossings]
        if features := dict.fromkeys(owners[t.name] for t in tensors if t.name in owners):
            page.line(f"{', '.join(features)}: jagged ids, a bag per example", 4)
        for tensor in (tensor for tensor in tensors if tensor.name not in owners):
            name = outputs[tensor.name] if target == "response" else tensor.name
            page.line(f"{name}: {_tensor(tensor)}", 4)
    merging = f"never merged, since {entry.unmergeable}" if entry.unmergeable else "merged into batches"
    page.line(f"Requests are {merging}.", 2)


def _tensor(tensor: Tensor) -> str:
    batch = _BATCH_INFO.get(tensor.batch) or f"jagged, by the lengths of {tensor.feature}"
    return f"{tensor.dtype} [{', '.join(map(str, tensor.shape))}], {batch}"


def print_tables(page: Page, manifest: Manifest) -> None:
    page.heading("Tables")
    page.line(_SHARD_ROW.format("device", "row offset", "rows", "bucket offset", "buckets", "size"), 4, "dim")
    for table in manifest.tables:
        _table(page, table)
    legend = []
    for kind, look in _LOOKS.items():
        if size := sum(table.bytes_on(kind) for table in manifest.tables):
            legend.append(_cells(page, kind, 1) + Text(f" {look.label} {format_size(size)}"))
    page.line()
    page.line(Text("   ").join(legend), 2)
    if any(table.bytes_on("ssd") for table in manifest.tables):
        page.line(f"Each worker has an SSD row cache of {format_size(manifest.cache_bytes)}.", 2)


def _table(page: Page, table: Table) -> None:
    shape = f"  {table.data.rows:,} x {table.dim} {table.dtype}"
    title = Text.assemble((one_line(table.name), "bold"), shape)
    if title.cell_len >= _BAR_COLUMN - 2:
        page.line(title, 2)
        page.line(_bar(page, table.shards), _BAR_COLUMN)
    else:
        page.line(title + Text(" " * (_BAR_COLUMN - 2 - title.cell_len)) + _bar(page, table.shards), 2)
    for shard in table.shards:
        numbers = (f"{n:,}" for n in (shard.row_offset, shard.rows, shard.bucket_offset, shard.buckets))
        page.line(
            _SHARD_ROW.format(shard.device, *numbers, format_size(shard.rows * table.data.row_bytes)), 4
        )
    if remarks := list(_remarks(table)):
        page.line("; ".join(remarks), 4, "dim")


def _remarks(table: Table) -> Iterator[str]:
    if table.keys:
        yield f"key-value ({table.keys.rule}), with an id map of {format_size(table.keys.cells.size)}"
    if table.missing != "error":
        yield f"ids without a row: {table.missing}"
    if table.read_only:
        yield "read-only"
    if table.hot_rows and table.bytes_on("ssd"):
        yield f"the cache starts warm, with {counted(table.hot_rows.size // 8, 'row')}"


def _bar(page: Page, shards: Sequence[Shard]) -> Text:
    """To scale, except that even the smallest shard gets a cell."""
    bar, buckets = Text(), sum(shard.buckets for shard in shards)
    for number, shard in enumerate(shards, 1):
        end = round(_BAR_CELLS * (shard.bucket_offset + shard.buckets) / buckets)
        end = min(end, _BAR_CELLS - (len(shards) - number))
        bar += _cells(page, shard.device_type, max(1, end - len(bar)))
    return bar


def _cells(page: Page, device_type: str, count: int) -> Text:
    look = _LOOKS[device_type]
    return Text.assemble(((look.ascii_cell if page.ascii_only else look.cell) * count, look.colour))

"""A checksum of what every id gives at one version, whatever the slots, tiers and compactions."""

from collections.abc import Iterator

import numpy as np
import xxhash

from tierserve.common.errors import RequestError
from tierserve.serving.folder.generations import read_manifest
from tierserve.serving.runtime.tiers import new_view
from tierserve.serving.settings import Settings
from tierserve.tables.formats import Bytes, Ints
from tierserve.tables.kernels.idmap import OWNERS
from tierserve.tables.kernels.locate import read_rows
from tierserve.tables.spec import Table
from tierserve.tables.store.view import View

_CHUNK_ROWS = 1 << 16


def digest(settings: Settings, at: int | None = None) -> tuple[str, int]:
    """The digest and its version. It reads every row, takes no lock, and may run beside a server."""
    manifest = read_manifest(settings.folder_path)
    view = new_view(manifest, settings).open()
    version = view.version if at is None else at
    if version != view.version:
        view = _past(view, version)
    checksum = xxhash.xxh3_128()
    for table in sorted(view.tables, key=lambda table: table.name):
        checksum.update(table.name.encode())
        for chunk in _content(view, table):
            checksum.update(chunk.tobytes())
    return checksum.hexdigest(), version


def _past(latest: View, version: int) -> View:
    snapshots = latest.updates.snapshots()
    if not snapshots[0].version <= version <= latest.version:
        raise RequestError(
            f"Can't digest version {version}: "
            f"the versions kept are {snapshots[0].version} to {latest.version}."
        )
    return latest.past(snapshots, min(version, latest.log.version))


def _content(view: View, table: Table) -> Iterator[Bytes]:
    part = view.numbers[table.name]
    # A managed table's trained rows count even without an owner: ids without a row fall back on them.
    yield from _range(view, part, 0, table.reserved_rows if table.keys else table.data.rows)
    if table.keys:
        ids, slots = _owners(view, table)
        yield ids.view(np.uint8)
        for start in range(0, len(slots), _CHUNK_ROWS):
            yield read_rows(view.layout, part, slots[start : start + _CHUNK_ROWS])


def _owners(view: View, table: Table) -> tuple[Ints, Ints]:
    """A key-value table's ids in order, and their slots."""
    part, count = int(view.layout.tables[view.numbers[table.name]]["cells"]), table.data.rows
    hashed = (cells.view(np.int64) for cells in _range(view, part, OWNERS + count, OWNERS + 3 * count))
    slots = np.concatenate([cells[cells != 0] - 1 for cells in hashed])
    ids = read_rows(view.layout, part, OWNERS + slots).view(np.int64).reshape(-1)
    order = np.argsort(ids)
    return ids[order], slots[order]


def _range(view: View, part: int, start: int, end: int) -> Iterator[Bytes]:
    for first in range(start, end, _CHUNK_ROWS):
        yield read_rows(view.layout, part, np.arange(first, min(first + _CHUNK_ROWS, end)))

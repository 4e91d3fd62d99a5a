"""A rollback as a write. Replicas keep different snapshots, so the one asked sends the former rows."""

import numpy as np

from tierserve.common.errors import LimitError
from tierserve.common.sizes import format_size
from tierserve.serving.inputs.writes import MAX_WRITE_BYTES
from tierserve.tables.formats import Ints
from tierserve.tables.kernels.locate import read_rows
from tierserve.tables.store.changes import Write
from tierserve.tables.store.log import LogReader
from tierserve.tables.store.replay import past_view
from tierserve.tables.store.state import Snapshot
from tierserve.tables.store.writer import Writer


def undoing(writer: Writer, to: int) -> Write:
    """The rows and id-map cells of version `to` that differ now. It suits the present version only."""
    snapshots, view = writer.restorable(to), writer.view
    past, written = (
        past_view(writer.follower.store, snapshots, min(to, view.log_version)),
        _written_since(writer, snapshots, to),
    )
    keys, rows = [], []
    for number, part in enumerate(view.layout.parts):
        within = written[(written >= part["first_key"]) & (written < part["first_key"] + part["rows"])]
        then, now = (read_rows(v.layout, number, within - part["first_key"]) for v in (past, view))
        differ = (then != now).any(axis=1)
        keys.append(within[differ])
        rows.append(then[differ].reshape(-1))
    if (size := sum(array.nbytes for array in [*keys, *rows])) > MAX_WRITE_BYTES:
        raise LimitError(
            f"Rolling back to version {to} takes {format_size(size)} of rows, over the replicas' limit of "
            f"{format_size(MAX_WRITE_BYTES)}. Go back in several steps."
        )
    return Write([], stored=(np.concatenate(keys), np.concatenate(rows)))


def _written_since(writer: Writer, snapshots: list[Snapshot], to: int) -> Ints:
    start = max(snapshot.version for snapshot in snapshots if snapshot.version <= to)
    log, end = LogReader(writer.follower.store.updates.folder, start), writer.follower.log.version
    keys = [record.keys for record in log.read(end) if record.stamp.version > to]
    if log.version < end:
        raise log.damage()
    return np.unique(np.concatenate([np.zeros(0, np.int64), *keys]))

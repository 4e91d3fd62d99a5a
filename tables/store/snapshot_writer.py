"""Make the next snapshot, and with it the list of snapshots that the catalog will have."""

from collections import Counter

import msgspec

from tierserve.tables.store.compaction import Compaction
from tierserve.tables.store.open_files import open_snapshot
from tierserve.tables.store.pacing import Pacer
from tierserve.tables.store.policy import Policy
from tierserve.tables.store.replay import RowStore
from tierserve.tables.store.retention import Rebase, snapshots_to_keep
from tierserve.tables.store.state import Snapshot
from tierserve.tables.store.view import View, view_of


def write_snapshot(
    store: RowStore, view: View, snapshot: Snapshot, earlier: list[Snapshot], policy: Policy, pacer: Pacer
) -> list[Snapshot]:
    """Writes the files of a new snapshot. Nothing is served from them until the catalog names them.

    Args:
        store: Where the rows lie.
        view: The rows that the snapshot is to have.
        snapshot: The new snapshot, without its rows.
        earlier: The catalog's snapshots.
        policy: It says how much to do, and what to keep.
        pacer: It is told of the progress.

    Returns:
        The snapshots to keep, with the new one last.

    Raises:
        FolderError: A file that rows are copied from is damaged.
    """
    blobs = store.updates.blobs
    compaction = Compaction(view, blobs, policy, pacer)
    snapshot = compaction.write(snapshot)
    used_files = [view.files, open_snapshot(store.tables, store.exported, blobs, snapshot, view.files)]

    rebase = Rebase(view, snapshot, compaction.changed_rows, blobs)
    kept = []
    for older in snapshots_to_keep([*earlier, snapshot], store.updates, policy)[:-1]:
        if rebase.replaced_files(older):
            older_files = open_snapshot(store.tables, store.exported, blobs, older, view.files)
            older = rebase.apply(view_of(store.tables, older_files)._replace(snapshot=older))
            used_files.append(older_files)
            used_files.append(open_snapshot(store.tables, store.exported, blobs, older, older_files))
        kept.append(older)

    for file in {file for files in used_files for file in files.stored_files()}:
        file.evict_ssd_rows()

    written = Counter(earlier[-1].written_bytes) + compaction.bytes_written + rebase.bytes_written
    return [*kept, msgspec.structs.replace(snapshot, written_bytes=dict(written))]

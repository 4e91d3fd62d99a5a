"""Keep the rollback window: which older snapshots stay, and how they take little space.

An older snapshot would keep a second copy of every file that is rewritten after it. So it is moved onto the
new file, with one run that holds its own bytes for the rows that differ. It still has the very same rows.
"""

from collections import Counter
from collections.abc import Iterator

import msgspec
import numpy as np

from tierserve.tables.formats import Ints
from tierserve.tables.store.blobs import Blobs
from tierserve.tables.store.packs import NewRun, write_pack
from tierserve.tables.store.policy import Policy
from tierserve.tables.store.state import Snapshot, Updates, with_fewer_runs
from tierserve.tables.store.updated_rows import read_file_rows, union
from tierserve.tables.store.view import View

MAX_SNAPSHOTS = 16


def snapshots_to_keep(snapshots: list[Snapshot], updates: Updates, policy: Policy) -> list[Snapshot]:
    """Returns the few of these snapshots from which the whole rollback window can be replayed.

    They lie half a window apart, so the log that is kept is about one and a half windows at most.

    Args:
        snapshots: At least two, oldest first. The last is always kept.
        updates: The folder that holds their log.
        policy: It gives the size of the window.
    """
    oldest, *middle, latest = snapshots
    kept = [oldest]
    for snapshot in middle:
        is_rollback = snapshot.undoes is not None  # No replay of the log gives a rollback's rows.
        if is_rollback or 2 * updates.log_bytes(kept[-1].version, snapshot.version) >= policy.rollback_bytes:
            kept.append(snapshot)
    kept.append(latest)
    # The oldest can go once the log after the next one fills the window by itself.
    while len(kept) > 1 and updates.log_bytes(kept[1].version) >= policy.rollback_bytes:
        del kept[0]
    return kept[-MAX_SNAPSHOTS:]


class Rebase:
    """Moves older snapshots onto the files that one step of compaction has rewritten.

    Args:
        view: The rows that the step stored.
        stored: The snapshot that it made of them.
        changed_rows: For each file that it rewrote, the rows that it put in.
        blobs: Where the snapshots' files lie.
    """

    def __init__(self, view: View, stored: Snapshot, changed_rows: dict[int, Ints], blobs: Blobs) -> None:
        self._view = view
        self._stored = stored
        self._changed_rows = changed_rows
        self._blobs = blobs
        self.bytes_written: Counter[int] = Counter()  # by the part's number

    def replaced_files(self, older: Snapshot) -> list[int]:
        """The numbers of the files that the step has replaced, and that this snapshot would keep."""
        if older.delta is not None:
            return []  # a snapshot of format 1 stays as it is, until it leaves the window
        numbers = []
        for number in self._changed_rows:
            blob = older.rewritten.get(number)
            if blob is not None and blob == self._view.snapshot.rewritten.get(number):
                numbers.append(number)
        return numbers

    def apply(self, older: View) -> Snapshot:
        """Returns an older snapshot's rows as a snapshot over the new files, wherever that saves space."""
        snapshot = older.snapshot
        runs = list(self._differences(older))
        moved = [run.file for run in runs]
        packs = with_fewer_runs(snapshot.packs, dict.fromkeys(moved, 0))
        runs_with_rows = [run for run in runs if len(run.rows)]
        if runs_with_rows:
            packs += (write_pack(self._blobs, runs_with_rows),)
        rewritten = snapshot.rewritten | {number: self._stored.rewritten[number] for number in moved}
        return msgspec.structs.replace(snapshot, rewritten=rewritten, packs=packs)

    def _differences(self, older: View) -> Iterator[NewRun]:
        for number in self.replaced_files(older.snapshot):
            place = older.files.places[number]
            # Both have the same file under their updates, so they can differ only where either has one.
            row_lists = [self._changed_rows[number]]
            for run in older.files.runs.get(number, []):
                run.load()
                row_lists.append(run.rows())
            rows = union(row_lists)
            then = read_file_rows(older, place, rows)
            now = read_file_rows(self._view, place, rows)
            whole_row = np.dtype((np.void, place.part.row_bytes))
            differs = then.ravel().view(whole_row) != now.ravel().view(whole_row)
            stored = then[differs]
            if 2 * stored.nbytes < older.files.open[number].size:
                self.bytes_written[place.part_number] += stored.nbytes
                yield NewRun(number, place, rows[differs], stored, first_updates=len(stored))

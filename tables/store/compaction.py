"""One step of compaction: move the log's rows into runs and files, and so make the next snapshot.

`schedule.py` decides what is done with each file, and `retention.py` which older snapshots stay.
"""

from collections import Counter
from collections.abc import Iterator

import msgspec
import numpy as np

from tierserve.tables.formats import Bytes, Ints
from tierserve.tables.store.blobs import Blobs
from tierserve.tables.store.pacing import Pacer
from tierserve.tables.store.packs import NewRun, write_pack
from tierserve.tables.store.policy import Policy
from tierserve.tables.store.schedule import FileSizes, Task, schedule_step
from tierserve.tables.store.state import Snapshot, with_fewer_runs
from tierserve.tables.store.updated_rows import count_first_updates, read_file_rows, tail_rows, union
from tierserve.tables.store.view import View

_PIECE_BYTES = 4 << 20  # progress is reported for each
_SMALLEST_CLASS_BITS = 16


class Compaction:
    """Stores the rows of a view, one file at a time, so that it needs the memory of only one."""

    def __init__(self, view: View, blobs: Blobs, policy: Policy, pacer: Pacer) -> None:
        self._view = view
        self._runs = view.files.runs
        self._places = view.files.places
        self._blobs = blobs
        self._pacer = pacer
        self._new_rows = tail_rows(view)
        self._sizes = self._measure_files(policy)
        self._schedule = schedule_step(self._sizes, policy)
        self.bytes_written: Counter[int] = Counter()  # by the part's number
        self.changed_rows: dict[int, Ints] = {}  # for each file that it has rewritten, the rows put in

    def write(self, snapshot: Snapshot) -> Snapshot:
        """Writes the files. Returns the snapshot with those and the ones that it shares with the view's.

        Raises:
            FolderError: A file that it copies rows from is damaged.
        """
        tasks = self._schedule.tasks
        self._pacer.plan(sum(self._bytes_to_write(number) for number in tasks))

        kept_runs = {number: task.kept_runs for number, task in tasks.items()}
        packs = with_fewer_runs(self._view.snapshot.packs, kept_runs)
        for numbers in self._group_into_packs():
            packs += (write_pack(self._blobs, map(self._merged_run, numbers)),)

        rewritten = dict(self._view.snapshot.rewritten)
        for number in sorted(tasks):
            if tasks[number].rewrites:
                rewritten[number] = self._blobs.put(self._in_pieces(self._whole_file(number)), "rows")
                self.bytes_written[self._places[number].part_number] += rewritten[number].size

        debts: Counter[int] = Counter()
        for number, debt in self._schedule.debts.items():
            debts[self._places[number].part_number] += debt
        return msgspec.structs.replace(snapshot, rewritten=rewritten, packs=packs, debt_bytes=dict(debts))

    def _measure_files(self, policy: Policy) -> dict[int, FileSizes]:
        wasteful_packs = self._wasteful_packs(policy)
        sizes = {}
        for number in sorted(self._new_rows.keys() | self._runs.keys()):
            runs = self._runs.get(number, [])
            row_bytes = self._places[number].part.row_bytes
            in_wasteful_pack = [run.pack.serial in wasteful_packs for run in runs]
            sizes[number] = FileSizes(
                file=self._rewritten_rows(number) * row_bytes,
                runs=[run.size_with_index for run in runs],
                new=len(self._new_rows.get(number, ())) * row_bytes,
                first_to_move=[*in_wasteful_pack, True].index(True),
            )
        return sizes

    def _wasteful_packs(self, policy: Policy) -> set[int]:
        """The serials of the packs to empty. Most empty by themselves, so none is until waste mounts."""
        used_bytes: Counter[int] = Counter()
        for runs in self._runs.values():
            for run in runs:
                used_bytes[run.pack.serial] += run.size
        packs = self._view.files.packs.values()
        unused_bytes = sum(pack.index_start for pack in packs) - used_bytes.total()
        if unused_bytes <= used_bytes.total() + policy.free_merge_bytes:
            return set()
        return {pack.serial for pack in packs if 2 * used_bytes[pack.serial] < pack.index_start}

    def _rewritten_rows(self, number: int) -> int:
        """How many rows a file would have once rewritten. A grown one ends with its last written row."""
        ends = [run.header.end_row for run in self._runs.get(number, [])]
        if number in self._new_rows:
            ends.append(int(self._new_rows[number][-1]) + 1)
        file = self._view.files.open.get(number)
        if file is not None:
            ends.append(file.end_row - file.place.first_row)
        return max(ends)

    def _bytes_to_write(self, number: int) -> int:
        """At most, since a row that is in several runs is written once."""
        sizes = self._sizes[number]
        task = self._schedule.tasks[number]
        if task.rewrites:
            return sizes.file
        return sum(sizes.runs[task.kept_runs :]) + sizes.new

    def _group_into_packs(self) -> list[list[int]]:
        """Runs within a factor of four share a pack, since they will be merged at about the same time."""
        groups: dict[int, list[int]] = {}
        for number, task in sorted(self._schedule.tasks.items()):
            if not task.rewrites:
                bits = max(_SMALLEST_CLASS_BITS, self._bytes_to_write(number).bit_length())
                groups.setdefault(bits // 2, []).append(number)
        return list(groups.values())

    def _merged_run(self, number: int) -> NewRun:
        task = self._schedule.tasks[number]
        place = self._places[number]
        rows = self._load_updated_rows(number, task)
        stored = read_file_rows(self._view, place, rows)
        first_updates = count_first_updates(rows, self._runs.get(number, [])[: task.kept_runs])
        self.bytes_written[place.part_number] += stored.nbytes
        self._pacer.advance(self._bytes_to_write(number))
        return NewRun(number, place, rows, stored, first_updates)

    def _whole_file(self, number: int) -> Bytes:
        """A file's rows with all its updates in place."""
        place = self._places[number]
        data = np.zeros(self._sizes[number].file, np.uint8)
        source = self._view.files.open.get(number)
        if source is not None:
            # Reading by chunks checks the checksum, so damage is never copied into a file with a fresh one.
            start = 0
            for chunk in source.blobs.chunks(source.blob):
                data[start : start + len(chunk)] = np.frombuffer(chunk, np.uint8)
                start += len(chunk)
        rows = self._load_updated_rows(number, self._schedule.tasks[number])
        self.changed_rows[number] = rows
        whole_row = np.dtype((np.void, place.part.row_bytes))  # NumPy then copies a row at once
        data.view(whole_row)[rows] = read_file_rows(self._view, place, rows).ravel().view(whole_row)
        return data

    def _load_updated_rows(self, number: int, task: Task) -> Ints:
        """Loads and checks the runs that a task merges. Returns their rows and the new ones."""
        row_lists = []
        for run in self._runs.get(number, [])[task.kept_runs :]:
            run.load()
            row_lists.append(run.rows())
        if number in self._new_rows:
            row_lists.append(self._new_rows[number])
        return union(row_lists)

    def _in_pieces(self, data: Bytes) -> Iterator[Bytes]:
        for start in range(0, len(data), _PIECE_BYTES):
            piece = data[start : start + _PIECE_BYTES]
            yield piece
            self._pacer.advance(len(piece))

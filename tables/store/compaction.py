"""Turns a view into a snapshot, and chooses which snapshots to keep.

A snapshot holds only the latest value of each updated row. A file with many updated rows is rewritten with
them in place. The other files' updated rows go into one delta file, which starts with its index.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from tierserve.tables.formats import Bytes, Ints
from tierserve.tables.kernels.index import entries, entry_count, new_index, put_all
from tierserve.tables.kernels.locate import read_rows
from tierserve.tables.spec import Blob
from tierserve.tables.store.blobs import Blobs
from tierserve.tables.store.disk import Buffer
from tierserve.tables.store.follower import LogFollower
from tierserve.tables.store.state import Snapshot, Updates
from tierserve.tables.store.view import View

_INDEX_BYTES_PER_ROW = 48  # What a row adds to the delta's index, on average.
MAX_SNAPSHOTS = 16


class Policy(NamedTuple):
    """When to compact, what to rewrite, and what to keep.

    The tail is the part of the log after the latest snapshot. Every worker indexes it as it starts, so the
    three limits on the tail bound a worker's memory and start-up time. Any one of them starts a compaction.

    Attributes:
        rollback_bytes: At least this much of the latest log can be rolled back.
        tail_bytes: The limit on the tail's size.
        tail_rows: The limit on the number of different rows in the tail.
        tail_requests: The limit on the number of requests in the tail.
        rewrite_share: A file is rewritten once this share of its rows is updated.
        rewrite_bytes: About this much is rewritten at a time, so files that fill up together take turns.
        delta_bytes: To keep the delta under this size, the most changed files are rewritten in any case.
    """

    rollback_bytes: int = 256 << 20
    tail_bytes: int = 64 << 20
    tail_rows: int = 500_000
    tail_requests: int = 10_000
    rewrite_share: float = 0.25
    rewrite_bytes: int = 64 << 20
    delta_bytes: int = 256 << 20

    def pressure(self, follower: LogFollower) -> float:
        """Returns the length of the tail as a multiple of its limit. From 1 on, a compaction is due."""
        return max(
            follower.log.bytes_read / self.tail_bytes,
            entry_count(follower.view.layout.tail) / self.tail_rows,
            follower.requests_since_snapshot / self.tail_requests,
        )


class _FileUpdates(NamedTuple):
    """One file of rows, and which of them are updated."""

    number: int  # among all the export's files
    size_bytes: int
    row_bytes: int
    first_key: int  # of the file's first row
    part: int
    part_first_key: int
    keys: Ints  # of its updated rows, in rising order


def write_rows(view: View, blobs: Blobs, policy: Policy) -> tuple[dict[int, Blob], Blob | None]:
    """Stores a view's updated rows, a file at a time, to need little memory beside the delta's index.

    Args:
        view: The rows to store.
        blobs: Where the snapshots' files lie.
        policy: It says which files to rewrite.

    Returns:
        A snapshot's `rewritten` files, those of earlier snapshots included, and its `delta`.

    Raises:
        FolderError: A file that it copies rows from is damaged.
    """
    if view.snapshot.delta:
        blobs.verify(view.snapshot.delta)
    files = _updates_by_file(view)
    rewritten = dict(view.snapshot.rewritten)
    left_for_delta = []
    for file, is_worth_rewriting in zip(files, _worth_rewriting(files, policy), strict=True):
        if len(file.keys) == 0:
            continue
        if is_worth_rewriting:
            rewritten[file.number] = blobs.put([_whole_file(view, file)], "rows")
        else:
            left_for_delta.append(file)
    if not left_for_delta:
        return rewritten, None
    return rewritten, blobs.put(_delta_pieces(view, left_for_delta), "delta")


def _updates_by_file(view: View) -> list[_FileUpdates]:
    """Returns every file of the export in order, also those with no updated row."""
    layout = view.layout
    keys = _updated_keys(view)
    part_of_file = np.arange(len(layout.parts)).repeat(layout.parts["files"])
    first_keys = layout.parts["first_key"][part_of_file] + layout.files["first_row"]
    keys_by_file = np.split(keys, np.searchsorted(keys, first_keys[1:]))
    files = []
    for number, part_number in enumerate(part_of_file.tolist()):
        part = layout.parts[part_number]
        file = _FileUpdates(
            number=number,
            size_bytes=view.files.open[number].size,
            row_bytes=part["row_bytes"],
            first_key=first_keys[number],
            part=part_number,
            part_first_key=part["first_key"],
            keys=keys_by_file[number],
        )
        files.append(file)
    return files


def _updated_keys(view: View) -> Ints:
    """Returns the keys of the rows that override their files, each once and in rising order."""
    tail_keys = entries(view.layout.tail)[0]
    delta_keys = entries(view.layout.delta)[0]
    keys = np.concatenate([tail_keys, delta_keys])
    keys.sort()
    is_first = np.ones(len(keys), bool)
    is_first[1:] = keys[1:] != keys[:-1]
    return keys[is_first]


def _worth_rewriting(files: list[_FileUpdates], policy: Policy) -> npt.NDArray[np.bool_]:
    """Returns, for each file, whether to rewrite it rather than put its updated rows into the delta."""
    counts = np.array([len(file.keys) for file in files])
    row_bytes = np.array([file.row_bytes for file in files])
    sizes = np.array([file.size_bytes for file in files])
    updated_shares = counts * row_bytes / sizes
    bytes_in_delta = counts * (row_bytes + _INDEX_BYTES_PER_ROW)

    # The arrays below run from the least changed file to the most changed.
    order = np.argsort(updated_shares)
    is_due = updated_shares[order] >= policy.rewrite_share
    bytes_of_more_changed_files = sizes.sum() - np.cumsum(sizes[order])
    has_its_turn = bytes_of_more_changed_files < policy.rewrite_bytes
    overflows_delta = np.cumsum(bytes_in_delta[order]) > policy.delta_bytes

    rewrite = np.empty(len(files), bool)
    rewrite[order] = (is_due & has_its_turn) | overflows_delta
    return rewrite


def _updated_rows(view: View, file: _FileUpdates) -> Bytes:
    return read_rows(view.layout, file.part, file.keys - file.part_first_key)


def _whole_file(view: View, file: _FileUpdates) -> Bytes:
    """Returns a file's rows with its updates in place."""
    # Reading by chunks checks the file's checksum, so damage is never copied into a file with a fresh one.
    source = view.files.open[file.number]
    data = bytearray()
    for chunk in source.blobs.chunks(source.blob):
        data += chunk
    rows = np.frombuffer(data, np.uint8).reshape(-1, file.row_bytes)
    rows[file.keys - file.first_key] = _updated_rows(view, file)
    return rows


def _delta_pieces(view: View, files: list[_FileUpdates]) -> Iterator[Buffer]:
    """Yields a delta file: its index, from each key to its row's offset, then each file's updated rows."""
    index = new_index(sum(len(file.keys) for file in files))
    offset = index.nbytes
    for file in files:
        row_offsets = offset + file.row_bytes * np.arange(len(file.keys))
        index = put_all(index, file.keys, row_offsets)
        offset += file.row_bytes * len(file.keys)
    yield index
    for file in files:
        yield _updated_rows(view, file)


def snapshots_to_keep(snapshots: list[Snapshot], updates: Updates, policy: Policy) -> list[Snapshot]:
    """Returns the fewest of these snapshots from which the whole rollback window can be replayed.

    Args:
        snapshots: At least two, oldest first. The last is always kept.
        updates: The folder that holds their log.
        policy: It gives the size of the window.
    """
    oldest, *middle, latest = snapshots
    kept = [oldest]
    for snapshot in middle:
        is_rollback = snapshot.undoes is not None  # No replay of the log gives a rollback's rows.
        if is_rollback or updates.log_bytes(kept[-1].version, snapshot.version) >= policy.rollback_bytes:
            kept.append(snapshot)
    kept.append(latest)
    # The oldest can go once the log after the next one fills the window by itself.
    while len(kept) > 1 and updates.log_bytes(kept[1].version) >= policy.rollback_bytes:
        del kept[0]
    return kept[-MAX_SNAPSHOTS:]

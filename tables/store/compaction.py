"""Turn a view into a snapshot: superseded rows go, and much-changed buckets are rewritten."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tierserve.tables.formats import Bytes, Ints
from tierserve.tables.kernels.index import entries, entry_count, new_index, put_all
from tierserve.tables.kernels.locate import read_rows
from tierserve.tables.spec import Blob
from tierserve.tables.store.blobs import Blobs
from tierserve.tables.store.disk import Buffer
from tierserve.tables.store.follower import LogFollower
from tierserve.tables.store.state import Snapshot, Updates
from tierserve.tables.store.view import View

_INDEX_BYTES = 48  # what a row adds to the delta's index, on average
MAX_SNAPSHOTS = 16


class Policy(NamedTuple):
    """When to compact, and what to keep."""

    rollback_bytes: int = 256 << 20
    # Any of these three starts a compaction. They bound each worker's index and its start-up.
    tail_bytes: int = 64 << 20
    tail_rows: int = 500_000
    tail_requests: int = 10_000
    rewrite_share: float = 0.25  # of a bucket's rows
    rewrite_bytes: int = 64 << 20  # at a time: buckets that fill up together take turns
    delta_bytes: int = 256 << 20  # over this, the most changed buckets are rewritten anyway

    def pressure(self, follower: LogFollower) -> float:
        """1 or more when the follower's tail is due."""
        rows = entry_count(follower.view.layout.tail)
        return max(
            follower.log.bytes_read / self.tail_bytes,
            rows / self.tail_rows,
            follower.requests_since_snapshot / self.tail_requests,
        )


def write_rows(view: View, compacted: Blobs, policy: Policy) -> tuple[dict[int, Blob], Blob | None]:
    """Store the view's updated rows. Returns a snapshot's rewritten files and its delta."""
    if view.snapshot.delta:
        compacted.verify(view.snapshot.delta)
    files, layout = view.files, view.layout
    part_of = np.arange(len(layout.parts)).repeat(layout.parts["files"])
    part_keys, row_bytes = layout.parts["first_key"][part_of], layout.parts["row_bytes"][part_of]
    first_keys = part_keys + layout.files["first_row"]
    keys = _updated_keys(view)
    bounds = np.append(np.searchsorted(keys, first_keys), len(keys))
    counts = np.diff(bounds)
    rewrite = _worth_rewriting(
        counts, row_bytes, np.array([file.size for file in files.open.values()]), policy
    )
    left = np.flatnonzero(~rewrite & (counts > 0)).tolist()

    # A file at a time, so that little memory is needed beside the delta's index.
    def keys_in(number: int) -> Ints:
        return keys[bounds[number] : bounds[number + 1]]

    def updated_rows(number: int) -> Bytes:
        return read_rows(layout, part_of[number], keys_in(number) - part_keys[number])

    def whole_file(number: int) -> Bytes:
        # Read with its checksum, so that damage is never copied into a file with a fresh one.
        file = files.open[number]
        data = bytearray()
        for chunk in file.blobs.chunks(file.blob):
            data += chunk
        rows = np.frombuffer(data, np.uint8).reshape(-1, row_bytes[number])
        rows[keys_in(number) - first_keys[number]] = updated_rows(number)
        return rows

    def delta() -> Iterator[Buffer]:
        index = new_index(int(counts[left].sum()))
        offset = index.nbytes
        for number in left:
            index = put_all(index, keys_in(number), offset + row_bytes[number] * np.arange(counts[number]))
            offset += row_bytes[number] * counts[number]
        yield index
        yield from map(updated_rows, left)

    rewritten = view.snapshot.rewritten | {
        number: compacted.put([whole_file(number)], "rows") for number in np.flatnonzero(rewrite).tolist()
    }
    return rewritten, compacted.put(delta(), "delta") if left else None


def _updated_keys(view: View) -> Ints:
    """Those of the rows that override their files, in order."""
    keys = np.concatenate([entries(view.layout.tail)[0], entries(view.layout.delta)[0]])
    keys.sort()
    is_first = np.ones(len(keys), bool)
    is_first[1:] = keys[1:] != keys[:-1]
    return keys[is_first]


def _worth_rewriting(
    counts: Ints, row_bytes: Ints, sizes: Ints, policy: Policy
) -> np.typing.NDArray[np.bool_]:
    shares = counts * row_bytes / sizes
    order = np.argsort(shares)
    rewrite = shares >= policy.rewrite_share
    rewrite[order] &= sizes.sum() - np.cumsum(sizes[order]) < policy.rewrite_bytes
    rewrite[order] |= np.cumsum((counts * (row_bytes + _INDEX_BYTES))[order]) > policy.delta_bytes
    return rewrite & (counts > 0)


def retained(snapshots: list[Snapshot], updates: Updates, policy: Policy) -> list[Snapshot]:
    """The fewest snapshots from which the whole rollback window can be replayed."""
    kept = snapshots[:1]
    for snapshot in snapshots[1:-1]:
        if (
            snapshot.undoes is not None
            or updates.log_bytes(kept[-1].version, snapshot.version) >= policy.rollback_bytes
        ):
            kept.append(snapshot)
    kept.append(snapshots[-1])
    while len(kept) > 1 and updates.log_bytes(kept[1].version) >= policy.rollback_bytes:
        del kept[0]
    return kept[-MAX_SNAPSHOTS:]

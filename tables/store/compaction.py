"""Turn a view into a snapshot: superseded rows go, and much-changed buckets are rewritten."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tierserve.tables.formats import Ints
from tierserve.tables.kernels.index import entries, new_index, put_all
from tierserve.tables.kernels.locate import gather, row_offsets
from tierserve.tables.spec import Blob
from tierserve.tables.store.disk import Buffer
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

    def pressure(self, view: View) -> float:
        """1 or more when the view's tail is due."""
        rows = int(view.layout.tail[0])
        return max(
            view.log.bytes_read / self.tail_bytes, rows / self.tail_rows, view.records / self.tail_requests
        )


def write_rows(view: View, policy: Policy) -> tuple[dict[int, Blob], Blob | None]:
    """Store the view's updated rows. Returns a snapshot's rewritten files and its delta."""
    keys, addresses = _updated_rows(view)
    files = view.files
    first_keys = (
        view.layout.parts["first_key"].repeat(view.layout.parts["files"]) + view.layout.files["first_row"]
    )
    bounds = np.append(np.searchsorted(keys, first_keys), len(keys))
    row_bytes = view.layout.parts["row_bytes"].repeat(view.layout.parts["files"])
    counts = np.diff(bounds)
    rewrite = _worth_rewriting(counts, row_bytes, np.array([file.size for file in files.open]), policy)

    rewritten = dict(view.snapshot.rewritten)
    for number in np.flatnonzero(rewrite).tolist():
        # Read with its checksum, so that damage is never copied into a file with a fresh one.
        blobs, blob = files.source(number, rewritten)
        rows = np.frombuffer(bytearray().join(blobs.chunks(blob)), np.uint8).reshape(-1, row_bytes[number])
        mine = slice(bounds[number], bounds[number + 1])
        rows[keys[mine] - first_keys[number]] = gather(addresses[mine], row_bytes[number])
        rewritten[number] = files.compacted.put([rows], "rows")

    def delta() -> Iterator[Buffer]:
        left = keys[~rewrite.repeat(counts)]
        index = new_index(len(left))
        yield put_all(index, left, index.nbytes + row_offsets(view.layout.parts, left))
        for number in np.flatnonzero(~rewrite & (counts > 0)):
            yield gather(addresses[bounds[number] : bounds[number + 1]], row_bytes[number])

    return rewritten, files.compacted.put(delta(), "delta") if counts[~rewrite].any() else None


def _updated_rows(view: View) -> tuple[Ints, Ints]:
    """The key and address of each row that overrides its file, by key."""
    if view.snapshot.delta:
        view.files.compacted.verify(view.snapshot.delta)
    (new_keys, new_addresses), (old_keys, old_offsets) = entries(view.layout.tail), entries(view.layout.delta)
    keys, first = np.unique(np.concatenate([new_keys, old_keys]), return_index=True)
    return keys, np.concatenate([new_addresses, old_offsets + view.layout.delta.ctypes.data])[first]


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

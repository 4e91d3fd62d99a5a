"""A set of row numbers whose memory is fixed, and whose cost follows its members, not the table."""

import numpy as np
import numpy.typing as npt

Ids = npt.NDArray[np.int64]

BLOCK_ROWS = 64
WINDOW_BLOCKS = 4096  # examined at once, which bounds scratch memory


class RowSet:
    """A flag per row, and one per block of rows that says where to look. Nothing is sorted or hashed."""

    def __init__(self, rows: int) -> None:
        blocks = -(-rows // BLOCK_ROWS)
        self._flags = np.zeros((blocks, BLOCK_ROWS), dtype=bool)
        self._used = np.zeros(blocks, dtype=bool)
        self._next_block = 0

    def __bool__(self) -> bool:
        return bool(self._used.any())

    def __len__(self) -> int:
        return sum(int(np.count_nonzero(self._flags[blocks])) for blocks in self._windows())

    def add(self, ids: Ids) -> None:
        self._flags.reshape(-1)[ids] = True
        self._used[ids // BLOCK_ROWS] = True

    def add_range(self, start: int, stop: int) -> None:
        self._flags.reshape(-1)[start:stop] = True
        self._used[start // BLOCK_ROWS : -(-stop // BLOCK_ROWS)] = True

    def update(self, other: "RowSet") -> None:
        for blocks in other._windows():
            self._flags[blocks] |= other._flags[blocks]
            self._used[blocks] = True

    def clear(self) -> None:
        self._flags[np.flatnonzero(self._used)] = False
        self._used[:] = False

    def take(self, limit: int) -> Ids:
        """Remove up to `limit` members. The next call goes on from there, so busy rows starve no others."""
        taken = [np.empty(0, dtype=np.int64)]
        for blocks in self._windows():
            if limit <= 0:
                break
            found = np.flatnonzero(self._flags[blocks])
            ids = blocks[found // BLOCK_ROWS] * BLOCK_ROWS + found % BLOCK_ROWS
            self._flags[blocks] = False
            self._used[blocks] = False
            self.add(ids[limit:])
            taken.append(ids[:limit])
            self._next_block = int(ids[:limit][-1]) // BLOCK_ROWS + 1
            limit -= len(ids)
        return np.concatenate(taken)

    def _windows(self) -> list[Ids]:
        blocks = np.flatnonzero(self._used)
        first = blocks.searchsorted(self._next_block)
        blocks = np.concatenate([blocks[first:], blocks[:first]])
        return [blocks[start : start + WINDOW_BLOCKS] for start in range(0, len(blocks), WINDOW_BLOCKS)]

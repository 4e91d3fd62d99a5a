"""The arrays of records that kernels read: where rows are, and what one call has to do."""

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from tierserve.tables.formats import Ints

Records = npt.NDArray[Any]
Record = Any  # one of them


def record(fields: str) -> np.dtype[Any]:
    return np.dtype([(name, np.int64) for name in fields.split()])


# What an id can resolve to besides a row.
ZEROS = -1
DROPPED = -2  # left out of its bag, so a mean doesn't count it
REFUSED = -3

# Where this host finds a shard's rows. Those ELSEWHERE are pooled by another device.
RAM = 0
SSD = 1
ELSEWHERE = 2
MISSING = {"error": 0, "zeros": 1, "modulo": 2, "trained": 3}
GIVE_ERROR, GIVE_ZEROS, GIVE_MODULO, GIVE_TRAINED = range(4)
POOLING = {"sum": 0, "mean": 1, "none": 2}
SUM, MEAN, SEQUENCE = range(3)

# A row's key, in the update log and its indexes, is its part's first_key plus its number.
PART = record("first_key rows row_bytes first_file files")
# A table's rows are the part of the same number; `cells` is its id map's part, or -1.
TABLE = record("cells missing rule first_param params")
# A range of one lookup's rows. `number` is the shard's among those of all tables, or NOT_POOLED.
SHARD = record("end_row tier number")
NOT_POOLED = -1
# Whether one GPU holds a shard, and where in that GPU's buffer the table's row 0 would lie.
ORIGIN = record("held origin")
# Row r of the part lies at origin + r * row_bytes. The serial tells a rewritten file from the last.
FILE = record("origin first_row fd serial")
# One lookup. Its SHARD records start at `first_shard`, and `elsewhere` says whether any is ELSEWHERE.
# The fields from first_bag on are filled in for each call.
JOB = record(
    "table source first_shard elsewhere direct pooling weighted padded padding_id bits dim output "
    "column width first_bag bags first_id ids start out_start out_rows"
)


class Layout(NamedTuple):
    """Where every row of one version is."""

    parts: Records
    tables: Records
    files: Records
    params: Ints
    tail: Ints  # index of the rows written since the snapshot: key -> address
    delta: Ints  # index of the snapshot's updated rows: key -> offset from the index itself

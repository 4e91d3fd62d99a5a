"""What a prediction asks and answers, in any transport, and the limits on its size."""

from typing import Any, NamedTuple

import numpy.typing as npt

MAX_BODY_BYTES = 64 << 20  # of a request, and of a response
MAX_EXAMPLES = 100_000
MAX_IDS = 8_000_000  # in one request, after shared inputs are repeated
MAX_NESTING = 16


class Query(NamedTuple):
    """One prediction request as the caller sent it. Nothing in it has been checked."""

    inputs: Any
    shared: Any = None
    entry: Any = None
    min_version: Any = None


class Prediction(NamedTuple):
    """A model's outputs by name, and the version of the last write that they reflect."""

    outputs: dict[str, npt.NDArray[Any]]
    version: int

"""What a prediction asks and answers, in any transport, and the limits on its size."""

from typing import Any, NamedTuple

import numpy.typing as npt

MAX_BODY_BYTES = 64 << 20  # of a request, and of a response
MAX_EXAMPLES = 100_000
MAX_IDS = 8_000_000  # in one request, after shared inputs are repeated
MAX_NESTING = 16


class Query(NamedTuple):
    """One prediction request as the caller sent it. Nothing in it has been checked."""

    inputs: object
    shared: object = None
    entry: Any = None
    min_version: Any = None


class Prediction(NamedTuple):
    """What a model answers. It unpacks as `outputs, version = prediction`.

    Attributes:
        outputs: The model's outputs, by name.
        version: The version of the last write that they reflect, or 0 if there has been none.
    """

    outputs: dict[str, npt.NDArray[Any]]
    version: int

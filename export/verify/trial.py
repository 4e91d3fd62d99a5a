"""What a reference supplies to the verifier."""

from typing import NamedTuple

from tierserve.serving.messages import Query
from tierserve.serving.runtime.merging import Outputs


class Trial(NamedTuple):
    """A request, and what the reference answers to it."""

    query: Query
    expected: Outputs
    label: str | None = None  # what a message calls the request, such as "a batch of 7"

"""What a reference supplies to the verifier."""

from typing import NamedTuple

from tierserve.export.verify.replay import Run
from tierserve.serving.messages import Query
from tierserve.serving.runtime.merging import Outputs


class Trial(NamedTuple):
    """A request, and what the reference answers to it."""

    query: Query
    expected: Outputs
    rerun: Run  # has the reference answer it again
    label: str | None = None  # what a message calls the request, such as "a batch of 7"

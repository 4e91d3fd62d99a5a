"""What every reader yields, and how an error comes to name its place in the file."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tierserve.common.errors import RequestError, TierserveError


class FileRecord(NamedTuple):
    """One row of a CSV or Parquet file, or one object of a JSON file."""

    place: str  # such as "line 7"
    fields: dict[str, object]


class FileTable(NamedTuple):
    columns: list[str]
    records: Iterator[FileRecord]


def with_place(error: TierserveError, *place: object) -> TierserveError:
    """Return a copy of the error whose message starts with a place, such as "in.csv, line 7, user"."""
    prefix = ", ".join(map(str, place))
    return type(error)(f"{prefix}: {error}")


@contextmanager
def located(*place: object) -> Iterator[None]:
    """Put the place before the message of a RequestError that the block raises."""
    try:
        yield
    except RequestError as error:
        raise with_place(error, *place) from None

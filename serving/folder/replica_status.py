"""replica.json: it marks a state as a replica's, and tells the predicting workers whether it keeps up."""

from pathlib import Path

import msgspec

from tierserve.common.errors import ConflictError, UnavailableError
from tierserve.tables.store.blobs import decode_versioned
from tierserve.tables.store.disk import Disk
from tierserve.tables.store.follower import LogFollower

FORMAT = 1
NAME = "replica.json"
STARTING = "This replica is still catching up with its stream."


class Origin(msgspec.Struct, frozen=True):
    """What a stream is made with. Message n is version `base` + n."""

    id: str  # random: tells a stream from a later one of the same name
    base: int


class Status(msgspec.Struct, frozen=True):
    format: int
    streams: dict[str, Origin]  # by export
    fault: str | None  # why the replica isn't ready


def read_status(state: Path) -> Status:
    try:
        return decode_versioned(state / NAME, (state / NAME).read_bytes(), Status, FORMAT)
    except FileNotFoundError:
        return Status(FORMAT, {}, STARTING)


def update_status(state: Path, **fields: object) -> None:
    """The caller holds the state's lock."""
    status = msgspec.structs.replace(read_status(state), **fields)
    Disk().replace_file(state / NAME, msgspec.json.encode(status))


def check_following(state: Path) -> None:
    if fault := read_status(state).fault:
        raise UnavailableError(fault)


def check_not_replica(state: Path) -> None:
    if (state / NAME).exists():
        raise ConflictError(
            f"{state} is a replica's state, and a local write would fork it from the others. Give --updates, "
            f"or write to a running replica. To make it a single host for good, delete {state / NAME}."
        )


def check_deployable(follower: LogFollower) -> None:
    """A stream's versions are fixed, so a replica can't return to one that it has passed."""
    state, export = follower.store.updates.state, follower.store.updates.export
    if export in read_status(state).streams and follower.version > follower.log.version:
        raise ConflictError(
            f"A replica can't go back to export {export}: its stream is at version "
            f"{follower.log.version}, and {state} has reached {follower.version}. "
            "Export that model again and deploy it, or see docs/scaling.md."
        )

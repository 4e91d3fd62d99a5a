"""Chooses the write service that the settings ask for: a single host's, or a replica's."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from tierserve.common.errors import UnavailableError
from tierserve.serving.settings import Settings
from tierserve.serving.writes.service import WriteService

if TYPE_CHECKING:
    from tierserve.serving.writes.replica.service import ReplicaWriteService


def new_write_service(settings: Settings) -> "WriteService | ReplicaWriteService":
    """Returns a replica's service if the settings name a broker, or else a single host's.

    The two have the same methods.

    Raises:
        UnavailableError: The settings name a broker, and nats-py is not installed.
    """
    if not settings.updates:
        return WriteService(settings)
    if not find_spec("nats"):
        raise UnavailableError("--updates needs nats-py. Run: pip install 'tierserve[nats]'")
    from tierserve.serving.writes.replica.service import ReplicaWriteService  # It imports nats-py.

    return ReplicaWriteService(settings)

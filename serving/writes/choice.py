"""Choose the write side that the settings ask for: a single host's, or a replica's."""

from importlib.util import find_spec

from tierserve.common.errors import UnavailableError
from tierserve.serving.settings import Settings
from tierserve.serving.writes.service import WriteService


def new_write_service(settings: Settings) -> WriteService:
    if not settings.updates:
        return WriteService(settings)
    if not find_spec("nats"):
        raise UnavailableError("--updates needs nats-py. Run: pip install 'tierserve[nats]'")
    from tierserve.serving.writes.replica.service import ReplicaWriteService

    return ReplicaWriteService(settings)

"""Choose the write side that the settings ask for: a single host's, or a replica's."""

from importlib.util import find_spec

from tierserve.common.errors import UnavailableError
from tierserve.serving.settings import Settings
from tierserve.serving.writes.service import Editor


def new_editor(settings: Settings) -> Editor:
    if not settings.updates:
        return Editor(settings)
    if not find_spec("nats"):
        raise UnavailableError("--updates needs nats-py. Run: pip install 'tierserve[nats]'")
    from tierserve.serving.writes.replica.service import Replica

    return Replica(settings)

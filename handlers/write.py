"""The TorchServe handler of the model NAME-write, which must have exactly one worker."""

from typing import Any

from tierserve.handlers.worker import Endpoint, Handler, Options
from tierserve.serving.http.endpoints import HttpRequest, HttpResponse, WriteEndpoint
from tierserve.serving.servers.torchserve.archive import PACKED
from tierserve.serving.wire.calls import json_response

_NO_STATE = (
    "This .mar takes no writes: TorchServe unpacks it anew at each start, which would lose them. "
    "Start TorchServe with TIERSERVE_STATE set to a folder that lasts."
)


class _Refuser:
    def handle(self, requests: list[HttpRequest]) -> list[HttpResponse]:
        return [json_response({"error": _NO_STATE}, 409) for _ in requests]

    def counters(self) -> dict[str, Any]:
        return {}

    def close(self) -> None:
        pass


def open_endpoint(options: Options) -> Endpoint:
    if options.settings.state is None and (options.settings.folder_path / PACKED).exists():
        return _Refuser()
    return WriteEndpoint(options.settings, options.require_read_key, options.name, options.max_response_bytes)


handle = Handler(open_endpoint)

"""What both handlers do: start an endpoint, and pass batches between it and TorchServe."""

import gc
import logging
import os
import traceback
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import msgspec

from tierserve.common.errors import FolderError, TierserveError
from tierserve.handlers.reporter import Reporter
from tierserve.handlers.sockets import take_over_reads
from tierserve.serving.http.endpoints import HttpRequest, HttpResponse
from tierserve.serving.servers.torchserve import events
from tierserve.serving.servers.torchserve.archive import CONFIG, WRITE_SUFFIX
from tierserve.serving.settings import Settings

Batch = list[dict[str, Any]]
_PHRASES = {status.value: status.phrase for status in HTTPStatus}


class Endpoint(Protocol):
    def handle(self, requests: list[HttpRequest]) -> list[HttpResponse]: ...
    def counters(self) -> dict[str, Any]: ...
    def close(self) -> None: ...


class Options(NamedTuple):
    """The `handler:` section of the model's YAML, whose other keys are those of Settings."""

    settings: Settings
    name: str
    require_read_key: bool = False
    max_response_bytes: int = 6_553_500  # TorchServe's default; a larger response kills its worker


def read_options(context: Any) -> Options:
    given = dict(context.model_yaml_config.get("handler") or {})
    own = {key: given.pop(key) for key in Options._field_defaults if key in given}
    defaults = {"folder": str(Path(context.system_properties["model_dir"]).resolve())}
    if states := os.environ.get("TIERSERVE_STATE"):  # one TorchServe may hold several models
        defaults["state"] = str(Path(states, context.model_name.removesuffix(WRITE_SUFFIX)))
    try:
        return Options(msgspec.convert(defaults | given, Settings), context.model_name, **own)
    except msgspec.ValidationError as error:
        raise FolderError(f"The handler section of {CONFIG} is wrong: {error}.") from None


class Handler:
    """A TorchServe entry point: called once with no batch to load the model, then with each batch."""

    def __init__(self, open_endpoint: Callable[[Options], Endpoint]) -> None:
        self._open_endpoint = open_endpoint

    def __call__(self, batch: Batch | None, context: Any) -> list[bytes]:
        if batch is None:
            self._load(context)
            return []
        requests = [_request(item, context.get_all_request_header(i)) for i, item in enumerate(batch)]
        gc.disable()  # decoded JSON is thousands of lists with no cycle, which it would walk again and again
        try:
            responses = self._endpoint.handle(requests)
        finally:
            gc.enable()
        for i, response in enumerate(responses):
            context.set_response_status(response.status, _PHRASES[response.status], i)
            for name, value in response.headers.items():
                context.set_response_header(i, name, value)
        return [response.body for response in responses]

    def close(self) -> None:
        self._reporter.close()
        self._endpoint.close()

    def _load(self, context: Any) -> None:
        take_over_process()
        try:
            self._endpoint = self._open_endpoint(read_options(context))
        except Exception as error:
            known = isinstance(error, TierserveError)
            events.send("failed", str(error) if known else f"A worker failed:\n{traceback.format_exc()}")
            raise
        self._reporter = Reporter(context.model_name, self._endpoint.counters)
        events.send("ready", str(os.getpid()))


def _request(item: dict[str, Any], headers: dict[str, Any]) -> HttpRequest:
    # TorchServe lists form fields and query parameters among the headers, with values that aren't text.
    texts = {name.lower(): value for name, value in headers.items() if isinstance(value, str)}
    body = bytes(item.get("body", b""))
    if not body and item.get("op") == b"ready":  # load balancers can only GET /models/NAME/invoke?op=ready
        body = b'{"op": "ready"}'
    return HttpRequest(body, texts)


class _WarningForwarder(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        events.send("warning", self.format(record))


def take_over_process() -> None:
    take_over_reads()
    logging.getLogger().setLevel(logging.WARNING)  # TorchServe logs two lines for every batch
    ours = logging.getLogger("tierserve")
    ours.addHandler(_WarningForwarder())
    ours.propagate = False

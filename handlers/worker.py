"""What every handler does in a TorchServe worker: open an endpoint, and pass batches between the two."""

import gc
import logging
import os
import traceback
from collections.abc import Callable, Mapping
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, Protocol, TypedDict

import msgspec

from tierserve.common.errors import FolderError, TierserveError
from tierserve.handlers.reporter import MetricsReporter
from tierserve.serving.servers.torchserve import events
from tierserve.serving.servers.torchserve.archive import CONFIG, WRITE_SUFFIX
from tierserve.serving.servers.torchserve.events import EventKind
from tierserve.serving.servers.torchserve.patches import stop_reading, take_over_reads
from tierserve.serving.settings import Settings
from tierserve.serving.wire.calls import HttpRequest, HttpResponse
from tierserve.tables.gpu.process import gpu_has_failed

if TYPE_CHECKING:
    from ts.context import Context

_STATUS_PHRASES = {status.value: status.phrase for status in HTTPStatus}
_GPU_FAILED = (
    "A worker's GPU has failed, so the worker ends once it has answered. The usual cause is an input that "
    "takes an index out of range in the model's own code."
)


class Endpoint(Protocol):
    """What a handler needs of `PredictEndpoint` and `WriteEndpoint`."""

    def handle(self, requests: list[HttpRequest]) -> list[HttpResponse]: ...
    def counters(self) -> dict[str, Any]: ...
    def close(self) -> None: ...


class HandlerOptions(NamedTuple):
    """A model's name in TorchServe, and the `handler:` section of its YAML."""

    settings: Settings  # It takes all of that section but the two keys below.
    name: str
    require_read_key: bool = False
    max_response_bytes: int = 6_553_500  # TorchServe's default limit. A larger response kills its worker.


class _EndpointFields(TypedDict, total=False):
    require_read_key: bool
    max_response_bytes: Annotated[int, msgspec.Meta(gt=0)]


def read_options(context: "Context") -> HandlerOptions:
    """Returns the options of the model that TorchServe is loading.

    Raises:
        FolderError: The YAML has an unknown setting, or one of the wrong type.
    """
    model_dir = Path(context.system_properties["model_dir"])
    settings_fields = {"folder": str(model_dir.resolve())}
    states_folder = os.environ.get("TIERSERVE_STATE")
    if states_folder:  # One TorchServe may hold several models, so each has a folder within it.
        model_name = context.model_name.removesuffix(WRITE_SUFFIX)
        settings_fields["state"] = str(Path(states_folder, model_name))

    section = dict(context.model_yaml_config.get("handler") or {})
    endpoint_fields = {}
    for key in ("require_read_key", "max_response_bytes"):
        if key in section:
            endpoint_fields[key] = section.pop(key)
    settings_fields.update(section)
    try:
        settings = msgspec.convert(settings_fields, Settings)
        msgspec.convert(endpoint_fields, _EndpointFields)
    except msgspec.ValidationError as error:
        raise FolderError(f"The handler section of {CONFIG} is wrong: {error}.") from None
    return HandlerOptions(settings, context.model_name, **endpoint_fields)


class Handler:
    """A TorchServe entry point. TorchServe calls it with no batch to load the model, then with each batch.

    Args:
        open_endpoint: Makes the endpoint that answers this model's requests.
    """

    def __init__(self, open_endpoint: Callable[[HandlerOptions], Endpoint]) -> None:
        self._open_endpoint = open_endpoint

    def __call__(self, batch: list[dict[str, bytes]] | None, context: "Context") -> list[bytes]:
        """Returns the body of each request's response, and leaves its status and headers in the context."""
        if batch is None:
            self._load(context)
            return []
        requests = []
        for index, parameters in enumerate(batch):
            requests.append(_http_request(parameters, context.get_all_request_header(index)))
        # Decoded JSON is thousands of lists with no cycle, which the collector would walk again and again.
        gc.disable()
        try:
            responses = self._endpoint.handle(requests)
        finally:
            gc.enable()
        for index, response in enumerate(responses):
            context.set_response_status(response.status, _STATUS_PHRASES[response.status], index)
            for name, value in response.headers.items():
                context.set_response_header(index, name, value)
        if any(response.status != HTTPStatus.OK for response in responses) and gpu_has_failed():
            events.send(EventKind.WARNING, _GPU_FAILED)
            stop_reading()
        return [response.body for response in responses]

    def close(self) -> None:
        """Stops the metrics and closes the endpoint. TorchServe never calls this: it ends the process."""
        self._reporter.close()
        self._endpoint.close()

    def _load(self, context: "Context") -> None:
        take_over_process()
        try:
            self._endpoint = self._open_endpoint(read_options(context))
        except TierserveError as error:
            events.send(EventKind.FAILED, str(error))
            raise
        except Exception:
            events.send(EventKind.FAILED, f"A worker failed:\n{traceback.format_exc()}")
            raise
        self._reporter = MetricsReporter(context.model_name, self._endpoint.counters)
        events.send(EventKind.READY, str(os.getpid()))


def _http_request(parameters: dict[str, bytes], headers: Mapping[str, object]) -> HttpRequest:
    # TorchServe lists form fields and query parameters among the headers, with values that aren't text.
    true_headers = {name.lower(): value for name, value in headers.items() if isinstance(value, str)}
    body = bytes(parameters.get("body", b""))
    # A load balancer can send no body, only GET /models/NAME/invoke?op=ready.
    if not body and parameters.get("op") == b"ready":
        body = b'{"op": "ready"}'
    return HttpRequest(body, true_headers)


class _WarningForwarder(logging.Handler):
    """Sends our log's warnings to the launcher, which shows them to whoever runs the server."""

    def emit(self, record: logging.LogRecord) -> None:
        events.send(EventKind.WARNING, self.format(record))


def take_over_process() -> None:
    """Makes the changes that hold for a worker's whole process: to its reads, and to its logging."""
    take_over_reads()
    logging.getLogger().setLevel(logging.WARNING)  # TorchServe logs two lines for every batch.
    our_logger = logging.getLogger("tierserve")
    our_logger.addHandler(_WarningForwarder())
    our_logger.propagate = False

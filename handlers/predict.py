"""The TorchServe handler of the model NAME."""

from tierserve.handlers.worker import Endpoint, Handler, Options
from tierserve.serving.http.endpoints import PredictEndpoint


def open_endpoint(options: Options) -> Endpoint:
    return PredictEndpoint(
        options.settings, options.require_read_key, options.name, options.max_response_bytes
    )


handle = Handler(open_endpoint)

"""A released import path, kept for the programs that use it. The code is in `http`."""

from tierserve.serving.http.endpoints import PredictEndpoint, WriteEndpoint
from tierserve.serving.wire.calls import HttpRequest, HttpResponse

__all__ = ["HttpRequest", "HttpResponse", "PredictEndpoint", "WriteEndpoint"]

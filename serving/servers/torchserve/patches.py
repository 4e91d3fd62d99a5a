"""Every patch of TorchServe, and every name that we take from its private code.

TorchServe promises none of this, so pyproject.toml pins it to `CHECKED_VERSION`. Before moving the pin, check
this file against the new version: tests/serving/servers/torchserve/test_patches.py does most of that.
"""

import re
import signal
import socket
import struct
import sys
from collections.abc import Callable
from io import BufferedReader
from typing import TypedDict

CHECKED_VERSION = "0.12.0"

# We start the JVM ourselves. The path is relative to the `ts` package.
SERVER_JAR = "frontend/model-server.jar"
SERVER_MAIN_CLASS = "org.pytorch.serve.ModelServer"

# The JVM tells of a worker's end only in its log: this logger writes a line that begins with this text.
WORKER_EXIT_LOGGER = "org.pytorch.serve.wlm.WorkerLifeCycle"
WORKER_EXIT_PREFIX = "Stopped Scanner"

# Nor does it tell in any other way that a queue is full: this logger traces the exception of each refusal.
REFUSAL_LOGGER = "org.pytorch.serve.http.HttpRequestHandler"
FULL_QUEUE_MESSAGE = re.compile(r'Model "(?P<model>[\w.-]+)".* has no worker to serve inference request')

# The JVM takes a line of a worker's output that begins with this text for a metric.
METRIC_LINE_PREFIX = "[METRICS]"

_READ_BUFFER_BYTES = 1 << 16
_FIELD_LENGTH = struct.Struct("!i")
_readers: dict[socket.socket, BufferedReader] = {}


class RawHeader(TypedDict):
    name: bytes
    value: bytes


class RawParameter(TypedDict):
    """A request's body, or one of its form fields or query parameters."""

    name: str
    contentType: str
    value: bytes


class RawRequest(TypedDict):
    """One request, in the form that TorchServe's worker expects of the function that we replace."""

    requestId: bytes
    headers: list[RawHeader]
    parameters: list[RawParameter]


def take_over_reads() -> None:
    """Replaces the functions with which a worker reads from the JVM. Call it only in a worker's process.

    TorchServe's own functions make a system call for every field and decode JSON bodies, and SIGTERM ends
    its worker in the middle of a batch. Ours read through a buffer, leave bodies as bytes, and let the
    worker answer what it has received.
    """
    from ts.protocol import otf_message_handler  # It imports torch, which the launcher does without.

    otf_message_handler._retrieve_buffer = _read_exactly
    otf_message_handler._retrieve_inference_msg = _read_batch
    signal.signal(signal.SIGTERM, stop_reading)


def _reader(connection: socket.socket) -> BufferedReader:
    if connection not in _readers:
        unbuffered = connection.makefile("rb", buffering=0)
        _readers[connection] = BufferedReader(unbuffered, _READ_BUFFER_BYTES)
    return _readers[connection]


def _read_exactly(connection: socket.socket, length: int) -> bytes:
    """Returns the next `length` bytes. If the connection ends first, so does the worker."""
    if length < 0:  # A missing field has the length -1.
        length = 0
    data = _reader(connection).read(length)
    if len(data) < length:
        sys.exit(0)
    return data


def _read_batch(connection: socket.socket) -> list[RawRequest]:
    """Returns the next batch of requests. If the connection ends first, so does the worker."""
    read = _reader(connection).read
    batch: list[RawRequest] = []
    try:
        while True:
            request_id = _read_field(read)
            if request_id is None:
                return batch
            headers = _read_headers(read)
            parameters = _read_parameters(read)
            batch.append({"requestId": request_id, "headers": headers, "parameters": parameters})
    except (struct.error, UnicodeError):  # The connection ended within a length or a name.
        sys.exit(0)


def _read_headers(read: Callable[[int], bytes]) -> list[RawHeader]:
    headers: list[RawHeader] = []
    while True:
        name = _read_field(read)
        if name is None:
            return headers
        value = _read_field(read) or b""
        headers.append({"name": name, "value": value})


def _read_parameters(read: Callable[[int], bytes]) -> list[RawParameter]:
    parameters: list[RawParameter] = []
    while True:
        name = _read_field(read)
        if name is None:
            return parameters
        content_type = _read_field(read) or b""
        value = _read_field(read) or b""
        parameters.append({"name": name.decode(), "contentType": content_type.decode(), "value": value})


def _read_field(read: Callable[[int], bytes]) -> bytes | None:
    """Reads a length and then that many bytes. Returns None for -1: the end of a list, or a missing field."""
    (length,) = _FIELD_LENGTH.unpack(read(_FIELD_LENGTH.size))
    if length < 0:
        return None
    return read(length)


def stop_reading(*_: object) -> None:
    """Ends the worker, as on SIGTERM. The batch in hand is still answered, and the next read is the end."""
    if not _readers:
        sys.exit(0)
    for connection in _readers:
        connection.shutdown(socket.SHUT_RD)

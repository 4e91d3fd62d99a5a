"""A worker's reads from TorchServe: buffered, left as bytes, and ended gently by SIGTERM."""

import signal
import socket
import struct
import sys
from typing import Any, BinaryIO

from ts.protocol import otf_message_handler

_LENGTH = struct.Struct("!i")
_readers: dict[socket.socket, BinaryIO] = {}


def take_over_reads() -> None:
    # TorchServe makes a system call for every field. The functions are private, so its version is pinned.
    otf_message_handler._retrieve_buffer = _read
    otf_message_handler._retrieve_inference_msg = _read_batch
    signal.signal(signal.SIGTERM, _stop_reading)


def _reader(connection: socket.socket) -> BinaryIO:
    if connection not in _readers:
        _readers[connection] = connection.makefile("rb", buffering=1 << 16)  # type: ignore[assignment]
    return _readers[connection]


def _read(connection: socket.socket, length: int) -> bytes:
    data = _reader(connection).read(max(length, 0))  # a missing field has length -1
    if len(data) < length:
        sys.exit(0)
    return data


def _read_batch(connection: socket.socket) -> list[dict[str, Any]]:
    """Each field follows its length, and a length of -1 ends a list."""
    read, length = _reader(connection).read, _LENGTH.unpack
    batch = []
    try:
        while (size := length(read(4))[0]) >= 0:
            request_id, headers, parameters = read(size), [], []
            while (size := length(read(4))[0]) >= 0:
                headers.append({"name": read(size), "value": read(max(length(read(4))[0], 0))})
            while (size := length(read(4))[0]) >= 0:
                name, kind = read(size).decode(), read(max(length(read(4))[0], 0)).decode()
                parameters.append(
                    {"name": name, "contentType": kind, "value": read(max(length(read(4))[0], 0))}
                )
            batch.append({"requestId": request_id, "headers": headers, "parameters": parameters})
    except (struct.error, UnicodeError):  # the stream ended
        sys.exit(0)
    return batch


def _stop_reading(*_: object) -> None:
    """The batch in hand is still answered; the read after it ends the worker."""
    if not _readers:
        sys.exit(0)
    for connection in _readers:
        connection.shutdown(socket.SHUT_RD)

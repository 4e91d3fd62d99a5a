"""A worker's reads from TorchServe: buffered, left as bytes, and ended gently by SIGTERM."""

import os
import signal
import socket
import sys
from typing import BinaryIO

from ts.protocol import otf_message_handler

_readers: dict[socket.socket, BinaryIO] = {}


def take_over_reads() -> None:
    # TorchServe makes a system call for every field. The function is private, so its version is pinned.
    otf_message_handler._retrieve_buffer = _read
    os.environ["TS_DECODE_INPUT_REQUEST"] = "false"
    signal.signal(signal.SIGTERM, _stop_reading)


def _read(connection: socket.socket, length: int) -> bytes:
    if connection not in _readers:
        _readers[connection] = connection.makefile("rb", buffering=1 << 16)  # type: ignore[assignment]
    data = _readers[connection].read(max(length, 0))  # a missing field has length -1
    if len(data) < length:
        sys.exit(0)
    return data


def _stop_reading(*_: object) -> None:
    """The batch in hand is still answered; the read after it ends the worker."""
    if not _readers:
        sys.exit(0)
    for connection in _readers:
        connection.shutdown(socket.SHUT_RD)

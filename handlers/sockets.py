"""Buffers a worker's reads from TorchServe, which otherwise cost a system call for every field."""

import io
import socket
import sys
from functools import cache

from ts.protocol import otf_message_handler


@cache
def _reader(connection: socket.socket) -> io.BufferedReader:
    return connection.makefile("rb", buffering=1 << 16)


def _read(connection: socket.socket, length: int) -> bytes:
    data = _reader(connection).read(max(length, 0))
    if len(data) < length:
        sys.exit(0)  # TorchServe is gone
    return data


def buffer_reads() -> None:
    # A private function, which is why TorchServe's version is pinned.
    otf_message_handler._retrieve_buffer = _read

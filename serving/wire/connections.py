"""HTTP/1.1 POSTs over kept connections. http.client's header parsing alone costs more than a small lookup."""

import os
import select
import socket
import ssl
import time
from collections import deque
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from tierserve.common.errors import RequestError, shown
from tierserve.serving.messages import MAX_BODY_BYTES

MAX_IDLE = 64  # connections kept; more are opened while more threads call
_MAX_HEAD_BYTES = 64 << 10


class Reply(NamedTuple):
    status: int
    headers: dict[str, str]  # names in lower case
    body: bytes


class ConnectError(OSError):
    """No connection was made, so the server has not seen the request."""


class Connections:
    """Safe to share between threads. A forked child opens connections of its own."""

    def __init__(self, url: str, ca_file: str | Path | None) -> None:
        try:
            parts = urlsplit(url)
            host, port = parts.hostname, parts.port
        except ValueError:
            host = None
        if not host or parts.scheme not in ("http", "https") or "@" in parts.netloc or not is_token(url):
            raise RequestError(
                f"{shown(url.rpartition('@')[2])} is not a server's URL, like http://127.0.0.1:8080."
            )
        secure = parts.scheme == "https"
        self._address = host, port or (443 if secure else 80)
        self._netloc, self._prefix = parts.netloc, parts.path.rstrip("/")
        self._tls = _tls_context(ca_file) if secure else None
        self._idle: deque[_Connection] = deque()

    def post(self, path: str, header_lines: str, body: bytes, deadline_s: float) -> Reply:
        """Raises OSError, a TimeoutError if time.monotonic() passes `deadline_s`."""
        head = (
            f"POST {self._prefix}{path} HTTP/1.1\r\nHost: {self._netloc}\r\n"
            f"Content-Length: {len(body)}\r\n{header_lines}\r\n"
        )
        connection = self._take() or self._connect(deadline_s)
        try:
            reply = connection.exchange(head.encode() + body, deadline_s)
        except BaseException:
            connection.socket.close()
            raise
        if reply.headers.get("connection", "").lower() == "close" or len(self._idle) >= MAX_IDLE:
            connection.socket.close()
        else:
            self._idle.append(connection)
        return reply

    def close(self) -> None:
        while connection := self._take():
            connection.socket.close()

    def _take(self) -> "_Connection | None":
        while True:
            try:
                connection = self._idle.pop()
            except IndexError:
                return None
            if connection.is_usable():
                return connection
            connection.socket.close()

    def _connect(self, deadline_s: float) -> "_Connection":
        try:
            stream = socket.create_connection(self._address, _time_left_s(deadline_s))
            stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._tls:
                stream = self._tls.wrap_socket(stream, server_hostname=self._address[0])
        except ssl.SSLCertVerificationError as error:
            raise RequestError(
                f"The certificate of {self._netloc} is not trusted: {error.verify_message}. "
                "Give the certificate that signed it as ca_file (--ca-file)."
            ) from None
        except (OSError, UnicodeError) as error:
            raise ConnectError(str(error)) from error
        return _Connection(stream)


def is_token(value: object) -> bool:
    """Whether `value` can go in a request's head without changing its structure."""
    return isinstance(value, str) and value.isascii() and value.isprintable()


class _Connection:
    def __init__(self, stream: socket.socket) -> None:
        self.socket = stream
        self._pid = os.getpid()
        self._buffer = bytearray()
        self._deadline_s = 0.0
        self._poll = select.poll()
        self._poll.register(stream, select.POLLIN)

    def is_usable(self) -> bool:
        """An idle connection with something to read has been closed by the server."""
        return self._pid == os.getpid() and not self._buffer and not self._poll.poll(0)

    def exchange(self, request: bytes, deadline_s: float) -> Reply:
        self._deadline_s = deadline_s
        self.socket.settimeout(_time_left_s(deadline_s))
        self.socket.sendall(request)
        try:
            first, *lines = self._until(b"\r\n\r\n").decode("latin-1").split("\r\n")
            fields = (line.partition(":") for line in lines)
            headers = {name.lower(): value.strip() for name, _, value in fields}
            return Reply(int(first.removeprefix("HTTP/1.")[2:5]), headers, self._body(headers))
        except ValueError:
            raise ConnectionError("the answer is not HTTP") from None

    def _body(self, headers: dict[str, str]) -> bytes:
        """TorchServe states a length; a proxy may send chunks instead, or close to mark the end."""
        if "chunked" in headers.get("transfer-encoding", "").lower():
            body = bytearray()
            while size := int(self._until(b"\r\n").partition(b";")[0], 16):
                body += self._exactly(size + 2, MAX_BODY_BYTES - len(body))[:-2]
            while self._until(b"\r\n"):
                pass
            return bytes(body)
        if "content-length" in headers:
            return self._exactly(int(headers["content-length"]), MAX_BODY_BYTES)
        while len(self._buffer) <= MAX_BODY_BYTES and self._receive():
            pass
        return self._exactly(len(self._buffer), MAX_BODY_BYTES)

    def _until(self, mark: bytes) -> bytes:
        while (end := self._buffer.find(mark)) < 0:
            if len(self._buffer) > _MAX_HEAD_BYTES:
                raise ValueError
            self._need_more()
        return self._exactly(end + len(mark), MAX_BODY_BYTES)[:end]

    def _exactly(self, size: int, limit: int) -> bytes:
        if not 0 <= size <= limit:
            raise ConnectionError(f"the answer is over the limit of {MAX_BODY_BYTES:,} bytes")
        while len(self._buffer) < size:
            self._need_more()
        data = bytes(memoryview(self._buffer)[:size])
        del self._buffer[:size]
        return data

    def _need_more(self) -> None:
        if not self._receive():
            raise ConnectionError("the server closed the connection")

    def _receive(self) -> int:
        self.socket.settimeout(_time_left_s(self._deadline_s))
        data = self.socket.recv(64 << 10)
        self._buffer += data
        return len(data)


def _time_left_s(deadline_s: float) -> float:
    if (left_s := deadline_s - time.monotonic()) <= 0:
        raise TimeoutError("timed out")
    return left_s


def _tls_context(ca_file: str | Path | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise RequestError(
            f"Can't read certificates from {ca_file}: {error.strerror}. Give a PEM file."
        ) from None

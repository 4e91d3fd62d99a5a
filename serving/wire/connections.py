"""Sends HTTP/1.1 POSTs over kept connections.

http.client and urllib3 take several times the CPU for a small request, as benchmarks/client.py measures.
"""

import os
import select
import socket
import ssl
import time
from collections import deque
from pathlib import Path
from typing import NamedTuple
from urllib.parse import SplitResult, urlsplit

from tierserve.common.errors import RequestError, shown
from tierserve.serving.messages import MAX_BODY_BYTES

MAX_IDLE = 64  # This many connections are kept. More are opened while more threads call.
_DEFAULT_PORTS = {"http": 80, "https": 443}
_MAX_HEAD_BYTES = 64 << 10
_RECEIVE_BYTES = 64 << 10
_LINE_END = b"\r\n"
_HEAD_END = b"\r\n\r\n"
_STATUS_CODE = slice(2, 5)  # These characters follow "HTTP/1.", its last digit and a space.


class Reply(NamedTuple):
    """A server's answer. The names of its headers are in lower case."""

    status: int
    headers: dict[str, str]
    body: bytes


class ConnectError(OSError):
    """No connection was made, so the server has not seen the request."""


class Connections:
    """A pool of connections to one server. Threads may share it, and a forked child opens its own.

    Args:
        url: The server's URL. Its path, if it has one, goes before the path of each request.
        ca_file: The certificates to trust for an https URL, or None for the system's.

    Raises:
        RequestError: The URL is not a server's, or the certificates can't be read.
    """

    def __init__(self, url: str, ca_file: str | Path | None) -> None:
        parts = _split_url(url)
        self._host = parts.hostname
        self._port = parts.port or _DEFAULT_PORTS[parts.scheme]
        self._netloc = parts.netloc
        self._path_prefix = parts.path.rstrip("/")
        self._tls = _tls_context(ca_file) if parts.scheme == "https" else None
        self._idle: deque[_Connection] = deque()

    def post(self, path: str, header_lines: str, body: bytes, deadline_s: float) -> Reply:
        """Sends one request, and returns its answer whatever the status.

        Args:
            path: The path, quoted already.
            header_lines: More headers, each line with its CRLF.
            body: The request's body.
            deadline_s: The value of `time.monotonic()` at which to give up.

        Raises:
            OSError: There was no answer. It is a ConnectError if nothing was sent, and otherwise a
                TimeoutError if the deadline passed.
            RequestError: The server's certificate is not trusted.
        """
        head = (
            f"POST {self._path_prefix}{path} HTTP/1.1\r\nHost: {self._netloc}\r\n"
            f"Content-Length: {len(body)}\r\n{header_lines}\r\n"
        )
        connection = self._take_idle()
        if connection is None:
            connection = self._connect(deadline_s)
        try:
            reply = connection.exchange(head.encode() + body, deadline_s)
        except BaseException:
            connection.socket.close()
            raise

        server_closes = reply.headers.get("connection", "").lower() == "close"
        if server_closes or len(self._idle) >= MAX_IDLE:
            connection.socket.close()
        else:
            self._idle.append(connection)
        return reply

    def close(self) -> None:
        """Closes the idle connections. A later request opens a new one."""
        while connection := self._take_idle():
            connection.socket.close()

    def _take_idle(self) -> "_Connection | None":
        while True:
            try:
                connection = self._idle.pop()  # One atomic step, so no lock is needed.
            except IndexError:
                return None
            if connection.is_usable():
                return connection
            connection.socket.close()

    def _connect(self, deadline_s: float) -> "_Connection":
        try:
            stream = socket.create_connection((self._host, self._port), _time_left_s(deadline_s))
            stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._tls:
                stream = self._tls.wrap_socket(stream, server_hostname=self._host)
        except ssl.SSLCertVerificationError as error:
            raise RequestError(
                f"The certificate of {self._netloc} is not trusted: {error.verify_message}. "
                "Give the certificate that signed it as ca_file (--ca-file)."
            ) from None
        except (OSError, UnicodeError) as error:
            raise ConnectError(str(error)) from error
        return _Connection(stream)


def is_header_safe(value: object) -> bool:
    """Tells whether `value` can go in a request's head without changing its structure."""
    return isinstance(value, str) and value.isascii() and value.isprintable()


class _Connection:
    """One socket, and the bytes that have been received on it but not yet read."""

    def __init__(self, stream: socket.socket) -> None:
        self.socket = stream
        self._pid = os.getpid()
        self._unread = bytearray()
        self._deadline_s = 0.0
        self._poll = select.poll()
        self._poll.register(stream, select.POLLIN)

    def is_usable(self) -> bool:
        if self._pid != os.getpid():  # After a fork, the socket is still the parent's.
            return False
        # An idle connection that has something to read has been closed by the server.
        return not self._unread and not self._poll.poll(0)

    def exchange(self, request: bytes, deadline_s: float) -> Reply:
        self._deadline_s = deadline_s
        self.socket.settimeout(_time_left_s(deadline_s))
        self.socket.sendall(request)
        try:
            return self._read_reply()
        except ValueError:
            raise ConnectionError("the answer is not HTTP") from None

    def _read_reply(self) -> Reply:
        head = self._read_until(_HEAD_END).decode("latin-1")
        status_line, *header_lines = head.split("\r\n")
        status = int(status_line.removeprefix("HTTP/1.")[_STATUS_CODE])
        headers = {}
        for line in header_lines:
            name, _, value = line.partition(":")
            headers[name.lower()] = value.strip()

        # TorchServe states a length. A proxy may send chunks instead, or close the connection at the end.
        if "chunked" in headers.get("transfer-encoding", "").lower():
            body = self._read_chunks()
        elif "content-length" in headers:
            body = self._read_exactly(int(headers["content-length"]))
        else:
            body = self._read_until_closed()
        return Reply(status, headers, body)

    def _read_chunks(self) -> bytes:
        body = bytearray()
        while True:
            hex_size, _, _extensions = self._read_until(_LINE_END).partition(b";")
            size = int(hex_size, 16)
            if size == 0:
                break
            chunk = self._read_exactly(size + len(_LINE_END), limit=MAX_BODY_BYTES - len(body))
            body += chunk[: -len(_LINE_END)]
        while self._read_until(_LINE_END):  # Trailers may follow, up to an empty line.
            pass
        return bytes(body)

    def _read_until_closed(self) -> bytes:
        while len(self._unread) <= MAX_BODY_BYTES:
            if self._receive() == 0:
                break
        return self._read_exactly(len(self._unread))

    def _read_until(self, mark: bytes) -> bytes:
        """Returns the bytes before the next `mark`, and drops the mark."""
        while True:
            end = self._unread.find(mark)
            if end >= 0:
                return self._read_exactly(end + len(mark))[:end]
            if len(self._unread) > _MAX_HEAD_BYTES:
                raise ValueError("a line has no end")
            self._receive_more()

    def _read_exactly(self, size: int, limit: int = MAX_BODY_BYTES) -> bytes:
        if not 0 <= size <= limit:
            raise ConnectionError(f"the answer is over the limit of {MAX_BODY_BYTES:,} bytes")
        while len(self._unread) < size:
            self._receive_more()
        data = bytes(memoryview(self._unread)[:size])
        del self._unread[:size]
        return data

    def _receive_more(self) -> None:
        if self._receive() == 0:
            raise ConnectionError("the server closed the connection")

    def _receive(self) -> int:
        """Waits for bytes and returns their number, which is 0 once the server has closed the connection."""
        self.socket.settimeout(_time_left_s(self._deadline_s))
        data = self.socket.recv(_RECEIVE_BYTES)
        self._unread += data
        return len(data)


def _split_url(url: str) -> SplitResult:
    try:
        parts = urlsplit(url)
        _ = parts.port  # This raises ValueError unless the port is a number.
    except ValueError:
        raise _not_a_server_url(url) from None
    has_credentials = "@" in parts.netloc
    if not parts.hostname or parts.scheme not in _DEFAULT_PORTS or has_credentials or not is_header_safe(url):
        raise _not_a_server_url(url)
    return parts


def _not_a_server_url(url: str) -> RequestError:
    _, _, without_credentials = url.rpartition("@")
    return RequestError(f"{shown(without_credentials)} is not a server's URL, like http://127.0.0.1:8080.")


def _time_left_s(deadline_s: float) -> float:
    left_s = deadline_s - time.monotonic()
    if left_s <= 0:
        raise TimeoutError("timed out")
    return left_s


def _tls_context(ca_file: str | Path | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise RequestError(
            f"Can't read certificates from {ca_file}: {error.strerror}. Give a PEM file."
        ) from None

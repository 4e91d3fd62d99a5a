"""Calls a server with the methods of `Predictor`. Needs neither torch nor Numba."""

import random
import secrets
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import msgspec
import numpy as np
import numpy.typing as npt

from tierserve.common.errors import (
    AuthError,
    ConflictError,
    LimitError,
    RequestError,
    TierserveError,
    UnavailableError,
    shown,
)
from tierserve.serving.inputs.upserts import upserts
from tierserve.serving.messages import MAX_BODY_BYTES, Prediction
from tierserve.serving.wire import packing
from tierserve.serving.wire.connections import ConnectError, Connections, Reply, is_token
from tierserve.serving.wire.frames import LENGTH_HEADER

_FIRST_PAUSE_S = 0.05
_LONGEST_PAUSE_S = 2.0
_ERRORS = {
    error.status: error for error in (AuthError, ConflictError, LimitError, UnavailableError, TierserveError)
}


class Client:
    """Thread-safe. Each call ends within `timeout_s`, with its retries and the pauses between them.

    `ca_file` holds the certificates to trust for an https URL. `token` is sent as a bearer token, for a
    TorchServe of your own or a gateway.
    """

    def __init__(
        self,
        url: str,
        name: str,
        write_key: str | None = None,
        read_key: str | None = None,
        timeout_s: float = 60.0,
        *,
        retries: int = 7,
        ca_file: str | Path | None = None,
        token: str | None = None,
    ) -> None:
        if not 0 < timeout_s < 1e9 or retries < 0:
            raise RequestError("timeout_s must be a positive number of seconds, and retries 0 or more.")
        self._connections = Connections(url, ca_file)
        self._url, self._timeout_s, self._retries = url, timeout_s, retries
        self._reader = quote(name, safe="")
        self._writer = f"{self._reader}-write"
        bearer = _header("Authorization", token and f"Bearer {token}")
        self._headers = {
            self._reader: bearer + (_header("X-Read-Key", read_key) or _header("X-Write-Key", write_key)),
            self._writer: bearer + _header("X-Write-Key", write_key),
        }

    def predict(
        self, inputs: Any, shared: Any = None, entry: str | None = None, min_version: int | None = None
    ) -> Prediction:
        return self._infer(self._reader, packing.pack_predict(inputs, shared, entry, min_version))

    def write(self, table: Any, ids: Any = None, values: Any = None) -> int:
        """Sets rows of one table, or those of a KeyedJaggedTensor. Returns the durable version."""
        return self.apply(upsert=upserts(table, ids, values))

    def apply(
        self,
        upsert: Sequence[Mapping[str, Any]] = (),
        delete: Sequence[Mapping[str, Any]] = (),
        id: str | None = None,
        export: str | None = None,
    ) -> int:
        """Applies several changes as one. Without an `id` it makes one up, so that a retry is harmless."""
        write_id = secrets.token_hex(16) if id is None else id
        fields = {"id": write_id, "export": export, "upsert": upsert, "delete": delete}
        return self._infer(self._writer, packing.pack_write(fields)).version

    def read(self, table: str, ids: Any) -> npt.NDArray[np.float32]:
        message = packing.pack_write({"op": "read", "table": table, "ids": ids})
        return self._infer(self._writer, message).outputs["values"]

    def rollback(self, to: int, export: str | None = None) -> int:
        """Not sent again once it may have been applied: that would undo the writes made since."""
        message = packing.pack_write({"op": "rollback", "to": to, "export": export})
        return self._infer(self._writer, message, repeatable=False).version

    def describe(self) -> dict[str, Any]:
        reply = self._post(self._reader, "Content-Type: application/json\r\n", b'{"op":"describe"}', True)
        if "export" not in (description := _fields(reply)):
            raise self._foreign(reply)
        return description

    def close(self) -> None:
        self._connections.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _infer(self, model: str, message: packing.Message, repeatable: bool = True) -> Prediction:
        body, header_length = message
        if len(body) > MAX_BODY_BYTES:
            raise LimitError(
                f"The request has {len(body):,} bytes; the limit is {MAX_BODY_BYTES:,}. Split it."
            )
        headers = f"Content-Type: application/octet-stream\r\n{LENGTH_HEADER}: {header_length}\r\n"
        reply = self._post(model, headers, body, repeatable)
        try:
            return packing.unpack(reply.body, reply.headers.get(LENGTH_HEADER.lower()))
        except (RequestError, KeyError) as error:
            raise self._foreign(reply) from error

    def _post(self, model: str, headers: str, body: bytes, repeatable: bool) -> Reply:
        deadline_s = time.monotonic() + self._timeout_s
        path, headers = f"/v2/models/{model}/infer", headers + self._headers[model]
        for attempt in range(self._retries + 1):
            try:
                reply = self._connections.post(path, headers, body, deadline_s)
            except OSError as cause:
                error: TierserveError = UnavailableError(f"No answer from {self._url}: {self._why(cause)}")
                untouched = isinstance(cause, ConnectError)
            else:
                if reply.status == 200:
                    return reply
                error, untouched = self._error(reply), reply.status in (429, 503)
            if not isinstance(error, UnavailableError):
                break
            if not (repeatable or untouched):
                raise UnavailableError(
                    f"{error} It may have been applied: check the version before trying again."
                )
            pause_s = min(_FIRST_PAUSE_S * 2.0 ** min(attempt, 20), _LONGEST_PAUSE_S) * random.uniform(0.5, 1)
            if attempt == self._retries or time.monotonic() + pause_s >= deadline_s:
                break
            time.sleep(pause_s)
        raise error

    def _why(self, cause: OSError) -> str:
        if isinstance(cause, TimeoutError):
            return f"timeout_s ({self._timeout_s:g}) ran out."
        return f"{cause}. Check that the server is running, and its port and scheme (http or https)."

    def _error(self, reply: Reply) -> TierserveError:
        fields = _fields(reply)
        if isinstance(message := fields.get("error"), str):
            return _ERRORS.get(reply.status, RequestError)(message)
        # Not from our handlers but from what stands before them: a full queue, a dead worker, a proxy.
        said = shown(fields.get("message") or reply.body.decode(errors="replace"), 300)
        message = f"{self._url} answered {reply.status}: {said}."
        if reply.status >= 500 or reply.status == 429:
            return UnavailableError(message)
        if reply.status == 403 or fields.get("type") == "InvalidKeyException":
            return AuthError(f"{message} Check the token.")
        return _ERRORS.get(reply.status, RequestError)(f"{message} Check the URL and the model's name.")

    def _foreign(self, reply: Reply) -> TierserveError:
        return RequestError(f"{self._url} answered {shown(reply.body[:80])}, which no tierserve model does.")


def _header(name: str, value: str | None) -> str:
    if not value:
        return ""
    if not (isinstance(value, str) and is_token(value.strip())):
        raise RequestError(f"The key or token for {name} must be one line of ASCII text.")
    return f"{name}: {value.strip()}\r\n"


def _fields(reply: Reply) -> dict[str, Any]:
    try:
        return msgspec.json.decode(reply.body, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError):
        return {}

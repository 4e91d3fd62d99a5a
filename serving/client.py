"""Calls a server with the methods of `Predictor`. It needs neither torch nor Numba."""

import random
import secrets
import time
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple, Self
from urllib.parse import quote

import msgspec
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
from tierserve.serving.messages import Prediction
from tierserve.serving.wire import packing
from tierserve.serving.wire.connections import ConnectError, Connections, Reply, is_header_safe
from tierserve.serving.wire.frames import LENGTH_HEADER, check_request_size

_FIRST_PAUSE_S = 0.05
_LONGEST_PAUSE_S = 2.0
_MAX_DOUBLINGS = 20  # This keeps the power finite, however many retries there are.
_ERRORS_BY_STATUS = {
    error.status: error for error in (AuthError, ConflictError, LimitError, UnavailableError, TierserveError)
}
_TURNED_AWAY = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)


class _ModelRoute(NamedTuple):
    """Where one of a model's two names is called, and with which keys."""

    path: str
    header_lines: str


class Client:
    """A model on a server, with the methods of `Predictor`.

    Threads may share a client, and so may a forked process. It keeps its connections until it is closed.
    It retries a lost connection, a dead worker, a 429 and a 503, with growing pauses.

    Besides the errors that each method lists, any call can raise AuthError for a missing or wrong key,
    LimitError for a request or an answer that is too large, and UnavailableError once its retries or its
    time have run out.

    Args:
        url: The server's address, such as "http://127.0.0.1:8080".
        name: The name under which the model is served.
        write_key: The key for `write`, `apply`, `read` and `rollback`. It also does for a read key.
        read_key: The key for `predict` and `describe`, if the server requires one.
        timeout_s: The time within which each call ends, with its retries and the pauses between them.
        retries: How many more times a request may be sent.
        ca_file: A PEM file of the certificates to trust for an https URL, in place of the system's.
        token: A bearer token, for a TorchServe of your own or a gateway.

    Raises:
        RequestError: An argument is not valid. The server is not called until a method is.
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
        self._url = url
        self._timeout_s = timeout_s
        self._retries = retries

        token_line = ""
        if token:
            token_line = _header_line("Authorization", f"Bearer {token}")
        write_key_line = _header_line("X-Write-Key", write_key)
        read_key_line = write_key_line
        if read_key:
            read_key_line = _header_line("X-Read-Key", read_key)
        quoted_name = quote(name, safe="")
        self._predict_route = _ModelRoute(f"/v2/models/{quoted_name}/infer", token_line + read_key_line)
        self._write_route = _ModelRoute(f"/v2/models/{quoted_name}-write/infer", token_line + write_key_line)

    def predict(
        self, inputs: Any, shared: Any = None, entry: str | None = None, min_version: int | None = None
    ) -> Prediction:
        """Scores a batch of examples.

        Args:
            inputs: The model's inputs by name, or a record for each example. A value may be a list, an
                array, a tensor or a KeyedJaggedTensor. docs/serving.md lists the forms.
            shared: The inputs that are the same for every example, each given once.
            entry: The entry point to run, if it is not the model's own `forward`.
            min_version: The oldest version of the rows that the answer may reflect.

        Returns:
            The outputs as arrays by name, and the version of the rows that they reflect.

        Raises:
            RequestError: An input is missing or wrong, or there is no such entry point.
        """
        return self._infer(self._predict_route, packing.pack_predict(inputs, shared, entry, min_version))

    def write(self, table: Any, ids: Any = None, values: Any = None) -> int:
        """Replaces or adds rows.

        Args:
            table: The name of a table, or of a feature that reads it. Or a KeyedJaggedTensor, given alone,
                whose values are the ids and whose weights are the rows.
            ids: The ids of the rows.
            values: A row of floats for each id, or for a data table values of its buffer's own shape.

        Returns:
            The version that has the rows. They are durable by then.

        Raises:
            RequestError: The table, an id or a row is wrong. Nothing was written.
        """
        return self.apply(upsert=upserts(table, ids, values))

    def apply(
        self,
        upsert: Sequence[Mapping[str, Any]] = (),
        delete: Sequence[Mapping[str, Any]] = (),
        id: str | None = None,
        export: str | None = None,
    ) -> int:
        """Applies several changes as one: all of them or none, and the deletes first.

        Args:
            upsert: The rows to replace or add, each change with "table", "ids" and "values".
            delete: The ids to remove from key-value tables, each change with "table" and "ids".
            id: A name for this write, which the server applies only once. Without it the client makes one
                up, so that its own retries are harmless.
            export: The id of the export that the rows are meant for. Any other export refuses them.

        Returns:
            The version that has the changes. They are durable by then.

        Raises:
            RequestError: A change is wrong. Nothing was applied.
            ConflictError: Another export is being served, or `id` was used for a different write.
            UnavailableError: The write may or may not have been applied. Under the same `id`, it is safe
                to send again.
        """
        if id is None:
            id = secrets.token_hex(16)
        request = packing.pack_write({"id": id, "export": export, "upsert": upsert, "delete": delete})
        return self._infer(self._write_route, request).version

    def read(self, table: str, ids: Any) -> npt.NDArray[Any]:
        """Reads rows as they are served, which is after quantization.

        Args:
            table: The name of a table, or of a feature that reads it.
            ids: The ids of the rows.

        Returns:
            An array with a row for each id: float32, or a data table's own type and shape.

        Raises:
            RequestError: The table or an id is wrong.
        """
        request = packing.pack_write({"op": "read", "table": table, "ids": ids})
        return self._infer(self._write_route, request).outputs["values"]

    def rollback(self, to: int, export: str | None = None) -> int:
        """Makes the rows of an earlier version the next version.

        It is not sent again once it may have been applied, since that would undo the writes made meanwhile.

        Args:
            to: The version to return to.
            export: The id of the export that the version belongs to. Any other export refuses it.

        Returns:
            The new version.

        Raises:
            RequestError: The version is not among those that are kept.
            ConflictError: Another export is being served.
            UnavailableError: There was no answer. The message says if it may have been applied.
        """
        request = packing.pack_write({"op": "rollback", "to": to, "export": export})
        return self._infer(self._write_route, request, repeatable=False).version

    def describe(self) -> dict[str, Any]:
        """Returns the model's inputs, outputs, entry points, tables, export id, version and an example.

        Raises:
            RequestError: What answered is not a tierserve model.
        """
        reply = self._post(self._predict_route, "Content-Type: application/json\r\n", b'{"op":"describe"}')
        description = _json_fields(reply)
        if "export" not in description:
            raise self._not_a_model(reply)
        return description

    def close(self) -> None:
        """Closes the connections that the client keeps. A later call opens a new one."""
        self._connections.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _infer(
        self, route: _ModelRoute, request: packing.PackedRequest, repeatable: bool = True
    ) -> Prediction:
        check_request_size(request.body)
        header_lines = (
            f"Content-Type: application/octet-stream\r\n{LENGTH_HEADER}: {request.header_length}\r\n"
        )
        reply = self._post(route, header_lines, request.body, repeatable)
        try:
            return packing.unpack(reply.body, reply.headers.get(LENGTH_HEADER.lower()))
        except (RequestError, KeyError) as error:
            raise self._not_a_model(reply) from error

    def _post(self, route: _ModelRoute, header_lines: str, body: bytes, repeatable: bool = True) -> Reply:
        """Returns a successful reply, with retries. `repeatable` says that applying twice is harmless."""
        deadline_s = time.monotonic() + self._timeout_s
        header_lines += route.header_lines
        retries_made = 0
        while True:
            error: TierserveError
            try:
                reply = self._connections.post(route.path, header_lines, body, deadline_s)
            except OSError as cause:
                error = self._no_answer(cause)
                may_be_applied = not isinstance(cause, ConnectError)
            else:
                if reply.status == 200:
                    return reply
                error = self._refusal(reply)
                may_be_applied = reply.status not in _TURNED_AWAY

            if not isinstance(error, UnavailableError):
                raise error
            if may_be_applied and not repeatable:
                raise UnavailableError(
                    f"{error} It may have been applied: check the version before trying again."
                )
            pause_s = _pause_s(retries_made)
            if retries_made >= self._retries or time.monotonic() + pause_s >= deadline_s:
                raise error
            time.sleep(pause_s)
            retries_made += 1

    def _no_answer(self, cause: OSError) -> UnavailableError:
        if isinstance(cause, TimeoutError):
            reason = f"timeout_s ({self._timeout_s:g}) ran out."
        else:
            reason = f"{cause}. Check that the server is running, and its port and scheme (http or https)."
        return UnavailableError(f"No answer from {self._url}: {reason}")

    def _refusal(self, reply: Reply) -> TierserveError:
        """Returns the error that a reply with any status but 200 stands for."""
        fields = _json_fields(reply)
        error_class = _ERRORS_BY_STATUS.get(reply.status, RequestError)
        if isinstance(fields.get("error"), str):
            return error_class(fields["error"])

        # The reply is not from our handlers, but from what stands before them: TorchServe or a proxy.
        said = fields.get("message") or reply.body.decode(errors="replace")
        message = f"{self._url} answered {reply.status}: {shown(said, 300)}."
        if reply.status >= HTTPStatus.INTERNAL_SERVER_ERROR or reply.status == HTTPStatus.TOO_MANY_REQUESTS:
            return UnavailableError(message)  # A worker died, or the queue is full.
        if reply.status == HTTPStatus.FORBIDDEN or fields.get("type") == "InvalidKeyException":
            return AuthError(f"{message} Check the token.")
        return error_class(f"{message} Check the URL and the model's name.")

    def _not_a_model(self, reply: Reply) -> RequestError:
        return RequestError(f"{self._url} answered {shown(reply.body[:80])}, which no tierserve model does.")


def _pause_s(retries_made: int) -> float:
    """The pause doubles with each retry. It is partly random, so that clients don't all return at once."""
    doubled_s = _FIRST_PAUSE_S * 2.0 ** min(retries_made, _MAX_DOUBLINGS)
    return min(doubled_s, _LONGEST_PAUSE_S) * random.uniform(0.5, 1)


def _header_line(name: str, secret: str | None) -> str:
    """Returns the header that carries a key or token, or nothing if there is none."""
    if not secret:
        return ""
    if not isinstance(secret, str) or not is_header_safe(secret.strip()):
        raise RequestError(f"The key or token for {name} must be one line of ASCII text.")
    return f"{name}: {secret.strip()}\r\n"


def _json_fields(reply: Reply) -> dict[str, Any]:
    """Returns the fields of a reply's body, or none if it is not a JSON object."""
    try:
        return msgspec.json.decode(reply.body, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError):
        return {}

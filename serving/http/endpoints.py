"""HTTP requests in, HTTP responses out, a batch at a time. Any server can stand in front."""

import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from tierserve.common.errors import (
    AuthError,
    LimitError,
    RequestError,
    TierserveError,
    UnavailableError,
    choices,
    shown,
)
from tierserve.serving.folder.replica_status import check_following
from tierserve.serving.http.keys import AccessKeys, matches
from tierserve.serving.messages import MAX_BODY_BYTES, Prediction, Query
from tierserve.serving.runtime.runner import Runner
from tierserve.serving.settings import Settings
from tierserve.serving.wire import calls
from tierserve.serving.wire.calls import Call, HttpRequest, HttpResponse
from tierserve.serving.writes.choice import new_write_service

__all__ = ["HttpRequest", "HttpResponse", "PredictEndpoint", "WriteEndpoint"]

logger = logging.getLogger(__name__)

_MAX_MESSAGE_BYTES = 2000
_SPARE_BYTES = 8 * _MAX_MESSAGE_BYTES  # kept for each response: its headers, or a refusal in its place

T = TypeVar("T")


class _Endpoint(ABC):
    """Requests without an "op" do the endpoint's main work, all together; ops run after them, one by one."""

    def __init__(self, name: str, max_response_bytes: int) -> None:
        self._name = name
        self._max_response_bytes = max_response_bytes
        self._refusals: Counter[int] = Counter()

    def handle(self, requests: list[HttpRequest]) -> list[HttpResponse]:
        """One response for each request, together within `max_response_bytes`. Never raises."""
        parsed = [_attempt(self._read, request) for request in requests]
        main = {
            i: call for i, call in enumerate(parsed) if isinstance(call, Call) and "op" not in call.fields
        }
        results = _attempt(self._run, list(main.values())) if main else []
        if isinstance(results, TierserveError):
            results = [results] * len(main)
        done = dict(zip(main, results, strict=True))
        room_bytes = self._max_response_bytes - _SPARE_BYTES * len(requests)
        responses = []
        for i, call in enumerate(parsed):
            answer = _attempt(self._answer, call, done.get(i), room_bytes) if isinstance(call, Call) else call
            if isinstance(answer, TierserveError):
                answer = self._refusal(answer)
            else:
                room_bytes -= max(len(answer.body) - _MAX_MESSAGE_BYTES, 0)
            responses.append(answer)
        return responses

    def _answer(self, call: Call, result: Any, room_bytes: int) -> HttpResponse:
        if isinstance(result, TierserveError):
            raise result
        response = self._op(call) if result is None else self._encode(call, result)
        size = len(response.body)
        if size > (limit := self._max_response_bytes - _SPARE_BYTES):
            raise LimitError(
                f"The answer has {size:,} bytes; the limit is {limit:,}. Ask for less at a time."
            )
        if size > max(room_bytes, _MAX_MESSAGE_BYTES):
            raise UnavailableError("The answer is too large to go with those batched beside it. Try again.")
        return response

    def _refusal(self, error: TierserveError) -> HttpResponse:
        self._refusals[error.status] += 1
        message = str(error).encode(errors="replace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
        return calls.json_response({"error": message}, error.status)

    @abstractmethod
    def _read(self, request: HttpRequest) -> Call: ...

    @abstractmethod
    def _run(self, batch: list[Call]) -> list[Any]: ...

    @abstractmethod
    def _encode(self, call: Call, result: Any) -> HttpResponse: ...

    @abstractmethod
    def _op(self, call: Call) -> HttpResponse: ...


class PredictEndpoint(_Endpoint):
    def __init__(
        self,
        settings: Settings,
        require_read_key: bool = False,
        name: str | None = None,
        max_response_bytes: int = MAX_BODY_BYTES,
    ) -> None:
        super().__init__(name or settings.folder_path.name, max_response_bytes)
        state = settings.state_path
        self._keys = [AccessKeys(state, "read"), AccessKeys(state, "write")] if require_read_key else []
        self._settings, self._runner = settings, Runner(settings)

    def counters(self) -> dict[str, Any]:
        return {**self._runner.counters(), "refusals": dict(self._refusals)}

    def close(self) -> None:
        self._runner.close()

    def _read(self, request: HttpRequest) -> Call:
        if self._keys:
            _admit(request, ("X-Read-Key", "X-Write-Key"), self._keys)
        call = calls.read_predict(request)
        if "upsert" in call.fields or "delete" in call.fields:
            raise RequestError(f"This model only predicts. Send writes to /predictions/{self._name}-write.")
        if "op" not in call.fields:
            _check_fields(call, required=("inputs",), optional=("shared", "entry", "min_version"))
        return call

    def _run(self, batch: list[Call]) -> list[Any]:
        results = _attempt(self._runner.predict_many, [Query(**call.fields) for call in batch])
        if not isinstance(results, TierserveError):
            return results
        # A bug has struck. Scoring changes nothing, so each request can have a try alone.
        return [results] if len(batch) == 1 else [self._run([call])[0] for call in batch]

    def _encode(self, call: Call, result: Prediction) -> HttpResponse:
        if call.infer:
            return calls.infer_response(call.infer, self._name, result.outputs, result.version)
        return calls.json_response({"outputs": result.outputs, "version": result.version})

    def _op(self, call: Call) -> HttpResponse:
        op = _op_name(call, ("describe", "ready"))
        _check_fields(call, required=("op",))
        description = self._runner.describe()
        if op == "describe":
            return calls.json_response(description)
        if self._settings.updates:
            check_following(self._settings.state_path)
        try:
            self._runner.check()
        except TierserveError as error:
            raise UnavailableError(f"The model can't score its own example: {error}") from None
        return calls.json_response(
            {"ready": True, **{key: description[key] for key in ("export", "version")}}
        )


class WriteEndpoint(_Endpoint):
    """Every request needs the write key, whatever `require_read_key` says."""

    def __init__(
        self,
        settings: Settings,
        require_read_key: bool = False,
        name: str | None = None,
        max_response_bytes: int = MAX_BODY_BYTES,
    ) -> None:
        super().__init__(name or f"{settings.folder_path.name}-write", max_response_bytes)
        self._keys = [AccessKeys(settings.state_path, "write")]
        self._write_service = new_write_service(settings)
        self._write_service.open()

    def counters(self) -> dict[str, Any]:
        return {**self._write_service.counters(), "refusals": dict(self._refusals)}

    def close(self) -> None:
        self._write_service.close()

    def _read(self, request: HttpRequest) -> Call:
        _admit(request, ("X-Write-Key",), self._keys)
        return calls.read_write(request)

    def _run(self, batch: list[Call]) -> list[Any]:
        return self._write_service.apply_many([call.fields for call in batch])

    def _encode(self, call: Call, result: int, **arrays: Any) -> HttpResponse:
        if call.infer:
            return calls.infer_response(call.infer, self._name, arrays, result)
        return calls.json_response({**arrays, "version": result})

    def _op(self, call: Call) -> HttpResponse:
        op, fields = _op_name(call, ("read", "rollback", "describe")), call.fields
        if op == "read":
            _check_fields(call, required=("op", "table", "ids"))
            rows, version = self._write_service.read(fields["table"], fields["ids"])
            return self._encode(call, version, values=rows)
        if op == "rollback":
            _check_fields(call, required=("op", "to"), optional=("export",))
            return self._encode(call, self._write_service.rollback(fields["to"], fields.get("export")))
        _check_fields(call, required=("op",))
        return calls.json_response(self._write_service.describe())


def _attempt(step: Callable[..., T], *arguments: Any) -> T | TierserveError:
    try:
        return step(*arguments)
    except TierserveError as error:
        return error
    except Exception as error:
        logger.exception("A request failed unexpectedly")
        return TierserveError(
            f"An internal error ({type(error).__name__}). The server's log has the details."
        )


def _admit(request: HttpRequest, headers: tuple[str, ...], kinds: list[AccessKeys]) -> None:
    given = [key for header in headers if (key := request.headers.get(header.lower()))]
    if not any(matches(key, keys.current()) for keys in kinds for key in given):
        raise AuthError(
            f"The {headers[0]} header is {'wrong' if given else 'missing'}. The key is the server's "
            f"{kinds[0].variable}, or else in {kinds[0].path.name} in its state folder."
        )


def _op_name(call: Call, known: tuple[str, ...]) -> str:
    op = call.fields["op"]
    if not isinstance(op, str) or op not in known:
        raise RequestError(f"This model has no op {shown(op)}. {choices(shown(op), known)}")
    return op


def _check_fields(call: Call, required: Collection[str], optional: Collection[str] = ()) -> None:
    known = [*required, *optional]
    for name in call.fields:
        if name not in known:
            raise RequestError(f"The request has an unknown field {shown(name)}. {choices(name, known)}")
    for name in required:
        if name not in call.fields:
            raise RequestError(f'The request needs "{name}".')

"""The server's side: every form of request becomes the plain JSON one, and is answered in its own form."""

import re
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from tierserve.common.errors import LimitError, RequestError, choices, nearest, shown
from tierserve.serving.messages import MAX_BODY_BYTES
from tierserve.serving.wire import frames, text
from tierserve.serving.wire.frames import Array, InferRequest, InferResponse, WireTensor

JSON = "application/json"

_CHANGE_FIELD = re.compile(r"(upsert|delete)\.([0-9]{1,4})\.(\w+)")
_SMALL_HEADER_BYTES = 8192
_WRITE_PARAMETERS = ("op", "id", "export", "table", "to")


class MediaTypeError(RequestError):
    """The body is in a form that can't be read."""

    status = 415


class HttpRequest(NamedTuple):
    body: bytes
    headers: Mapping[str, str]  # names in lower case


class HttpResponse(NamedTuple):
    status: int
    body: bytes
    headers: dict[str, str]


class Call(NamedTuple):
    fields: dict[str, Any]
    infer: InferRequest | None  # None for plain JSON


def read_predict(request: HttpRequest) -> Call:
    call, tensors = _read(request)
    if call.infer is None:
        return call
    parameters = _parameters(call.infer, ("entry", "shared", "min_version"))
    shared = _shared_names(parameters.pop("shared", ""), tensors)
    for name, value in parameters.items():
        _put(call.fields, name, value)
    for name, value in tensors.items():
        _put(call.fields.setdefault("shared" if name in shared else "inputs", {}), name, value)
    return call


def read_write(request: HttpRequest) -> Call:
    """In an infer request, tensors and parameters are named by their place: `upsert.0.ids`."""
    call, tensors = _read(request)
    if call.infer is None:
        return call
    for name, value in [*_parameters(call.infer, _WRITE_PARAMETERS).items(), *tensors.items()]:
        if place := _CHANGE_FIELD.fullmatch(name):
            _put(_change(call.fields, place[1], int(place[2])), place[3], value)
        else:
            _put(call.fields, name, value)
    return call


def json_response(fields: Mapping[str, Any], status: int = 200) -> HttpResponse:
    """JSON has no NaN or infinity: they become null."""
    return HttpResponse(status, _ENCODER.encode(fields), {"Content-Type": JSON})


def infer_response(
    infer: InferRequest, model_name: str, outputs: dict[str, Array], version: int
) -> HttpResponse:
    tensors, parts = [], []
    for name, binary in _requested(infer, outputs).items():
        array = _within_limit(outputs[name])
        if binary:
            tensors.append(frames.binary_tensor(name, array))
            parts.append(array)
        else:
            tensors.append(
                WireTensor(name, frames.DATATYPES[array.dtype], array.shape, data=array.ravel().tolist())
            )
    body, length = frames.join(InferResponse(model_name, tensors, {"version": version}, infer.id), parts)
    if not parts:
        return HttpResponse(200, body, {"Content-Type": JSON})
    return HttpResponse(
        200, body, {"Content-Type": "application/octet-stream", frames.LENGTH_HEADER: str(length)}
    )


def _within_limit(array: Array) -> Array:
    if array.nbytes > MAX_BODY_BYTES:  # before it is copied, or becomes eight times as much in Python objects
        raise LimitError(f"The answer is over the limit of {MAX_BODY_BYTES:,} bytes. Ask for less at a time.")
    return array


_ENCODER = msgspec.json.Encoder(enc_hook=lambda array: _within_limit(array).tolist())


def _read(request: HttpRequest) -> tuple[Call, dict[str, Any]]:
    _check_body(request)
    if (header_length := request.headers.get(frames.LENGTH_HEADER.lower())) is not None:
        head, binary = frames.split(request.body, header_length)
        read_header = _read_small_header if len(head) < _SMALL_HEADER_BYTES else _read_header
        return _unpack(read_header(head, len(binary)), binary)
    fields = _object(text.loads(request.body))
    if not _is_infer(fields):
        return Call(fields, None), {}
    try:
        infer = msgspec.convert(fields, InferRequest)
    except msgspec.ValidationError as error:
        raise RequestError(f"This is not a valid Open Inference Protocol request: {error}.") from None
    frames.check_tensors(infer.inputs, 0)
    return _unpack(infer, memoryview(b""))


def _read_header(head: bytes, binary_bytes: int) -> InferRequest:
    infer = text.loads_as(head, InferRequest)
    frames.check_tensors(infer.inputs, binary_bytes)
    return infer


_read_small_header = lru_cache(256)(_read_header)  # requests of one size have the same header


def _check_body(request: HttpRequest) -> None:
    if len(request.body) > MAX_BODY_BYTES:
        raise LimitError(
            f"The request has {len(request.body):,} bytes; the limit is {MAX_BODY_BYTES:,}. Split it."
        )
    if (encoding := request.headers.get("content-encoding", "identity")).lower() != "identity":
        raise MediaTypeError(f"Content-Encoding {shown(encoding)} is not read. Send the body uncompressed.")
    if request.body:
        return
    if "form" in request.headers.get("content-type", "").lower():
        raise MediaTypeError(
            "The body was sent as a form, which is curl's default, and was lost on the way. "
            f"Send it as JSON: curl -H 'Content-Type: {JSON}' -d ..."
        )
    raise RequestError('The request has no body. POST a JSON object; {"op": "describe"} gives an example.')


def _object(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise RequestError('The body must be a JSON object, such as {"inputs": ...} or {"upsert": ...}.')
    return value


def _is_infer(fields: dict[str, Any]) -> bool:
    """Both forms may have a list under "inputs": of tensors, or of per-example records."""
    match fields.get("inputs"):
        case [{"datatype": str()}, *_] | [{"name": str(), "shape": _, "data": _}, *_]:
            return True
    return False


def _unpack(infer: InferRequest, binary: memoryview) -> tuple[Call, dict[str, Any]]:
    fields: dict[str, Any] = {}
    tensors: dict[str, Any] = {}
    for tensor, value in zip(infer.inputs, frames.read_tensors(infer.inputs, binary), strict=True):
        if tensor.parameters and tensor.parameters.json:
            for name, field in _object(value).items():
                _put(fields, name, field)
        else:
            _put(tensors, tensor.name, value)
    return Call(fields, infer), tensors


def _parameters(infer: InferRequest, known: Collection[str]) -> dict[str, Any]:
    """Ours. Clients and gateways add others, which are ignored unless they look like a slip."""
    ours = {}
    if len(infer.parameters or ()) > frames.MAX_TENSORS:
        raise LimitError(f"The limit is {frames.MAX_TENSORS:,} parameters a request.")
    for name, value in (infer.parameters or {}).items():
        if name in known or _CHANGE_FIELD.fullmatch(name):
            ours[name] = value
        elif len(name) < 8 and (guess := nearest(name, known)):
            raise RequestError(f"Unknown parameter {shown(name)}. Did you mean {shown(guess)}?")
    return ours


def _shared_names(listed: Any, tensors: Collection[str]) -> set[str]:
    """The tensors meant by "user,context": `user` covers `user.values` too."""
    if not isinstance(listed, str):
        raise RequestError('The parameter "shared" must be a string of input names, with commas between.')
    if not listed:
        return set()
    wanted = {name.strip() for name in listed.split(",", frames.MAX_TENSORS)}
    names = {tensor: {tensor, tensor.rpartition(".")[0], tensor.partition(".")[0]} for tensor in tensors}
    for name in wanted.difference(*names.values()):
        raise RequestError(f'"shared" names {shown(name)}, which was not sent. {choices(name, tensors)}')
    return {tensor for tensor in tensors if names[tensor] & wanted}


def _change(fields: dict[str, Any], kind: str, index: int) -> Any:
    changes = fields.setdefault(kind, [])
    if not isinstance(changes, list):
        raise RequestError(f'"{kind}" must be a list of changes.')
    changes.extend({} for _ in range(len(changes), index + 1))
    return changes[index]


def _put(target: Any, name: str, value: Any) -> None:
    if not isinstance(target, dict) or name in target:
        raise RequestError(f"{shown(name)} is given twice. Keep one.")
    target[name] = value


def _requested(infer: InferRequest, outputs: Collection[str]) -> dict[str, bool]:
    """The outputs to send, and whether each goes as binary."""
    binary = (infer.parameters or {}).get("binary_data_output") is True
    if not infer.outputs or not outputs:  # a write has been applied by now, so it must not be refused
        return dict.fromkeys(outputs, binary)
    requested = {}
    for output in infer.outputs:
        if output.name not in outputs:
            raise RequestError(f"There is no output {shown(output.name)}. {choices(output.name, outputs)}")
        parameters = output.parameters or frames.OutputParameters()
        if parameters.classification:
            raise RequestError("The classification extension is not offered. Ask for the output itself.")
        requested[output.name] = binary if parameters.binary_data is None else parameters.binary_data
    return requested

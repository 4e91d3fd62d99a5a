"""The Open Inference Protocol's infer messages: a JSON header, then the bytes of its binary tensors."""

import math
from collections.abc import Sequence
from itertools import chain
from typing import Annotated, Any

import msgspec
import numpy as np
import numpy.typing as npt

from tierserve.common.errors import LimitError, RequestError, choices, shown
from tierserve.serving.messages import MAX_BODY_BYTES
from tierserve.serving.wire import text

LENGTH_HEADER = "Inference-Header-Content-Length"
MAX_TENSORS = 20_000
MAX_STRINGS = 1_000_000  # elements of BYTES tensors in one message

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype("?"),
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
}
DATATYPES = {dtype: name for name, dtype in DTYPES.items()}
_STORED = {**DTYPES, "BF16": np.dtype("<u2"), "BYTES": np.dtype(object)}
_JSON_TYPES: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "f": {int, float}, "O": {str}}

Array = npt.NDArray[Any]
Size = Annotated[int, msgspec.Meta(ge=0)]


class TensorParameters(msgspec.Struct, omit_defaults=True, frozen=True):
    binary_data_size: Size | None = None
    json: bool = False  # ours: the one element of this BYTES tensor is a request in plain JSON


class WireTensor(msgspec.Struct, omit_defaults=True):
    name: str
    datatype: str
    shape: Annotated[tuple[Size, ...], msgspec.Meta(max_length=8)]
    parameters: TensorParameters | None = None
    data: list[Any] | None = None


class OutputParameters(msgspec.Struct):
    binary_data: bool | None = None
    classification: int = 0


class RequestedOutput(msgspec.Struct):
    name: str
    parameters: OutputParameters | None = None


class InferRequest(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    inputs: Annotated[list[WireTensor], msgspec.Meta(max_length=MAX_TENSORS)]
    outputs: Annotated[list[RequestedOutput], msgspec.Meta(max_length=MAX_TENSORS)] | None = None
    parameters: dict[str, Any] | None = None
    id: Annotated[str, msgspec.Meta(max_length=1000)] | None = None
    model_name: str | None = None  # some clients repeat these two from the URL
    model_version: str | None = None


class InferResponse(msgspec.Struct, omit_defaults=True):
    model_name: str
    outputs: list[WireTensor]
    parameters: dict[str, Any]
    id: str | None = None


def binary_tensor(name: str, array: Array) -> WireTensor:
    return WireTensor(name, DATATYPES[array.dtype], array.shape, TensorParameters(array.nbytes))


def join(header: InferRequest | InferResponse, parts: Sequence[Array | bytes]) -> tuple[bytes, int]:
    """A message's body, and the length of its header. Spaces pad the header, to align the tensors."""
    head = msgspec.json.encode(header)
    head += b" " * (-len(head) % 8)
    buffers: list[Any] = [part if isinstance(part, bytes) else np.ascontiguousarray(part) for part in parts]
    return b"".join([head, *buffers]), len(head)


def split(body: bytes, header_length: str) -> tuple[bytes, memoryview]:
    if not (header_length.isdecimal() and len(header_length) < 20 and 0 < int(header_length) <= len(body)):
        raise RequestError(
            f"{LENGTH_HEADER} is {shown(header_length)}, but it must be the length of the JSON "
            f"that starts this body of {len(body):,} bytes."
        )
    return body[: int(header_length)], memoryview(body)[int(header_length) :]


def check_tensors(tensors: list[WireTensor], binary_bytes: int) -> None:
    """All that can be told from a header, and the number of bytes after it."""
    if sum(_extent(tensor) for tensor in tensors if tensor.datatype == "BYTES") > MAX_STRINGS:
        raise LimitError(f"The limit is {MAX_STRINGS:,} strings a request. Send ids as INT64 or UINT64.")
    offset = 0
    for tensor in tensors:
        size = tensor.parameters.binary_data_size if tensor.parameters else None
        _check(tensor, size, binary_bytes - offset)
        offset += size or 0
    if offset != binary_bytes:
        raise RequestError(
            f"The body has {binary_bytes:,} bytes after its JSON, but the tensors' binary_data_size "
            f"add up to {offset:,}."
        )


def read_tensors(tensors: list[WireTensor], binary: memoryview) -> list[Any]:
    """Each checked tensor's value: an array, over `binary` where possible, or nested lists of strings."""
    values, offset = [], 0
    for tensor in tensors:
        if (size := tensor.parameters.binary_data_size if tensor.parameters else None) is None:
            values.append(_from_json(tensor))
        else:
            values.append(_from_binary(tensor, binary[offset : offset + size]))
            offset += size
    return values


def _extent(tensor: WireTensor) -> int:
    """Its number of elements, but an empty axis doesn't hide a huge one."""
    return math.prod(filter(None, tensor.shape))


def _wrong(tensor: WireTensor, problem: str) -> RequestError:
    return RequestError(f"Tensor {shown(tensor.name)} {problem}")


def _check(tensor: WireTensor, size: int | None, bytes_left: int) -> None:
    if tensor.datatype not in _STORED:
        raise _wrong(tensor, f"has datatype {shown(tensor.datatype)}. {choices(tensor.datatype, _STORED)}")
    if _extent(tensor) > MAX_BODY_BYTES:
        raise LimitError(f"Tensor {shown(tensor.name)} is over the limit of {MAX_BODY_BYTES:,} elements.")
    if (size is None) == (tensor.data is None):
        raise _wrong(tensor, 'needs either "data" or the parameter "binary_data_size".')
    if size is None:
        return
    if size > bytes_left:
        raise _wrong(
            tensor,
            f"has binary_data_size {shown(size)}, but {bytes_left:,} bytes are left. "
            f"Check the sizes and the {LENGTH_HEADER} header.",
        )
    needed = math.prod(tensor.shape) * _STORED[tensor.datatype].itemsize
    if tensor.datatype != "BYTES" and size != needed:
        raise _wrong(
            tensor, f"has {size:,} bytes, but {tensor.datatype} {list(tensor.shape)} takes {needed:,}."
        )


def _from_binary(tensor: WireTensor, data: memoryview) -> Any:
    if tensor.datatype == "BYTES":
        return _strings(tensor, data)
    array = np.frombuffer(data, _STORED[tensor.datatype])
    if tensor.datatype == "BF16":
        array = (array.astype(np.uint32) << 16).view(np.float32)
    elif tensor.datatype == "BOOL":
        array = array.view(np.uint8) != 0
    return (array if array.flags.aligned else array.copy()).reshape(tensor.shape)


def _strings(tensor: WireTensor, data: memoryview) -> Any:
    items, offset = [], 0
    for _ in range(math.prod(tensor.shape)):
        start = offset + 4
        offset = start + int.from_bytes(data[offset:start], "little")
        items.append(bytes(data[start:offset]))
    if offset != len(data):
        raise _wrong(tensor, f"must hold {len(items):,} strings, each after its length in 4 bytes.")
    if tensor.parameters and tensor.parameters.json:
        return text.loads(b"".join(items))
    return np.array([item.decode(errors="replace") for item in items], object).reshape(tensor.shape).tolist()


def _from_json(tensor: WireTensor) -> Any:
    if tensor.datatype == "BF16":
        raise _wrong(tensor, "is BF16, which has no JSON form. Send it as binary data, or as FP32.")
    dtype, items = _STORED[tensor.datatype], _flattened(tensor)
    if not set(map(type, items)) <= (allowed := _JSON_TYPES[dtype.kind]):
        stray = next(item for item in items if type(item) not in allowed)
        raise _wrong(tensor, f"is {tensor.datatype}, but holds {shown(stray)}.")
    try:
        if items and dtype.kind in "iu":  # NumPy 1 wraps around without a word
            for item in min(items), max(items):
                item.to_bytes(dtype.itemsize, signed=dtype.kind == "i")
        with np.errstate(over="raise"):
            array = np.array(items, dtype).reshape(tensor.shape)
    except (OverflowError, FloatingPointError):
        raise _wrong(tensor, f"holds a number that {tensor.datatype} can't. Use a wider datatype.") from None
    return array.tolist() if tensor.datatype == "BYTES" else array


def _flattened(tensor: WireTensor) -> list[Any]:
    """The protocol takes data either flat or nested as its shape says."""
    items = tensor.data or []
    for size in tensor.shape[1:]:
        if set(map(type, items)) == {list} and set(map(len, items)) == {size}:
            items = list(chain.from_iterable(items))
    if len(items) != math.prod(tensor.shape):
        raise _wrong(tensor, f"has data that doesn't fill its shape {list(tensor.shape)}.")
    return items

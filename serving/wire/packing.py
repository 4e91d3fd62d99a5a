"""The client's side: arrays and long lists of numbers go as binary tensors, and all else as plain JSON.

Nothing here knows the model or judges a value. The server does, so Client and Predictor agree.
"""

import json
from collections.abc import Mapping
from itertools import chain
from typing import Any

import msgspec
import numpy as np

from tierserve.common.errors import LimitError, RequestError
from tierserve.serving.inputs.names import fields_of, flatten
from tierserve.serving.inputs.values import to_numpy
from tierserve.serving.messages import MAX_NESTING, Prediction
from tierserve.serving.wire import frames, text
from tierserve.serving.wire.frames import Array, InferRequest, InferResponse, TensorParameters, WireTensor

_SHORT_LIST = 64  # below this many items, a tensor's own header costs more than the list as text
_JAGGED_PARTS = ("values", "lengths", "weights")

Message = tuple[bytes, int]  # the body, and the length of its header


def pack_predict(inputs: Any, shared: Any, entry: Any, min_version: Any = None) -> Message:
    arrays: dict[str, Array] = {}
    if fields_of(inputs):
        leaves, inputs = flatten(inputs, "inputs"), {}
        for name, leaf in leaves.items():
            if (array := _as_array(leaf)) is not None:
                arrays[name] = array
            elif jagged := _as_jagged(name, leaves):
                arrays.update(jagged)
            else:
                inputs[name] = leaf
    return _pack({"inputs": inputs, "shared": shared, "entry": entry, "min_version": min_version}, arrays)


def pack_write(fields: Mapping[str, Any]) -> Message:
    arrays: dict[str, Array] = {}

    def without_arrays(prefix: str, part: Any) -> Any:
        if not isinstance(part, Mapping):
            return part
        found = {key: array for key, value in part.items() if (array := _as_array(value)) is not None}
        arrays.update({f"{prefix}{key}": array for key, array in found.items()})
        return {key: value for key, value in part.items() if key not in found}

    rest = dict(fields)
    changes = {
        kind: [without_arrays(f"{kind}.{i}.", change) for i, change in enumerate(rest.pop(kind))]
        for kind in ("upsert", "delete")
        if isinstance(rest.get(kind), list | tuple)
    }
    return _pack(without_arrays("", rest) | changes, arrays)


def unpack(body: bytes, header_length: str | None) -> Prediction:
    head, binary = frames.split(body, header_length or str(len(body)))
    response = text.loads_as(head, InferResponse)
    frames.check_tensors(response.outputs, len(binary))
    values = frames.read_tensors(response.outputs, binary)
    outputs = {tensor.name: value.copy() for tensor, value in zip(response.outputs, values, strict=True)}
    return Prediction(outputs, response.parameters["version"])


def dumps(fields: Mapping[str, Any]) -> bytes:
    """A request's fields as JSON, without those that are None."""
    given = {name: value for name, value in fields.items() if value is not None}
    try:
        encoded = _ENCODER.encode(given)
        if b"null" in encoded:  # msgspec writes NaN as null, which the server would take for an empty bag
            encoded = json.dumps(given, default=_plain, separators=(",", ":")).encode()
    except RecursionError:
        raise LimitError(f"The request is nested too deeply; the limit is {MAX_NESTING} levels.") from None
    except (TypeError, ValueError, OverflowError) as error:
        raise RequestError(f"The request can't be sent: {error}. Use numbers, lists and arrays.") from None
    return encoded


def _pack(fields: Mapping[str, Any], arrays: dict[str, Array]) -> Message:
    names = sorted(arrays, key=lambda name: -arrays[name].itemsize)  # widest first keeps them all aligned
    encoded = dumps(fields)
    tensors = [frames.binary_tensor(name, arrays[name]) for name in names]
    tensors.append(WireTensor("request", "BYTES", (1,), TensorParameters(4 + len(encoded), json=True)))
    parts: list[Array | bytes] = [
        *(arrays[name] for name in names),
        len(encoded).to_bytes(4, "little"),
        encoded,
    ]
    return frames.join(InferRequest(tensors, parameters={"binary_data_output": True}), parts)


def _as_jagged(name: str, leaves: Mapping[str, Any]) -> dict[str, Array]:
    """A long list of bags of ids as values and lengths, unless it has other parts that go by its layout."""
    bags = leaves[name]
    if not isinstance(bags, list) or len(bags) < _SHORT_LIST or set(map(type, bags)) != {list}:
        return {}
    if name.rpartition(".")[2] in _JAGGED_PARTS or any(f"{name}.{part}" in leaves for part in _JAGGED_PARTS):
        return {}
    values = _numbers(list(chain.from_iterable(bags)))
    if values is None or values.dtype.kind != "i":
        return {}
    return {f"{name}.values": values, f"{name}.lengths": np.fromiter(map(len, bags), np.int64, len(bags))}


def _as_array(value: Any) -> Array | None:
    """`value` as an array that the protocol can carry, if that loses nothing."""
    if isinstance(value, list):
        return _regular(value) if len(value) >= _SHORT_LIST else None
    value = to_numpy(value)
    if type(value) is np.ndarray and value.dtype in frames.DATATYPES:
        return value
    return None


def _regular(items: list[Any]) -> Array | None:
    if set(map(type, items)) != {list}:
        return _numbers(items)
    if len(set(map(len, items))) > 1:
        return None
    array = _numbers(list(chain.from_iterable(items)))
    return None if array is None else array.reshape(len(items), -1)


def _numbers(items: list[Any]) -> Array | None:
    """Not a mixture, in which a float would round a 64-bit id."""
    kinds = set(map(type, items))
    if kinds == {float}:
        return np.array(items, np.float64)
    try:
        return np.array(items, np.int64) if kinds == {int} else None
    except OverflowError:
        return None


def _plain(value: Any) -> Any:
    value = to_numpy(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, range):
        return list(value)
    if (parts := fields_of(value)) is not None:
        return dict(parts)
    raise TypeError(f"it holds a {type(value).__name__}")


_ENCODER = msgspec.json.Encoder(enc_hook=_plain)

"""Writes JSON that holds arrays. A large one goes in pieces, since it grows eightfold as Python objects."""

import msgspec

from tierserve.common.errors import LimitError
from tierserve.serving.inputs.values import Array
from tierserve.serving.messages import MAX_BODY_BYTES

_PIECE_NUMBERS = 1 << 16


def _to_json(array: Array) -> object:
    if array.size <= _PIECE_NUMBERS:
        return array.tolist()
    text = bytearray()
    _append(array, text)
    return msgspec.Raw(text)


def _append(array: Array, text: bytearray) -> None:
    rows_per_piece = _PIECE_NUMBERS // (array.size // len(array))
    text += b"["
    for start in range(0, len(array), max(rows_per_piece, 1)):
        if start:
            text += b","
        if rows_per_piece:
            piece = msgspec.json.encode(array[start : start + rows_per_piece].tolist())
            text += piece[1:-1]  # Its brackets are left out.
        else:
            _append(array[start], text)
        if len(text) > MAX_BODY_BYTES:
            raise LimitError(
                f"As JSON, the answer is over the limit of {MAX_BODY_BYTES:,} bytes. Ask for less at a time, "
                "or for binary data, as `Client` does."
            )
    text += b"]"


encode = msgspec.json.Encoder(enc_hook=_to_json).encode

"""A write as messages: one, or chunks and then a commit that names them. docs/formats.md has the layout."""

import os
import struct
from enum import IntEnum
from typing import NamedTuple

import msgspec
import numpy as np
import xxhash

from tierserve.common.errors import ConflictError, RequestError, UnavailableError
from tierserve.tables.formats import Bytes, Ints
from tierserve.tables.spec import Table, parts_of
from tierserve.tables.store.changes import Change, Write

FORMAT = 1
_MAGIC = b"TSWR"
_HEADER = struct.Struct("<4sHH16sQ")  # magic, format, kind, ticket, checksum of the whole write
HEADER_BYTES = _HEADER.size


class EnvelopeKind(IntEnum):
    WHOLE = 0
    CHUNK = 1
    COMMIT = 2  # its body is the sequence numbers of its chunks


class Envelope(NamedTuple):
    kind: int
    ticket: bytes  # random: how the sender knows its own write when it comes back
    checksum: int
    body: bytes

    def pack(self) -> bytes:
        return _HEADER.pack(_MAGIC, FORMAT, self.kind, self.ticket, self.checksum) + self.body

    def chunks(self, size_bytes: int) -> list["Envelope"]:
        starts = range(0, len(self.body), size_bytes)
        return [self._replace(kind=EnvelopeKind.CHUNK, body=self.body[at : at + size_bytes]) for at in starts]

    def commit(self, sequences: list[int]) -> "Envelope":
        return self._replace(kind=EnvelopeKind.COMMIT, body=struct.pack(f"<{len(sequences)}Q", *sequences))

    @property
    def sequences(self) -> tuple[int, ...]:
        return struct.unpack_from(f"<{len(self.body) // 8}Q", self.body)


def unpack(data: bytes) -> Envelope | None:
    """None for a message that no replica sent."""
    if len(data) < HEADER_BYTES or not data.startswith(_MAGIC):
        return None
    _, version, kind, ticket, checksum = _HEADER.unpack_from(data)
    if version > FORMAT:  # skipping it would fork this replica from the newer ones
        raise UnavailableError(
            f"The stream has a message of format {version}; this tierserve reads {FORMAT}. Upgrade it."
        )
    return Envelope(kind, ticket, checksum, data[HEADER_BYTES:])


class _Change(msgspec.Struct, array_like=True):
    table: str
    ids: bytearray
    rows: bytearray | None
    slots: bytearray | None


class _Write(msgspec.Struct, array_like=True):
    id: bytes | None
    changes: list[_Change]
    stored: tuple[bytearray, bytearray] | None
    only_after: int | None


def encode(write: Write, only_after: int | None = None) -> Envelope:
    """With `only_after`, the write is refused unless its messages come straight after that version."""
    name = None if write.id is None else write.id.encode(errors="surrogatepass")
    fields = name, write.changes, write.stored, only_after
    body = msgspec.msgpack.encode(fields, enc_hook=np.ndarray.tobytes)
    return Envelope(EnvelopeKind.WHOLE, os.urandom(16), xxhash.xxh3_64_intdigest(body), body)


def decode(body: bytes, checksum: int, tables: tuple[Table, ...], after: int) -> Write:
    """Whatever this refuses, every replica refuses."""
    try:
        if xxhash.xxh3_64_intdigest(body) != checksum:
            raise ValueError("its checksum is wrong")
        found, by_name = msgspec.msgpack.decode(body, type=_Write), {table.name: table for table in tables}
        if found.only_after not in (None, after):
            raise ConflictError(
                "A write arrived during the rollback, so it was not applied. Stop the writers first."
            )
        changes = [_change(change, by_name[change.table]) for change in found.changes]
        name = None if found.id is None else found.id.decode(errors="surrogatepass")
        return Write(changes, name, stored=found.stored and _stored(*found.stored, tables))
    except (ValueError, KeyError, msgspec.DecodeError) as error:
        raise RequestError(f"The write was damaged in the stream ({error}). Send it again.") from None


def _change(found: _Change, table: Table) -> Change:
    """The kernels trust these bounds."""
    ids = np.frombuffer(found.ids, np.int64)
    rows = slots = None
    if not table.keys:
        _check_range(ids, table.data.rows)
    if found.rows is not None:
        rows = np.frombuffer(found.rows, np.uint8).reshape(len(ids), table.data.row_bytes)
    if found.slots is not None:
        slots = np.frombuffer(found.slots, np.int64).reshape(len(ids))
        _check_range(slots, table.reserved_rows)
    return Change(table.name, ids, rows, slots)


def _stored(key_bytes: bytearray, rows: bytearray, tables: tuple[Table, ...]) -> tuple[Ints, Bytes]:
    keys, parts = np.frombuffer(key_bytes, np.int64), parts_of(tables)
    ends = np.cumsum([part.rows for part in parts])
    _check_range(keys, ends[-1])
    size = np.array([part.row_bytes for part in parts])[np.searchsorted(ends, keys, "right")].sum()
    return keys, np.frombuffer(rows, np.uint8).reshape(size)


def _check_range(numbers: Ints, end: int) -> None:
    if ((numbers < 0) | (numbers >= end)).any():
        raise ValueError("a row is out of range")

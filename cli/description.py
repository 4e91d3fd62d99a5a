"""The parts of a model's `describe()` that the commands read, as typed data."""

from typing import Literal

import msgspec
from msgspec import Struct

from tierserve.common.errors import RequestError, choices, shown
from tierserve.tables.data_format import DataFormat

_MAIN_ENTRY = "main"
_TEXT = "str"
_INTEGER_DTYPES = {"int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"}


class TensorInputDescription(Struct, tag_field="kind", tag="tensor"):
    name: str
    dtype: str
    shape: list[int | str]  # An axis is a fixed size or a name. The first one is the batch.
    finite: bool = False  # whether it refuses NaN. A server of the first release doesn't say.

    @property
    def holds_integers(self) -> bool:
        return self.dtype in _INTEGER_DTYPES

    @property
    def holds_names(self) -> bool:
        return self.dtype == _TEXT

    @property
    def example_shape(self) -> list[int | str]:
        """The shape of one example's value."""
        return self.shape[1:]


class FeatureInputDescription(Struct, tag_field="kind", tag="feature"):
    name: str
    parameter: str  # the KeyedJaggedTensor that the feature is a key of
    weighted: bool
    dtype: str = "int64"

    @property
    def holds_names(self) -> bool:
        return self.dtype == _TEXT


InputDescription = TensorInputDescription | FeatureInputDescription


class OutputDescription(Struct):
    name: str
    batch: Literal["example", "jagged", "request", "constant"]


class EntryDescription(Struct):
    inputs: list[InputDescription]
    outputs: list[OutputDescription]
    merges_requests: bool
    example: dict[str, object]  # a request's body


class VocabularyDescription(Struct):
    dtype: str


class TableDescription(Struct):
    rows: int
    dim: int
    dtype: str
    features: list[str]
    writable: bool
    keys: object  # None, unless it is a key-value table
    shape: tuple[int, ...] | None = None  # of one id's value, if it is a data table
    finite: bool = True
    vocabulary: VocabularyDescription | None = None

    @property
    def data_format(self) -> DataFormat | None:
        if self.shape is None:
            return None
        return DataFormat(self.dtype, self.shape, self.finite)

    @property
    def takes_names(self) -> bool:
        return self.vocabulary is not None and self.vocabulary.dtype == _TEXT


class ModelDescription(EntryDescription):
    """The main entry's own fields, and what belongs to the whole model."""

    export: str
    entries: dict[str, EntryDescription]  # the other entries
    tables: dict[str, TableDescription]

    @staticmethod
    def parse(described: object) -> "ModelDescription":
        """Convert what `describe()` returned."""
        return msgspec.convert(described, ModelDescription)

    def entry(self, name: object) -> EntryDescription:
        """Return the named entry, or the main one for None. The name may come unchecked from a file.

        Raises:
            RequestError: The model has no such entry.
        """
        entries: dict[str, EntryDescription] = {_MAIN_ENTRY: self, **self.entries}
        if name is None:
            return self
        if not isinstance(name, str) or name not in entries:
            raise RequestError(f"The model has no entry {shown(name)}. {choices(str(name), entries)}")
        return entries[name]

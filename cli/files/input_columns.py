"""Finds a model's inputs among the columns of a CSV or Parquet file, and reads them from each record.

A CSV file's cells are text, which is parsed here. Parquet's are mostly numbers and lists already. They are
passed on as they are, and the model checks them.
"""

from collections.abc import Mapping, Sequence

from tierserve.cli.description import FeatureInputDescription, InputDescription, TensorInputDescription
from tierserve.cli.files.cells import Numbers, bag, is_missing, whole_number
from tierserve.cli.files.columns import find_column, find_numbered_columns, require_column
from tierserve.cli.files.name_cells import name_bag, name_vector, one_name
from tierserve.serving.wire.text import loads


class TensorColumns:
    """A dense input, which lies in one column, or for a vector in a numbered column for each element."""

    def __init__(self, tensor: TensorInputDescription, columns: Sequence[str], numbers: Numbers) -> None:
        self.name = tensor.name
        self._shape = tensor.example_shape
        self._holds_integers = tensor.holds_integers
        self._holds_names = tensor.holds_names
        self._numbers = numbers
        self._columns: list[str] = []
        if not find_column(columns, self.name) and len(self._shape) == 1:
            self._columns = find_numbered_columns(columns, self.name)
        if not self._columns:
            self._columns = [require_column(columns, self.name)]

    def read(self, fields: Mapping[str, object]) -> object:
        """Return one example's value."""
        cells = [fields[column] for column in self._columns]
        texts = [cell for cell in cells if isinstance(cell, str)]
        if len(texts) == len(cells):
            return self._parse(texts)
        if len(cells) == 1:
            return cells[0]
        return cells

    def _parse(self, cells: list[str]) -> object:
        if len(cells) > 1:
            return self._parse_scalars(cells)
        if not self._shape:
            return self._parse_scalars(cells)[0]
        if len(self._shape) == 1:
            return self._parse_vector(cells[0])
        return loads(cells[0].encode())  # A matrix is written as JSON.

    def _parse_scalars(self, cells: list[str]) -> Sequence[object]:
        if self._holds_names:
            return list(map(one_name, cells))
        if self._holds_integers:
            return list(map(whole_number, cells))
        # A missing number becomes NaN, and the model says whether it takes that.
        return self._numbers.each(["nan" if is_missing(cell) else cell for cell in cells])

    def _parse_vector(self, cell: str) -> Sequence[object]:
        if self._holds_names:
            return name_vector(cell)
        if self._holds_integers:
            return bag(cell)
        (axis,) = self._shape
        if isinstance(axis, int):
            return self._numbers.vector(cell, size=axis)
        return self._numbers.vector(cell, size=None)


class FeatureColumns:
    """A sparse input, which has a column of ids, and one of weights if it is weighted."""

    def __init__(self, feature: FeatureInputDescription, columns: Sequence[str], numbers: Numbers) -> None:
        self.name = feature.name
        self._parse_bag = name_bag if feature.holds_names else bag
        self._numbers = numbers
        self._ids_column = require_column(
            columns, self.name, f"{self.name}.values", f"{feature.parameter}.{self.name}"
        )
        self._weights_column: str | None = None
        if feature.weighted:
            self._weights_column = require_column(columns, f"{self.name}.weights", f"{self.name}_weights")

    def read(self, fields: Mapping[str, object]) -> object:
        """Return one example's bag."""
        ids = fields[self._ids_column]
        if isinstance(ids, str):
            ids = self._parse_bag(ids)
        if self._weights_column is None:
            return ids

        weights = fields[self._weights_column]
        if weights is None:
            weights = []
        elif isinstance(weights, str):
            size = len(ids) if isinstance(ids, list) else 1
            weights = self._numbers.vector(weights, size)
        return {"values": ids, "weights": weights}


def find_input_columns(
    inputs: Sequence[InputDescription], columns: Sequence[str]
) -> list[TensorColumns | FeatureColumns]:
    """Return a reader for each of the model's inputs.

    Raises:
        RequestError: An input has no column, or several of the same name.
    """
    numbers = Numbers()  # All columns share it, since a file has one decimal mark.
    readers: list[TensorColumns | FeatureColumns] = []
    for model_input in inputs:
        if isinstance(model_input, TensorInputDescription):
            readers.append(TensorColumns(model_input, columns, numbers))
        else:
            readers.append(FeatureColumns(model_input, columns, numbers))
    return readers

"""Streams a file of examples as prediction requests."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from tierserve.cli.files import cells
from tierserve.cli.files.columns import folded, named, numbered, stem
from tierserve.cli.files.kinds import kind_of, open_parquet
from tierserve.cli.files.records import Record, located, placed, read_csv, read_json
from tierserve.common.errors import RequestError, choices, shown
from tierserve.serving.messages import Query
from tierserve.serving.wire.text import loads

Spec = dict[str, Any]  # one of the inputs that `describe` lists


class Example(NamedTuple):
    place: str
    inputs: dict[str, Any]
    kept: dict[str, Any]


class Request(NamedTuple):
    query: Query
    place: str
    examples: Sequence[Example] = ()  # none if the file held the request whole


def entry_of(description: dict[str, Any], entry: Any) -> dict[str, Any]:
    entries = {"main": description, **description["entries"]}
    if entry is not None and not (isinstance(entry, str) and entry in entries):
        raise RequestError(f"The model has no entry {shown(entry)}. {choices(str(entry), entries)}")
    found: dict[str, Any] = entries[entry or "main"]
    return found


def read_requests(
    path: Path, specs: list[Spec], entry: str | None, batch: int, keep: Sequence[str] = ()
) -> Iterator[Request]:
    """Requests of `batch` examples each; or, from a JSON file of REST bodies, those as they are."""
    examples = _examples(path, specs, keep)
    if not (first := next(examples, None)):
        raise RequestError(f"{path} holds no examples.")
    examples = chain([first], examples)
    if "inputs" in first.inputs and not any(spec["name"].partition(".")[0] == "inputs" for spec in specs):
        yield from (_body(path, example, entry) for example in examples)
    while group := list(islice(examples, batch)):
        place = " to ".join(dict.fromkeys([group[0].place, group[-1].place]))
        yield Request(Query([example.inputs for example in group], None, entry), place, group)


def _body(path: Path, example: Example, entry: str | None) -> Request:
    for name in example.inputs.keys() - Query._fields:
        raise RequestError(
            f"{path}, {example.place}: unknown field {shown(name)}. {choices(name, Query._fields)}"
        )
    return Request(Query(**{"inputs": None, "entry": entry, **example.inputs}), example.place)


def _examples(path: Path, specs: list[Spec], keep: Sequence[str]) -> Iterator[Example]:
    kind = kind_of(path)
    if kind == "json":
        for place, fields in read_json(path):
            with located(path, place):
                kept = {name: fields[_column(list(fields), name)] for name in keep}
            yield Example(place, fields, kept)
    elif kind == "csv":
        names = {folded(spec["name"]) for spec in specs}
        sheet = read_csv(path, lambda column: not names.isdisjoint([folded(column), stem(column)]))
        yield from _from_columns(path, sheet.columns, sheet.records, specs, keep)
    elif kind == "parquet":
        with open_parquet(path) as file:
            records = _parquet_records(file)
            if first := next(records, None):
                yield from _from_columns(path, list(first.fields), chain([first], records), specs, keep)
    else:
        raise RequestError(f"{path} is {kind}. Examples are read from JSON, JSON Lines, CSV or Parquet.")


def _parquet_records(file: Any) -> Iterator[Record]:
    import pyarrow

    row = 0
    for batch in file.iter_batches(4096):
        table = pyarrow.Table.from_batches([batch])
        while any(map(pyarrow.types.is_struct, table.schema.types)):
            table = table.flatten()
        for fields in table.to_pylist():
            row += 1
            yield Record(f"row {row}", fields)


class _Source(NamedTuple):
    """Where one input lies among the columns, and how to read it from their cells."""

    name: str
    columns: list[str]
    parse: Callable[[list[Any]], Any]


def _from_columns(
    path: Path, columns: list[str], records: Iterator[Record], specs: list[Spec], keep: Sequence[str]
) -> Iterator[Example]:
    numbers = cells.Numbers()
    with located(path):
        sources = [_source(spec, columns, numbers) for spec in specs]
        kept = {name: _column(columns, name) for name in keep}
    for place, fields in records:
        inputs = {}
        for name, own, parse in sources:
            try:
                inputs[name] = parse([fields[column] for column in own])
            except RequestError as error:
                raise placed(error, path, place, name) from None
        yield Example(place, inputs, {name: fields[column] for name, column in kept.items()})


def _source(spec: Spec, columns: list[str], numbers: cells.Numbers) -> _Source:
    name = spec["name"]
    if spec["kind"] == "tensor":
        several = [] if named(columns, name) or len(spec["shape"]) != 2 else numbered(columns, name)
        return _Source(name, several or [_column(columns, name)], partial(_tensor, spec, numbers))
    own = [_column(columns, name, f"{name}.values", f"{spec['parameter']}.{name}")]
    if spec["weighted"]:
        own.append(_column(columns, f"{name}.weights", f"{name}_weights"))
    return _Source(name, own, partial(_feature, numbers))


def _feature(numbers: cells.Numbers, given: list[Any]) -> Any:
    ids = cells.bag(given[0]) if isinstance(given[0], str) else given[0]
    if len(given) == 1:
        return ids
    size = len(ids) if isinstance(ids, list) else 1
    weights = numbers.vector(given[1], size) if isinstance(given[1], str) else given[1]
    return {"values": ids, "weights": [] if weights is None else weights}


def _column(columns: list[str], *names: str) -> str:
    for name in names:
        if (column := named(columns, name)) is not None:
            return column
    raise RequestError(
        f"there is no column {shown(names[0])}. {choices(names[0], (c[:40] for c in columns))}"
    )


def _tensor(spec: Spec, numbers: cells.Numbers, texts: list[Any]) -> Any:
    if not all(isinstance(text, str) for text in texts):
        return texts if len(texts) > 1 else texts[0]
    shape, integers = spec["shape"][1:], "int" in spec["dtype"]
    if len(shape) > 1:
        return loads(texts[0].encode())
    if shape and len(texts) == 1:
        size = shape[0] if isinstance(shape[0], int) else None
        return cells.bag(texts[0]) if integers else numbers.vector(texts[0], size)
    if integers:
        values: list[Any] = list(map(cells.whole, texts))
    else:  # the model says whether it takes a missing number
        values = numbers.each(["nan" if cells.is_nothing(text) else text for text in texts])
    return values if shape else values[0]

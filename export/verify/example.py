"""An entry's example as a caller sends it, with names in place of rows."""

from typing import Any

import numpy as np
from msgspec.structs import replace

from tierserve.serving.folder.manifest import Entry
from tierserve.tables.spec import Table
from tierserve.tables.store.view import View
from tierserve.tables.vocabulary import names_of


def with_named_example(entry: Entry, view: View) -> Entry:
    """Return the entry with that example, by the vocabularies as they were exported."""
    if entry.names is None:
        return entry
    example = dict(entry.example)
    for name, table in entry.names.inputs.items():
        if name in example:
            example[name] = _named(example[name], view, view.table(table), name in entry.names.padded_inputs)
    return replace(entry, names=replace(entry.names, example=example))


def _named(value: Any, view: View, table: Table, is_padded: bool) -> object:
    if isinstance(value, dict):
        return value | {"values": _named(value["values"], view, table, is_padded)}
    if isinstance(value, list):
        return [_named(item, view, table, is_padded) for item in value]
    names = names_of(view, table, np.array([value, 0]))
    own_name, first_name = names.to_list()
    if names.lengths[0] > 0 or (is_padded and value < 0):
        return own_name
    return first_name  # That row has no name, and the example must work.

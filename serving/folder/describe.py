"""What `describe` answers: all that a caller needs to know of the model being served."""

import copy
from typing import Any

from tierserve.serving.folder.manifest import MAIN, Entry, Feature, Manifest, Tensor
from tierserve.tables.spec import Table

Description = dict[str, Any]  # as JSON has it; docs/serving.md lists the fields


def describe(manifest: Manifest, version: int, live: dict[str, Description] | None = None) -> Description:
    """`live` is what `LiveTables.fields` gives, if the model is being served."""
    tables = {table.name: _table(table) for table in manifest.tables}
    for name, fields in tables.items():
        fields["scanned"] = name in manifest.scanned_tables
    for name, fields in (live or {}).items():
        tables[name] |= fields
    entries = {name: _entry(entry) for name, entry in manifest.entries.items()}
    main_entry = entries.pop(MAIN)
    return {
        "export": manifest.export,
        "generation": manifest.generation,
        "version": version,
        **main_entry,
        "entries": entries,
        "tables": tables,
    }


def _entry(entry: Entry) -> Description:
    inputs = [_tensor(tensor) | {"kind": "tensor"} for tensor in entry.tensors]
    inputs += [_feature(feature) for feature in entry.features]
    return {
        "inputs": inputs,
        "outputs": [_tensor(tensor) for tensor in entry.outputs],
        "merges_requests": entry.unmergeable is None,
        "example": {"inputs": copy.deepcopy(entry.example)},  # the caller may change what it is given
    }


def _tensor(tensor: Tensor) -> Description:
    return {"name": tensor.name, "dtype": tensor.dtype, "shape": list(tensor.shape), "batch": tensor.batch}


def _feature(feature: Feature) -> Description:
    return {
        "name": feature.name,
        "kind": "feature",
        "parameter": feature.parameter,
        "weighted": feature.weighted,
    }


def _table(table: Table) -> Description:
    keys = None
    if table.keys:
        keys = {"rule": table.keys.rule, "capacity": table.capacity, "missing": table.missing}
        keys["grows"] = table.grows
    expire_s = None
    if table.expiry:
        expire_s = table.expiry.after_s
    description: Description = {
        "rows": table.trained_rows,
        "dim": table.dim,
        "dtype": table.dtype,
        "features": list(table.features),
        "weight": table.weight,
        "writable": table.read_only is None,
        "keys": keys,
        "expire_s": expire_s,
    }
    if table.shape is not None:
        description.update(shape=list(table.shape), finite=table.finite)
    return description

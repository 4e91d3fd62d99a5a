"""What `describe` answers: all that a caller needs to know of the model being served."""

import copy
from typing import Any

from tierserve.serving.folder.manifest import MAIN, Entry, Manifest, Tensor
from tierserve.tables.spec import Table

Description = dict[str, Any]  # as JSON has it; docs/serving.md lists the fields


def describe(manifest: Manifest, version: int) -> Description:
    entries = {name: _entry(entry) for name, entry in manifest.entries.items()}
    return {
        "export": manifest.export,
        "generation": manifest.generation,
        "version": version,
        **entries.pop(MAIN),
        "entries": entries,
        "tables": {table.name: _table(table) for table in manifest.tables},
    }


def _entry(entry: Entry) -> dict[str, Any]:
    features = [
        {"name": f.name, "kind": "feature", "parameter": f.parameter, "weighted": f.weighted}
        for f in entry.features
    ]
    return {
        "inputs": [_tensor(tensor) | {"kind": "tensor"} for tensor in entry.tensors] + features,
        "outputs": [_tensor(tensor) for tensor in entry.outputs],
        "merges_requests": entry.unmergeable is None,
        "example": {"inputs": copy.deepcopy(entry.example)},
    }


def _tensor(tensor: Tensor) -> dict[str, Any]:
    return {"name": tensor.name, "dtype": tensor.dtype, "shape": list(tensor.shape), "batch": tensor.batch}


def _table(table: Table) -> dict[str, Any]:
    keys = table.keys and {"rule": table.keys.rule, "capacity": table.data.rows, "missing": table.missing}
    return {
        "rows": table.trained_rows,
        "dim": table.dim,
        "dtype": table.dtype,
        "features": list(table.features),
        "weight": table.weight,
        "writable": table.read_only is None,
        "keys": keys,
    }

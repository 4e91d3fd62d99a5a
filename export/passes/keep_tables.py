"""Keep tables: what a dense-only export does in place of quantizing and placing.

Requires: The folder has a generation.
Ensures: Its tables can stand in for the model's, and callers lose no entry. No file is written.
"""

from collections.abc import Collection, Iterable

from msgspec.structs import replace

from tierserve.common.errors import ExportError
from tierserve.export.capture.table_source import TableSource
from tierserve.export.engines.choice import EngineChoice
from tierserve.serving.folder.manifest import Manifest


def keep_tables(
    served: Manifest, sources: Iterable[TableSource], entry_names: Collection[str], engine: EngineChoice
) -> Manifest:
    """Return the served manifest without its entries, for the model's own to take their place.

    Args:
        served: The folder's current generation.
        sources: The model's tables that an output depends on.
        entry_names: The entries that are being exported.
        engine: What is to run them.

    Raises:
        ExportError: A table can't be kept, or an entry that is served would be lost.
    """
    served_dims = {table.name: table.dim for table in served.tables}
    for source in sources:
        _check_can_be_kept(source, served_dims.get(source.name))
    lost = served.entries.keys() - entry_names
    if lost:
        raise ExportError(
            f"The served export has the entry '{min(lost)}', which callers would lose. Give it in `entries`."
        )
    return replace(served, engine=engine, entries={})


def _check_can_be_kept(source: TableSource, served_dim: int | None) -> None:
    if source.used_as_matrix:
        raise ExportError(
            f"Table '{source.name}' is in the dense weights too, so it can't be kept. Export in full."
        )
    if served_dim == source.dim:
        return
    found = "has no such table" if served_dim is None else f"has dim {served_dim}"
    raise ExportError(
        f"Table '{source.name}' has dim {source.dim}, but the served export {found}. Export in full."
    )

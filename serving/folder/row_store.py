"""Where the rows of a folder's export are stored."""

from tierserve.serving.folder.generations import files_of
from tierserve.serving.folder.manifest import Manifest
from tierserve.serving.settings import Settings
from tierserve.tables.store.replay import RowStore
from tierserve.tables.store.state import Updates


def row_store(manifest: Manifest, settings: Settings) -> RowStore:
    """The exported files in the model folder, and that export's live updates in the state folder."""
    updates = Updates(settings.state_path, manifest.export)
    return RowStore(manifest.tables, files_of(settings.folder_path), updates)

"""Read a model folder and its state from end to end, and verify every checksum."""

from collections.abc import Callable, Iterator
from functools import partial

from tierserve.common.errors import FolderError
from tierserve.serving.folder.generations import PREVIOUS, files_of, read_manifest
from tierserve.serving.settings import Settings
from tierserve.tables.store.log import LogReader
from tierserve.tables.store.state import LATEST, HeadReader, Snapshot, Updates


def check_folder(settings: Settings) -> list[str]:
    """The faults found. Raises if this is no model folder at all."""
    faults = []
    for check in _checks(settings):
        try:
            check()
        except FolderError as error:
            faults.append(str(error))
    return list(dict.fromkeys(faults))


def _checks(settings: Settings) -> Iterator[Callable[[], object]]:
    folder = settings.folder_path
    manifests = [read_manifest(folder)] + (
        [read_manifest(folder, PREVIOUS)] if (folder / PREVIOUS).exists() else []
    )
    for blob in dict.fromkeys(blob for manifest in manifests for blob in manifest.blobs):
        yield partial(files_of(folder).verify, blob)
    for manifest in manifests:
        yield partial(_check_updates, Updates(settings.state_path, manifest.export))


def _check_updates(updates: Updates) -> None:
    head, snapshots = HeadReader(updates.state).read(), updates.snapshots()
    try:
        for blob in dict.fromkeys(blob for snapshot in snapshots for blob in snapshot.blobs):
            updates.blobs.verify(blob)
        for snapshot, following in zip(snapshots, [*snapshots[1:], None], strict=True):
            reader = _check_log(updates, snapshot, following)
        if head.export == updates.export and reader.version < head.logged:
            raise reader.damage()
    except (FolderError, FileNotFoundError):
        if updates.snapshots() == snapshots:
            raise
        _check_updates(updates)  # a running server compacted meanwhile


def _check_log(updates: Updates, snapshot: Snapshot, following: Snapshot | None) -> LogReader:
    reader = LogReader(updates.folder, snapshot.version)
    for _ in reader.read(following.version if following else LATEST):
        pass
    if following is None:
        reader.check_end()
    elif reader.version < (following.version if following.undoes is None else following.undoes):
        raise reader.damage()
    return reader

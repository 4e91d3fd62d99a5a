"""Move a served folder to another export, or back. Running workers switch by themselves."""

import os
import tempfile
from pathlib import Path

from tierserve.serving.folder import PREVIOUS, Draft, files_of, read_manifest
from tierserve.serving.manifest import Manifest
from tierserve.serving.runtime.model import Model
from tierserve.serving.runtime.tiers import Tiers
from tierserve.serving.settings import Settings
from tierserve.tables.errors import FolderError, TierserveError
from tierserve.tables.spec import Blob
from tierserve.tables.store.blobs import Blobs


def deploy(source: Path | None, served: Path) -> tuple[Manifest, Manifest]:
    """Publish the export in `source`, or with None the previous one. Returns what was and is served."""
    read_manifest(served)
    if source is None and not (served / PREVIOUS).exists():
        raise FolderError(f"{served} has held one export only, so there is none to go back to.")
    with Draft(served) as draft:
        assert draft.current
        manifest = read_manifest(source) if source else read_manifest(served, PREVIOUS)
        for blob in dict.fromkeys(manifest.blobs):
            _bring(blob, files_of(source or served), draft.files)
        try:
            load_as_exported(manifest, served).try_example()
        except TierserveError:
            raise
        except Exception as error:
            raise FolderError(f"This export doesn't load, so it was not deployed: {error}") from error
        return draft.current, draft.publish(manifest)


def _bring(blob: Blob, source: Blobs, target: Blobs) -> None:
    """Share the file where the file system can, and copy it where not. Either way, verify it."""
    if not (target.folder / blob.name).exists():
        try:
            os.link(source.path(blob), target.folder / blob.name)
        except OSError:
            target.put(source.chunks(blob), blob.name.partition(".")[2])
            return
    target.verify(blob)


def load_as_exported(manifest: Manifest, folder: Path) -> Model:
    """A generation that may not be published yet: with no live updates, and on the CPU alone."""
    import torch

    with tempfile.TemporaryDirectory() as no_updates:
        settings = Settings(
            str(folder), state=no_updates, cache_bytes=8 << 20, threads=torch.get_num_threads()
        )
        tiers = Tiers(manifest, settings, dict.fromkeys(manifest.gpus, torch.device("cpu")))
    return Model(manifest, tiers, settings.thread_count)

"""Move a served folder to another export, or back. Running workers switch by themselves."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from tierserve.common.errors import FolderError, TierserveError
from tierserve.serving.folder.generations import PREVIOUS, Draft, files_of, read_manifest
from tierserve.serving.folder.manifest import MAIN, Manifest, Tensor
from tierserve.serving.folder.replica_status import check_deployable
from tierserve.serving.folder.row_store import row_store
from tierserve.serving.runtime.model import Model
from tierserve.serving.runtime.tiers import Tiers, cpu_stand_ins
from tierserve.serving.settings import Settings
from tierserve.tables.spec import Blob
from tierserve.tables.store.blobs import Blobs
from tierserve.tables.store.follower import LogFollower


class Deployment(NamedTuple):
    before: Manifest
    after: Manifest  # `before` itself, if there was nothing to do
    updated_to: int  # the last version written to the deployed export; 0 if none


def deploy(source: Path | None, served: Settings) -> Deployment:
    """Publish the export in `source`, or with None the previous one. A broken one changes nothing."""
    folder = served.folder_path
    read_manifest(folder)
    if source is None and not (folder / PREVIOUS).exists():
        raise FolderError(f"{folder} has held one export only, so there is none to go back to.")
    with Draft(folder) as draft:
        before = draft.current
        assert before
        try:
            manifest = read_manifest(source) if source else read_manifest(folder, PREVIOUS)
            for blob in dict.fromkeys(manifest.blobs):
                _bring(blob, files_of(source or folder), draft.files)
            updated_to = _try_out(manifest, served)
        except TierserveError as error:
            raise type(error)(
                f"{error} Nothing was deployed: export {before.export} is still served."
            ) from error
        unchanged = replace(manifest, generation=before.generation) == before
        return Deployment(before, before if unchanged else draft.publish(manifest), updated_to)


def _bring(blob: Blob, source: Blobs, target: Blobs) -> None:
    """Share the file where the file system can, and copy it where not. Either way, verify it."""
    path = target.folder / blob.name
    if path.exists():
        target.verify(blob)
        return
    try:
        os.link(source.path(blob).resolve(), path)
    except OSError:
        target.put(source.chunks(blob), blob.name.partition(".")[2])
        return
    source.verify(blob)
    with path.open("rb") as file:
        os.fsync(file.fileno())  # whatever copied it to `source` may not have


def _try_out(manifest: Manifest, served: Settings) -> int:
    """Do what the workers are about to. Returns the version that the export's live updates reach."""
    try:
        load_as_exported(manifest, served.folder_path).try_example()
        follower = LogFollower(row_store(manifest, served))
        check_deployable(follower)
        return follower.log.version
    except TierserveError:
        raise
    except Exception as error:  # each engine has errors of its own
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise FolderError(
            f"Export {manifest.export} doesn't load: {type(error).__name__}: {cause}."
        ) from error


def load_as_exported(manifest: Manifest, folder: Path) -> Model:
    """A generation that may not be published yet: with no live updates, and on the CPU alone."""
    import torch

    with tempfile.TemporaryDirectory() as no_updates:
        settings = Settings(
            str(folder), state=no_updates, cache_bytes=8 << 20, threads=torch.get_num_threads()
        )
        tiers = Tiers(manifest, settings, cpu_stand_ins(manifest))
    return Model(manifest, tiers, settings.thread_count)


def surprises(before: Manifest, after: Manifest) -> Iterator[str]:
    """The differences that could break a caller."""
    old, new = _surface(before), _surface(after)
    for name, was in old.items():
        if name not in new:
            yield f"The {name} is gone."
        elif new[name] != was:
            yield f"The {name} was {was}, and is now {new[name]}."
    for name in new:
        if name not in old and not name.startswith("table"):
            yield f"The {name} is new."
    rows = {table.name: table.data.rows for table in before.tables}
    for table in after.tables:
        if (now := table.data.rows) < (then := rows.get(table.name, 0)):
            yield f"The table '{table.name}' had room for {then:,} ids, and now has {now:,}."


def _surface(manifest: Manifest) -> dict[str, str]:
    surface: dict[str, str] = {}
    for name, entry in manifest.entries.items():
        where = "" if name == MAIN else f" of entry '{name}'"
        surface |= {f"input '{tensor.name}'{where}": _form(tensor) for tensor in entry.tensors}
        for feature in entry.features:
            surface[f"input '{feature.name}'{where}"] = "weighted bags" if feature.weighted else "bags of ids"
        surface |= {f"output '{tensor.name}'{where}": _form(tensor) for tensor in entry.outputs}
    for table in manifest.tables:
        access = "read-only" if table.read_only else "writable"
        surface[f"table '{table.name}'"] = f"{access}{', key-value' * bool(table.keys)}, of dim {table.dim}"
    return surface


def _form(tensor: Tensor) -> str:
    """Without the names of free axes, which each export picks anew."""
    return (
        f"{tensor.dtype}[{', '.join('*' if isinstance(axis, str) else str(axis) for axis in tensor.shape)}]"
    )

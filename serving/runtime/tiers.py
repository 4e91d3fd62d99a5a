"""One worker's hold on an export's rows: its view of the log, and its shards on each device."""

import logging
from typing import Any

from tierserve.common.errors import UnavailableError
from tierserve.serving.folder.generations import files_of
from tierserve.serving.folder.manifest import Manifest
from tierserve.serving.settings import Settings
from tierserve.tables.lookup import HostShards
from tierserve.tables.remote.shards import RemoteShards
from tierserve.tables.store.state import Updates
from tierserve.tables.store.view import View

log = logging.getLogger("tierserve")


def new_view(manifest: Manifest, settings: Settings) -> View:
    return View(
        manifest.tables, files_of(settings.folder_path), Updates(settings.state_path, manifest.export)
    )


def find_gpus(planned: list[str], required: bool) -> dict[str, Any]:
    """The torch device for each planned GPU. Where the host lacks one, the CPU stands in."""
    if not planned:
        return {}
    import torch

    present = torch.cuda.device_count() if torch.cuda.is_available() else 0
    lacking = [name for name in planned if int(name.partition(":")[2]) >= present]
    if lacking:
        problem = (
            f"This model is planned for {', '.join(lacking)}, and this host has {present or 'no'} usable GPU"
        )
        if required:
            raise UnavailableError(
                f"{problem}. Run `tierserve doctor`, reshard the model, or drop --require-gpu."
            )
        log.warning("%s, so its GPU submodules run on the CPU.", problem)
    return {name: torch.device("cpu" if lacking else name) for name in planned}


def warn_of_no_cluster(manifest: Manifest, settings: Settings) -> None:
    if settings.ray is None and any(table.bytes_on("remote") for table in manifest.tables):
        log.warning("No Ray cluster was given (--ray), so remote shards are read from this host's files.")


class Tiers:
    def __init__(self, manifest: Manifest, settings: Settings, devices: dict[str, Any]) -> None:
        self.view, self.devices = new_view(manifest, settings).open(), devices
        self._made_for = _what_matters(manifest)
        cache_bytes = manifest.cache_bytes if settings.cache_bytes is None else settings.cache_bytes
        self.host = HostShards(self.view, cache_bytes, settings.thread_count)
        self.gpus = {}
        if devices:
            from tierserve.tables.gpu.shards import GpuShards

            self.gpus = {name: GpuShards(self.view, name, device) for name, device in devices.items()}
        self.remote = RemoteShards(self.view, settings.ray, cache_bytes)
        self.shards: dict[str, Any] = {"cpu": self.host, "remote": self.remote, **self.gpus}
        self._stale = False

    def suits(self, manifest: Manifest) -> bool:
        """Whether a new generation can go on with these rows, and this warm cache."""
        return self._made_for == _what_matters(manifest)

    def refresh(self) -> None:
        """Catch up with the writer. Called between batches only, so that each sees one version."""
        missed, self._stale = self._stale, True  # if this fails midway, the GPUs can't know what they lack
        changed = self.view.refresh(wait=False)
        self.remote.follow()
        if missed or changed != []:
            for gpu in self.gpus.values():
                gpu.update(None if missed else changed)
        self._stale = False


def _what_matters(manifest: Manifest) -> object:
    return manifest.export, manifest.tables, manifest.cache_bytes, manifest.gpus

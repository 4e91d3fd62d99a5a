"""The files that make a model folder a TorchServe model, in place or packed as a .mar archive."""

import json
import os
import zipfile
from pathlib import Path
from typing import Any

import msgspec
import yaml

from tierserve.common.errors import FolderError
from tierserve.serving.folder.generations import CURRENT, files_of, read_manifest
from tierserve.serving.servers.torchserve.metrics import metrics_yaml

CONFIG = "torchserve.yaml"
PACKED = "MAR-INF/packed"  # marks a folder as the temporary copy of a .mar
WRITE_SUFFIX = "-write"
BATCH_REQUESTS = 64
QUEUE_REQUESTS = 256  # waiting for one model; more are refused at once with 503


def model_files(handler: str, workers: int, options: dict[str, Any]) -> dict[str, bytes]:
    """A TorchServe model that runs `tierserve.handlers.<handler>` with these options."""
    manifest = {
        "runtime": "python",
        "model": {
            "modelName": "model",
            "modelVersion": "1",
            "handler": f"tierserve.handlers.{handler}:handle",
            "configFile": CONFIG,
        },
    }
    config = {
        "minWorkers": workers,
        "maxWorkers": workers,
        "batchSize": BATCH_REQUESTS,
        "maxBatchDelay": 1,  # ms; TorchServe takes 0 to mean 100
        "jobQueueSize": QUEUE_REQUESTS,
        "startupTimeout": 24 * 3600,  # a load that is cut short only starts again
        "responseTimeout": 120,
        "maxRetryTimeoutInSec": 7 * 24 * 3600,  # how long a dead worker is restarted for
        "deviceType": "cpu",  # the plan assigns GPUs, not TorchServe
        "handler": options,
    }
    return {
        "MAR-INF/MANIFEST.json": json.dumps(manifest, indent=2).encode(),
        CONFIG: yaml.safe_dump(config, sort_keys=False).encode(),
    }


def torchserve_files(folder: Path | None = None) -> dict[str, bytes]:
    """What a model folder needs, by relative path, to be used in place by a user's own TorchServe.

    The YAML that `folder` already has is kept: the user may have named a state folder in it.
    """
    files = model_files("by_name", 1, {}) | {"MAR-INF/metrics.yaml": metrics_yaml()}
    if folder and (folder / CONFIG).is_file():
        files[CONFIG] = (folder / CONFIG).read_bytes()
    return files


def pack_mar(folder: Path, target: Path) -> None:
    """Pack a folder's current generation. Registered as NAME it predicts; as NAME-write it writes."""
    folder, target = Path(folder), Path(target)
    manifest = read_manifest(folder)
    small = torchserve_files(folder) | {CURRENT: msgspec.json.encode(manifest), PACKED: b""}
    partial = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        # Stored as it is: quantized rows hardly compress, and TorchServe unpacks at every start.
        with zipfile.ZipFile(partial, "w", strict_timestamps=False) as archive:
            for name, content in small.items():
                archive.writestr(name, content)
            for path in sorted({files_of(folder).path(blob) for blob in manifest.blobs}):
                archive.write(path, path.relative_to(folder))
        partial.replace(target)
    except OSError as error:
        raise FolderError(f"Can't write {target}: {error.strerror}. Choose another place.") from error
    finally:
        if partial.exists():
            partial.unlink()

"""The files that make a model folder a TorchServe model, in place or packed as a .mar archive."""

import json
import os
import zipfile
from pathlib import Path
from typing import Any

import yaml

from tierserve.serving.launcher.metrics import metrics_yaml
from tierserve.tables.errors import FolderError

WRITE_SUFFIX = "-write"
BATCH_REQUESTS = 64
QUEUE_REQUESTS = 256  # waiting for one model; more are refused at once with 503

_BY_NAME = "by_name"


def model_files(handler: str, workers: int, options: dict[str, Any]) -> dict[str, bytes]:
    """A TorchServe model that runs `tierserve.handlers.<handler>` with these options."""
    manifest = {
        "runtime": "python",
        "model": {
            "modelName": "model",
            "modelVersion": "1",
            "handler": f"tierserve.handlers.{handler}:handle",
            "configFile": "torchserve.yaml",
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
        "torchserve.yaml": yaml.safe_dump(config, sort_keys=False).encode(),
    }


def torchserve_files() -> dict[str, bytes]:
    """What a model folder needs, by relative path, to be used in place by a user's own TorchServe."""
    return model_files(_BY_NAME, 1, {}) | {"MAR-INF/metrics.yaml": metrics_yaml()}


def pack_mar(folder: Path, target: Path) -> None:
    """Pack a model folder, without its state. Registered as NAME it predicts; as NAME-write it writes."""
    folder, target = Path(folder).resolve(), Path(target).resolve()
    if target.is_relative_to(folder):
        raise FolderError(f"{target} would lie inside the folder that it packs. Put it elsewhere.")
    own = torchserve_files() | model_files(_BY_NAME, 1, {"packed": True})
    partial = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        # Stored as it is: quantized rows hardly compress, and TorchServe unpacks at every start.
        with zipfile.ZipFile(partial, "w", strict_timestamps=False) as archive:
            for name, content in own.items():
                archive.writestr(name, content)
            for path in sorted(folder.rglob("*")):
                name = path.relative_to(folder).as_posix()
                if path.is_file() and name not in own and not name.startswith("state/"):
                    archive.write(path, name)
        partial.replace(target)
    except OSError as error:
        raise FolderError(f"Can't write {target}: {error.strerror}. Choose another place.") from error
    finally:
        if partial.exists():
            partial.unlink()

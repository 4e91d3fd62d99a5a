"""Runs peer_triton_model.py in the Triton server that `nvidia-pytriton` bundles.

The model runs in Triton's own Python backend. PyTriton's `bind` would add a hop to another process.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import http_load
from benchmarks.http_load import Post
from benchmarks.workload import TABLES, Batch
from tierserve.serving.servers.address import LOOPBACK, free_address

# It needs NumPy 1, so it has a folder of its own, which only Triton's Python searches.
PACKAGES = Path("build/triton")
INSTALL = f"pip install --no-deps --target {PACKAGES} nvidia-pytriton==0.7.0 numpy==1.26.4"

# One tensor has all the ids, since Triton's cost grows with the number of tensors.
MODEL_CONFIG = """
backend: "python"
max_batch_size: 1024
input { name: "dense_features", data_type: TYPE_FP32, dims: [13] }
input { name: "ids", data_type: TYPE_INT64, dims: [26, -1] }
output { name: "output", data_type: TYPE_FP32, dims: [1] }
instance_group { count: 1, kind: KIND_CPU }
dynamic_batching { max_queue_delay_microseconds: 0 }
"""

# By default Triton serves HTTP, gRPC and metrics on every address.
OPTIONS = [
    f"--http-address={LOOPBACK}",
    "--allow-grpc=false",
    "--allow-metrics=false",
    "--allow-vertex-ai=false",
    "--http-thread-count=2",
    "--disable-auto-complete-config",
    "--pinned-memory-pool-byte-size=0",
    "--log-info=false",
    "--exit-timeout-secs=5",
]


def is_installed() -> bool:
    return (PACKAGES / "pytriton").is_dir()


@contextlib.contextmanager
def triton_server(model: Path, folder: Path) -> Iterator[str | None]:
    """Start Triton with its files in `folder`. Yields its URL before it is ready, or None if it is absent."""
    if not is_installed():
        yield None
        return
    bundle = PACKAGES.absolute() / "pytriton" / "tritonserver"
    model_folder = folder / "models" / "peer"
    (model_folder / "1").mkdir(parents=True)
    (model_folder / "config.pbtxt").write_text(MODEL_CONFIG)
    shutil.copy(Path(__file__).with_name("peer_triton_model.py"), model_folder / "1" / "model.py")

    # The bundle has a stub for each version of Python, and the backend takes the one that lies beside it.
    backend = shutil.copytree(
        bundle / "backends" / "python", folder / "backends" / "python", copy_function=os.symlink
    )
    stub = bundle / "python_backend_stubs" / sysconfig.get_python_version() / "triton_python_backend_stub"
    (backend / stub.name).symlink_to(stub)

    port = free_address(LOOPBACK, 0, "").port
    command = [bundle / "bin" / "tritonserver", *OPTIONS, f"--http-port={port}"]
    command += [f"--model-repository={model_folder.parent}", f"--backend-directory={backend.parent}"]
    environment = os.environ | _python_variables(folder / "venv") | {"PEER_MODEL": str(model)}
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as server:
        try:
            yield f"http://{LOOPBACK}:{port}/v2/models/peer/infer"
        finally:
            server.terminate()  # killing it would leave its files in /dev/shm


def _python_variables(folder: Path) -> dict[str, str]:
    """Make an environment for the stub's Python, which ignores PYTHONPATH. Returns what points it there."""
    venv.create(folder, symlinks=True)
    (site_packages,) = folder.glob("lib/*/site-packages")
    (site_packages / "peer.pth").write_text("\n".join([str(PACKAGES.absolute()), *sys.path]))
    return {
        "PATH": f"{folder / 'bin'}:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),
    }


def in_json(batch: Batch) -> Post:
    """A request in Triton's own protocol, with flat data."""
    dense = batch.dense.double().numpy().round(4)
    ids = batch.sparse.values().view(TABLES, len(dense), -1).numpy().swapaxes(0, 1)
    inputs = []
    for name, datatype, array in [("dense_features", "FP32", dense), ("ids", "INT64", ids)]:
        inputs.append(
            {"name": name, "datatype": datatype, "shape": array.shape, "data": array.ravel().tolist()}
        )
    return Post({"Content-Type": "application/json"}, json.dumps({"inputs": inputs}).encode())


def scores(url: str, post: Post) -> list[Any]:
    (output,) = json.loads(http_load.send(url, post))["outputs"]
    return [[score] for score in output["data"]]

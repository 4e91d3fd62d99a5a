"""Runs peer_handler.py under TorchServe, with our settings or with TorchServe's defaults."""

import contextlib
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

import psutil

from tierserve.serving.launcher import Server
from tierserve.serving.servers.address import LOOPBACK, free_address
from tierserve.serving.servers.torchserve.config import command, working_files
from tierserve.serving.servers.torchserve.java import find_java

# The settings without which the peer could not run beside our server, or take the requests.
NEEDED_PROPERTY = re.compile("address|port|model_store|token|_size")
JVM_TUNING = ("-XX", "-Djava.util", "-Dlog4j")


@contextlib.contextmanager
def peer_server(ours: Server, model: Path, folder: Path, tuned: bool) -> Iterator[str]:
    """Start the peer in a changed copy of our server's working folder. Yields its URL before it is ready."""
    config = ours.config._replace(address=free_address(LOOPBACK, 0, ""))
    for name, content in working_files(config, metrics_port=free_address(LOOPBACK, 0, "").port).items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.replace(b"tierserve.handlers.predict", b"peer_handler"))
    model_folder = folder / "store" / "predict-0"
    shutil.copy(Path(__file__).with_name("peer_handler.py"), model_folder)

    properties_file = folder / "config.properties"
    properties = [line for line in properties_file.read_text().splitlines() if "load_models" not in line]
    arguments = command(find_java().command, folder)
    environment = os.environ | {"PEER_MODEL": str(model)}
    if tuned:
        environment["PEER_TUNED"] = "1"
    else:
        properties = [line for line in properties if NEEDED_PROPERTY.search(line)]
        arguments = [word for word in arguments if not word.startswith(JVM_TUNING)]
        (model_folder / "torchserve.yaml").write_text("minWorkers: 1\nmaxWorkers: 1\n")
    properties_file.write_text("\n".join([*properties, "load_models=peer=predict-0"]))

    jvm = psutil.Popen(
        arguments, cwd=folder, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    try:
        yield f"http://{LOOPBACK}:{config.address.port}/predictions/peer"
    finally:
        for process in [*jvm.children(recursive=True), jvm]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        jvm.wait()

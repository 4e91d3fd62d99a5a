"""A model folder behind real TorchServe, for the length of a `with` block."""

import http.client
import os
import re
import ssl
import time
from contextlib import closing, suppress
from http import HTTPStatus
from pathlib import Path
from typing import NoReturn, Self

import msgspec

from tierserve.common.errors import FolderError, RequestError, UnavailableError, is_disk_full, shown
from tierserve.serving.folder.generations import read_manifest
from tierserve.serving.http.keys import read_key, write_key
from tierserve.serving.servers.torchserve.address import LOOPBACK, free_address, read_tls
from tierserve.serving.servers.torchserve.archive import WRITE_SUFFIX
from tierserve.serving.servers.torchserve.config import ServerConfig, cores
from tierserve.serving.servers.torchserve.java import find_java
from tierserve.serving.servers.torchserve.jvm import Jvm
from tierserve.serving.settings import Settings

MAX_WORKERS = 256
DEFAULT_MAX_WORKERS = 8  # Each worker holds its own torch, dense weights and SSD cache.
DRAIN_S = 10  # How long a server that is stopping goes on answering the requests that have arrived.
_LOG_NAME = "server.log"


class Server:
    """Serves a model folder over HTTP for the length of a `with` block, as `tierserve serve` does.

    Predictions go to `/predictions/NAME` and writes to `/predictions/NAME-write`. Constructing a server only
    checks its options. Entering the block starts TorchServe, and returns once every worker has loaded the
    model and its example has been scored. Leaving the block answers the requests that have arrived, for up
    to 10 seconds, and then ends every process. They also end if this process is killed.

        with Server("movies", port=0) as server:
            with Client(server.url, server.name, write_key=server.write_key) as client:
                print(client.describe())

    Args:
        model: The model folder, or `Settings` that name it and say how to run it.
        name: The model's name in URLs. By default it is made from the folder's name.
        host: The name or IPv4 address to listen on. Off loopback, predictions need a key too.
        port: The port for predictions and writes. 0 picks a free port.
        workers: How many processes predict. By default there is one for each core, up to 8, or just one
            if the model uses a GPU. One more process writes.
        tls_cert: A PEM certificate chain. With `tls_key`, it makes the server speak HTTPS.
        tls_key: That certificate's PEM RSA key, without a passphrase.
        metrics_port: The port for Prometheus metrics, which are always on loopback. 0 picks a free port.

    Attributes:
        url: Where a `Client` finds the server.
        name: The model's name in URLs.
        metrics_url: Where Prometheus finds the metrics.
        log_path: The file that takes the output of TorchServe and its workers.
        workers: How many processes predict.
        settings: The workers' settings, with absolute paths and a number of threads.
        config: All the checked options, from which TorchServe's own files are made.

    Raises:
        RequestError: An option is wrong.
        FolderError: The folder holds no model or, on entering, the state folder can't be written.
        UnavailableError: A port is taken or, on entering, Java is missing or the model can't be served.
    """

    def __init__(
        self,
        model: Settings | str | os.PathLike[str],
        name: str | None = None,
        host: str = LOOPBACK,
        port: int = 8080,
        workers: int | None = None,
        tls_cert: Path | None = None,
        tls_key: Path | None = None,
        metrics_port: int = 0,
    ) -> None:
        settings = _as_settings(model)
        manifest = read_manifest(settings.folder_path)
        self.workers = worker_count(workers, manifest.uses_gpu)
        self.name = _model_name(name, settings.folder_path)
        cores_per_worker = max(1, cores() // self.workers)
        self.settings = msgspec.structs.replace(
            settings,
            folder=str(settings.folder_path),  # The workers run in another directory.
            state=str(settings.state_path),
            threads=settings.threads or cores_per_worker,
        )
        if port and port == metrics_port:
            raise RequestError(f"--port and --metrics-port are both {port}. Give each its own.")
        address = free_address(host, port, "--port")
        metrics_address = free_address(LOOPBACK, metrics_port, "--metrics-port")
        tls = read_tls(tls_cert, tls_key)
        self.config = ServerConfig(self.settings, self.name, self.workers, address, metrics_address.port, tls)
        self.url = f"{self.config.scheme}://{address.reachable_host}:{address.port}"
        self.metrics_url = f"http://{LOOPBACK}:{metrics_address.port}/metrics"
        self.log_path = settings.state_path / _LOG_NAME
        self._is_running = False

    @property
    def write_key(self) -> str:
        """The key that writes need: TIERSERVE_WRITE_KEY, or else the first in the state's `write.key`."""
        return write_key(self.settings.state_path)

    def __enter__(self) -> Self:
        java = find_java()
        _make_state_folder(self.settings.state_path)
        self._jvm = Jvm(java.command, self.config, self.log_path)
        try:
            self._wait_until_ready()
        except BaseException:
            self._jvm.kill()
            raise
        self._jvm.serving = True
        self._is_running = True
        return self

    def __exit__(self, *_: object) -> None:
        self._is_running = False
        self._jvm.serving = False
        try:
            self._drain()
        finally:
            self._jvm.kill()

    def wait(self) -> NoReturn:
        """Blocks while the server runs. Call it within the `with` block, to serve until Ctrl-C.

        Raises:
            RequestError: It was called outside the block.
            UnavailableError: TorchServe stopped by itself. The message ends with the end of its log.
        """
        if not self._is_running:
            raise RequestError(
                "This server is not running. Call `wait` within `with Server(...) as server:`."
            )
        self._jvm.exited.wait()
        raise self._error_with_log("TorchServe stopped")

    def _wait_until_ready(self) -> None:
        all_workers = self.workers + 1  # One more writes.
        while not self._jvm.exited.wait(0.05):
            if self._jvm.worker_failed:
                raise self._load_failure()
            if len(self._jvm.ready_workers) < all_workers:
                continue
            try:
                status, body = self._ask_ready(self.name, timeout_s=120)
            except ConnectionRefusedError:  # TorchServe doesn't listen yet.
                continue
            if status != HTTPStatus.OK:
                raise UnavailableError(f"The model loads, but can't score its example: {body}")
            return
        raise self._error_with_log("TorchServe could not start")

    def _load_failure(self) -> UnavailableError:
        if self._jvm.load_error:
            return UnavailableError(self._jvm.load_error)
        self._jvm.exited.wait(0.2)  # The worker's last output may still be on its way.
        return self._error_with_log("A worker ended while loading the model; memory may have run out")

    def _drain(self) -> None:
        """Answers the requests that have arrived. TorchServe itself would drop them."""
        deadline = time.monotonic() + DRAIN_S
        with suppress(OSError, http.client.HTTPException):
            self._wait_for_queue(self.name, deadline)
            self._wait_for_queue(self.name + WRITE_SUFFIX, deadline)
        self._jvm.finish_workers(deadline - time.monotonic())

    def _wait_for_queue(self, model: str, deadline: float) -> None:
        """Waits until the requests that are in a model's queue have reached a worker.

        A queue keeps its order, so they all have once a request that we add to it is answered.
        """
        while True:
            left_s = deadline - time.monotonic()
            if left_s <= 0:
                return
            status, _ = self._ask_ready(model, left_s)
            if status != HTTPStatus.SERVICE_UNAVAILABLE:
                return
            time.sleep(0.05)  # The queue is full.

    def _ask_ready(self, model: str, timeout_s: float) -> tuple[int, str]:
        """Sends a model a readiness check. Returns the status and the body of its answer."""
        headers = {"Content-Type": "application/json"}
        if not self.config.address.is_loopback:
            headers["X-Read-Key"] = read_key(self.settings.state_path)
        with closing(self._connection(timeout_s)) as connection:
            connection.request("POST", f"/predictions/{model}", b'{"op": "ready"}', headers)
            response = connection.getresponse()
            return response.status, response.read().decode(errors="replace")

    def _connection(self, timeout_s: float) -> http.client.HTTPConnection:
        host = self.config.address.reachable_host
        port = self.config.address.port
        if not self.config.tls:
            return http.client.HTTPConnection(host, port, timeout=timeout_s)
        # The server is our own child, and its certificate need not name the address that we reach it by.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        return http.client.HTTPSConnection(host, port, timeout=timeout_s, context=context)

    def _error_with_log(self, what_happened: str) -> UnavailableError:
        return UnavailableError(f"{what_happened}. The end of {self.log_path}:\n{self._jvm.last_lines}")


def worker_count(workers: int | None, uses_gpu: bool) -> int:
    """Returns how many processes predict: `workers` if it is given, or else the default.

    Raises:
        RequestError: `workers` is out of range.
    """
    if workers is None:
        if uses_gpu:
            return 1  # Each worker would hold its own copy of the GPU shards.
        return min(cores(), DEFAULT_MAX_WORKERS)
    if not 1 <= workers <= MAX_WORKERS:
        raise RequestError(f"--workers is {workers}. Give 1 to {MAX_WORKERS}.")
    return workers


def _as_settings(model: Settings | str | os.PathLike[str]) -> Settings:
    if isinstance(model, Settings):
        return model
    return Settings(os.fspath(model))


def _model_name(name: str | None, folder: Path) -> str:
    if name is None:
        folder_name = Path(os.path.normpath(folder)).name
        url_safe_name = re.sub(r"[^A-Za-z0-9_.-]", "_", folder_name).lstrip("_.-")
        return url_safe_name[:100] or "model"
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}", name):
        raise RequestError(
            f"--name {shown(name)} can't be part of a URL. "
            "Use up to 100 letters, digits, '_', '.' and '-', beginning with a letter or digit."
        )
    return name


def _make_state_folder(state: Path) -> None:
    try:
        state.mkdir(parents=True, exist_ok=True)
        (state / _LOG_NAME).touch()
    except OSError as error:
        if is_disk_full(error):  # Predictions need neither. The writer makes the folder once there is room.
            return
        raise FolderError(
            f"Can't keep state in {state}: {error.strerror}. Name a writable folder with --state."
        ) from error

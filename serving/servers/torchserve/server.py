"""A model folder behind real TorchServe, for the length of a `with` block."""

import http.client
import os
import re
import ssl
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import NoReturn, Self

import msgspec

from tierserve.common.errors import FolderError, RequestError, UnavailableError, shown
from tierserve.serving.folder.generations import read_manifest
from tierserve.serving.http.keys import read_key, write_key
from tierserve.serving.servers.torchserve.address import LOOPBACK, free_address, read_tls
from tierserve.serving.servers.torchserve.archive import WRITE_SUFFIX
from tierserve.serving.servers.torchserve.config import Config, cores
from tierserve.serving.servers.torchserve.java import find_java
from tierserve.serving.servers.torchserve.jvm import Jvm
from tierserve.serving.settings import Settings

MAX_WORKERS = 256
DEFAULT_MAX_WORKERS = 8  # each holds its own torch, dense weights and SSD cache
DRAIN_S = 10


class Server:
    """Serves predictions as `name` and writes as `name`-write. Entering returns once all workers answer.

    Port 0 picks a free port.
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
        settings = model if isinstance(model, Settings) else Settings(os.fspath(model))
        self.workers = worker_count(workers, read_manifest(settings.folder_path).uses_gpu)
        self.name = _model_name(name, settings.folder_path)
        self.settings = msgspec.structs.replace(
            settings,
            folder=str(settings.folder_path),  # workers run in another directory
            state=str(settings.state_path),
            threads=settings.threads or max(1, cores() // self.workers),
        )
        if port and port == metrics_port:
            raise RequestError(f"--port and --metrics-port are both {port}. Give each its own.")
        self.config = Config(
            self.settings,
            self.name,
            self.workers,
            free_address(host, port, "--port"),
            free_address(LOOPBACK, metrics_port, "--metrics-port").port,
            read_tls(tls_cert, tls_key),
        )
        self.url = f"{self.config.scheme}://{self.config.address.reachable_host}:{self.config.address.port}"
        self.metrics_url = f"http://{LOOPBACK}:{self.config.metrics_port}/metrics"
        self.log_path = settings.state_path / "server.log"

    @property
    def write_key(self) -> str:
        return write_key(self.settings.state_path)

    def __enter__(self) -> Self:
        java = find_java()
        _make_state(self.settings.state_path)
        self._jvm = Jvm(java.command, self.config, self.log_path)
        try:
            self._await_answers()
        except BaseException:
            self._jvm.kill()
            raise
        self._jvm.serving = True
        return self

    def __exit__(self, *_: object) -> None:
        self._jvm.serving = False
        try:
            self._drain()
        finally:
            self._jvm.kill()

    def wait(self) -> NoReturn:
        """Serve until interrupted."""
        self._jvm.exited.wait()
        raise self._stopped("TorchServe stopped")

    def _await_answers(self) -> None:
        while not self._jvm.exited.wait(0.05):
            if self._jvm.failure:
                raise UnavailableError(self._jvm.failure)
            if self._jvm.failure is not None:
                self._jvm.exited.wait(0.2)  # its last words may be on their way
                raise self._stopped("A worker ended while loading the model; memory may have run out")
            if len(self._jvm.ready_workers) > self.workers:  # the writer too
                with suppress(ConnectionRefusedError):
                    status, body = self._ask_ready(self.name, timeout_s=120)
                    if status != 200:
                        raise UnavailableError(f"The model loads, but can't score its example: {body}")
                    return
        raise self._stopped("TorchServe could not start")

    def _drain(self) -> None:
        """Answer the requests that have arrived. TorchServe itself would drop them."""
        deadline = time.monotonic() + DRAIN_S
        with suppress(OSError, http.client.HTTPException):
            # Queues keep their order: once ours is answered, all before it have reached a worker.
            for model in (self.name, self.name + WRITE_SUFFIX):
                while (left_s := deadline - time.monotonic()) > 0:
                    if self._ask_ready(model, left_s)[0] != 503:
                        break
                    time.sleep(0.05)  # the queue is full
        self._jvm.finish_workers(deadline - time.monotonic())

    def _ask_ready(self, model: str, timeout_s: float) -> tuple[int, str]:
        address = self.config.address
        headers = {"Content-Type": "application/json"}
        if not address.is_loopback:
            headers["X-Read-Key"] = read_key(self.settings.state_path)
        connection = http.client.HTTPConnection(address.reachable_host, address.port, timeout_s)
        if self.config.tls:
            # Our own child, whose certificate need not name the address that we reach it by.
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            connection = http.client.HTTPSConnection(
                address.reachable_host, address.port, timeout=timeout_s, context=context
            )
        with closing(connection):
            connection.request("POST", f"/predictions/{model}", b'{"op": "ready"}', headers)
            response = connection.getresponse()
            return response.status, response.read().decode(errors="replace")

    def _stopped(self, what: str) -> UnavailableError:
        return UnavailableError(f"{what}. The end of {self.log_path}:\n{self._jvm.last_lines}")


def worker_count(workers: int | None, uses_gpu: bool) -> int:
    if workers is None:
        return 1 if uses_gpu else min(cores(), DEFAULT_MAX_WORKERS)  # each would copy the GPU shards
    if not 1 <= workers <= MAX_WORKERS:
        raise RequestError(f"--workers is {workers}. Give 1 to {MAX_WORKERS}.")
    return workers


def _model_name(name: str | None, folder: Path) -> str:
    if name is None:
        own = Path(os.path.normpath(folder)).name
        return re.sub(r"[^A-Za-z0-9_.-]", "_", own).lstrip("_.-")[:100] or "model"
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}", name):
        raise RequestError(
            f"--name {shown(name)} can't be part of a URL. "
            "Use up to 100 letters, digits, '_', '.' and '-', beginning with a letter or digit."
        )
    return name


def _make_state(state: Path) -> None:
    try:
        state.mkdir(parents=True, exist_ok=True)
        (state / "server.log").touch()
    except OSError as error:
        raise FolderError(
            f"Can't keep state in {state}: {error.strerror}. Name a writable folder with --state."
        ) from error

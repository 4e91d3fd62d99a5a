"""TorchServe's processes, which never outlive this one, and what they report."""

import logging
import shutil
import subprocess
import tempfile
import threading
import time
from collections import deque
from contextlib import suppress
from logging.handlers import RotatingFileHandler
from pathlib import Path

import psutil

from tierserve.serving.servers.torchserve import events
from tierserve.serving.servers.torchserve.config import (
    WORKER_EXIT,
    Config,
    command,
    environment,
    working_files,
)

LOG_BYTES = 8 << 20  # of the log, and of the one older file that is kept
REPEAT_WARNING_S = 600
_MAX_TEMP_PATH_BYTES = 60  # the workers' sockets lie below it, and a socket's path holds 107

# Its input ends when this process does, even by kill -9, which no handler of our own would see.
_GUARD = 'read _; kill -s KILL -- "-$1"; rm -rf "$2"'

logger = logging.getLogger(__name__)


class Jvm:
    def __init__(self, java: str, config: Config, log_path: Path) -> None:
        self.ready_workers: list[int] = []  # process ids
        self.failure: str | None = None  # why the first worker that failed did
        self.serving = False  # while true, a worker's end is worth a warning
        self.exited = threading.Event()
        self._last_lines: deque[str] = deque(maxlen=12)
        self._warned: dict[str, float] = {}
        self._log = RotatingFileHandler(log_path, maxBytes=LOG_BYTES, backupCount=1, encoding="utf-8")
        self._log.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        self._folder = _working_folder(working_files(config))
        self._process = subprocess.Popen(
            command(java, self._folder),
            cwd=self._folder,
            env=environment(config),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # one group to end, and out of reach of the terminal's Ctrl-C
        )
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, "tierserve-guard", str(self._process.pid), self._folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        threading.Thread(target=self._read, daemon=True).start()

    @property
    def last_lines(self) -> str:
        return "\n".join(f"    {line}" for line in list(self._last_lines))

    def finish_workers(self, timeout_s: float) -> None:
        """Let each worker answer the batch that it holds, and end."""
        workers = self._workers()
        for worker in workers:
            with suppress(psutil.NoSuchProcess):
                worker.terminate()
        _wait(workers, timeout_s)

    def kill(self) -> None:
        workers = self._workers()
        self._guard.communicate(b"\n")
        self._process.kill()  # in case someone ended the guard
        self._process.wait()
        _wait(workers, timeout_s=30)  # the writer's lock is free only once it is gone
        self.exited.wait(timeout=5)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _workers(self) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(self._process.pid).children()
        return []

    def _read(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as output:
            for raw in output:
                if line := raw.decode(errors="replace").rstrip():
                    self._log.handle(logging.makeLogRecord({"msg": line}))
                    self._take(line)
        self._log.close()
        self.exited.set()

    def _take(self, line: str) -> None:
        match events.parse(line):
            case ("ready", pid):
                self.ready_workers.append(int(pid))
            case ("warning", text):
                self._warn(text)
            case ("failed", text):
                self._fail(text, "A worker could not start again")
            case _ if line.startswith(WORKER_EXIT):
                self._fail("", f"A worker ended, and is being restarted. See {self._log.baseFilename}")
            case _ if not line.startswith("\tat "):  # Java's stack frames would crowd out the cause
                self._last_lines.append(line)

    def _fail(self, cause: str, warning: str) -> None:
        self.failure = self.failure or cause
        if self.serving:
            self._warn(f"{warning}: {cause}" if cause else warning)

    def _warn(self, text: str) -> None:
        """Every worker meets the same troubles: one warning does for all."""
        now = time.monotonic()
        recent = list(self._warned.items())[-100:]
        self._warned = {said: at for said, at in recent if now - at < REPEAT_WARNING_S}
        if text not in self._warned:
            self._warned[text] = now
            logger.warning("%s", text)


def _working_folder(files: dict[str, bytes]) -> Path:
    too_long = len(tempfile.gettempdir().encode()) > _MAX_TEMP_PATH_BYTES
    folder = Path(tempfile.mkdtemp(prefix="tierserve-", dir="/tmp" if too_long else None))
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def _wait(processes: list[psutil.Process], timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    while any(map(_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)


def _alive(process: psutil.Process) -> bool:
    # In a container, an orphan may stay a zombie for good. Its files close with its last thread.
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    return False

"""TorchServe's processes, which never outlive this one, and what they report."""

import logging
import os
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

from tierserve.common.errors import UnavailableError
from tierserve.serving.servers.torchserve import events
from tierserve.serving.servers.torchserve.config import ServerConfig, command, environment, working_files
from tierserve.serving.servers.torchserve.events import EventKind, WorkerEvent
from tierserve.serving.servers.torchserve.patches import WORKER_EXIT_PREFIX

LOG_BYTES = 8 << 20  # The size of the log, and of the one older file that is kept.
REPEAT_WARNING_S = 600
_REMEMBERED_WARNINGS = 100
_SHOWN_LOG_LINES = 12
_STACK_FRAME_PREFIX = "\tat "
_MAX_TEMP_PATH_BYTES = 60  # The workers' sockets lie below this folder, and a socket's path holds 107 bytes.
_MIN_TEMP_BYTES = 8 << 20  # The JVM unpacks its native libraries there.

# The guard is a shell that waits on its input, then kills the process group $1 and removes the folder $2.
# Its input ends when this process does, even by kill -9, which no signal handler of our own would see.
_GUARD_SCRIPT = 'read _; kill -s KILL -- "-$1"; rm -rf "$2"'

logger = logging.getLogger(__name__)


class _ServerLog(RotatingFileHandler):
    """Drops the lines that can't be written, as on a full disk, and goes on once they can."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, maxBytes=LOG_BYTES, backupCount=1, encoding="utf-8", delay=True)
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s"))

    def handleError(self, record: logging.LogRecord) -> None:
        pass  # The default prints a traceback for each line.


class Jvm:
    """TorchServe's JVM and its workers, which start as this is constructed.

    A thread copies their output to the server's log, and keeps the attributes up to date.

    Attributes:
        ready_workers: The process ids of the workers that have loaded the model.
        worker_failed: Whether any worker has failed to load the model, or has ended.
        load_error: Why the first worker that failed to load the model did, if it said so.
        serving: The owner sets this once the server is up. While it holds, a worker's end is worth a warning.
        exited: Set once the JVM's output has ended.
    """

    def __init__(self, java: str, config: ServerConfig, log_path: Path) -> None:
        self.ready_workers: list[int] = []
        self.worker_failed = False
        self.load_error: str | None = None
        self.serving = False
        self.exited = threading.Event()
        self._last_lines: deque[str] = deque(maxlen=_SHOWN_LOG_LINES)
        self._warned_at: dict[str, float] = {}  # by the warning's text, oldest first
        self._log = _ServerLog(log_path)
        self._folder = _make_working_folder(working_files(config))
        self._process = subprocess.Popen(
            command(java, self._folder),
            cwd=self._folder,
            env=environment(config),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # One process group to end, out of reach of the terminal's Ctrl-C.
        )
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD_SCRIPT, "tierserve-guard", str(self._process.pid), self._folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        threading.Thread(target=self._read_output, daemon=True).start()

    @property
    def last_lines(self) -> str:
        """The end of the log, indented for an error message."""
        lines = list(self._last_lines)  # A copy, since the reading thread may add to them.
        return "\n".join(f"    {line}" for line in lines)

    def finish_workers(self, timeout_s: float) -> None:
        """Lets each worker answer the batch that it holds, and waits for it to end."""
        workers = self._workers()
        for worker in workers:
            with suppress(psutil.NoSuchProcess):
                worker.terminate()
        _wait_until_gone(workers, timeout_s)

    def kill(self) -> None:
        """Ends the JVM and its workers at once, and removes the working folder."""
        workers = self._workers()
        self._guard.communicate(b"\n")
        self._process.kill()  # Someone may have ended the guard.
        self._process.wait()
        _wait_until_gone(workers, timeout_s=30)  # The state's lock is free only once the writer is gone.
        self.exited.wait(timeout=5)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _workers(self) -> list[psutil.Process]:
        try:
            return psutil.Process(self._process.pid).children()
        except psutil.NoSuchProcess:
            return []

    def _read_output(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as output:
            for raw_line in output:
                line = raw_line.decode(errors="replace").rstrip()
                if not line:
                    continue
                self._log.handle(logging.makeLogRecord({"msg": line}))
                with suppress(Exception):  # With nobody reading, the JVM would hang once its pipe is full.
                    self._take_line(line)
        with suppress(OSError):
            self._log.close()
        self.exited.set()

    def _take_line(self, line: str) -> None:
        event = events.parse(line)
        if event is not None:
            self._take_event(event)
        elif line.startswith(WORKER_EXIT_PREFIX):
            self.worker_failed = True
            if self.serving:
                self._warn(f"A worker ended, and is being restarted. See {self._log.baseFilename}")
        elif not line.startswith(_STACK_FRAME_PREFIX):  # Java's stack frames would crowd out the cause.
            self._last_lines.append(line)

    def _take_event(self, event: WorkerEvent) -> None:
        match event.kind:
            case EventKind.READY:
                self.ready_workers.append(int(event.text))
            case EventKind.WARNING:
                self._warn(event.text)
            case EventKind.FAILED:
                if not self.load_error:
                    self.load_error = event.text
                self.worker_failed = True
                if self.serving:
                    self._warn(f"A worker could not start again: {event.text}")

    def _warn(self, text: str) -> None:
        """Logs a warning unless it was logged lately, since every worker meets the same troubles."""
        now = time.monotonic()
        latest = list(self._warned_at.items())[-_REMEMBERED_WARNINGS:]
        self._warned_at = {warning: at for warning, at in latest if now - at < REPEAT_WARNING_S}
        if text not in self._warned_at:
            self._warned_at[text] = now
            logger.warning("%s", text)


def _make_working_folder(files: dict[str, bytes]) -> Path:
    """Makes it in the first temporary folder that has room. /dev/shm has some when the disk has none."""
    parents = ["/tmp", "/dev/shm"]
    if os.environ.get("TMPDIR"):
        parents.insert(0, os.path.abspath(os.environ["TMPDIR"]))  # noqa: PTH100
    for parent in parents:
        with suppress(OSError):
            if (
                len(parent.encode()) <= _MAX_TEMP_PATH_BYTES
                and shutil.disk_usage(parent).free >= _MIN_TEMP_BYTES
            ):
                return _fill(Path(tempfile.mkdtemp(prefix="tierserve-", dir=parent)), files)
    raise UnavailableError(
        f"TorchServe needs a working folder, and can't write one in {', '.join(parents)}. Set TMPDIR to a "
        f"writable folder with some room, whose path has at most {_MAX_TEMP_PATH_BYTES} bytes."
    )


def _fill(folder: Path, files: dict[str, bytes]) -> Path:
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return folder


def _wait_until_gone(processes: list[psutil.Process], timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    while any(map(_is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)


def _is_alive(process: psutil.Process) -> bool:
    # In a container, an orphan may stay a zombie for good. Its files close when its last thread ends.
    try:
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False

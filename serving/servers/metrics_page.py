"""The metrics of all a server's workers, in Prometheus's text format, on a port of their own."""

import socket
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

from tierserve.serving.http.metrics import METRICS, MetricKind, Sample, Series
from tierserve.serving.servers.address import Address

MAX_SCRAPES = 16  # at one time. A further connection is closed.
_SCRAPE_TIMEOUT_S = 10
_LABEL_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n"})


class MetricsPage:
    """Sums the workers' counters, and keeps the latest of their gauges. It is thread-safe."""

    def __init__(self) -> None:
        self._hostname = socket.gethostname()
        self._lock = threading.Lock()
        # By the metric's key, then by the model.
        self._values: dict[str, dict[str, dict[Series, float]]] = {key: defaultdict(dict) for key in METRICS}

    def add(self, model: str, report: Iterable[Sample]) -> None:
        """Takes one worker's report, in which a sum is given as its increase."""
        with self._lock:
            for series, value in report:
                values = self._values[series.key][model]
                kind = METRICS[series.key].kind
                if kind.adds_up:
                    value += values.get(series, 0)
                elif kind is MetricKind.INFO:
                    values.clear()
                values[series] = value

    def text(self) -> str:
        lines = []
        with self._lock:
            for key, metric in METRICS.items():
                kind = MetricKind.GAUGE if metric.kind is MetricKind.INFO else metric.kind
                lines.append(f"# TYPE {metric.name} {kind}\n")
                for model, values in self._values[key].items():
                    for series, value in values.items():
                        labels = self._labels(model, series)
                        lines.append(f"{metric.name}{series.suffix}{{{labels}}} {float(value)}\n")
        return "".join(lines)

    def _labels(self, model: str, series: Series) -> str:
        # TorchServe ends each list of labels with Hostname, so users' dashboards may read it.
        labels = [("model", model), *series.labels, ("Hostname", self._hostname)]
        return ",".join(f'{name}="{value.translate(_LABEL_ESCAPES)}"' for name, value in labels)


class MetricsServer(ThreadingTCPServer):
    """Answers GET /metrics with what `read_page` returns, from its construction until `close`.

    Raises:
        UnavailableError: The address is taken.
    """

    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, address: Address, read_page: Callable[[], str]) -> None:
        self.read_page = read_page
        self._free_threads = threading.Semaphore(MAX_SCRAPES)
        try:
            super().__init__((address.ip, address.port), _Scrape)
        except OSError as error:
            raise address.taken(error, "--metrics-port", "--metrics-host") from error
        threading.Thread(
            target=self.serve_forever, args=(0.1,), name="tierserve-scrapes", daemon=True
        ).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._free_threads.acquire(blocking=False)

    def process_request_thread(self, request: Any, client_address: Any) -> None:
        try:
            super().process_request_thread(request, client_address)
        finally:
            self._free_threads.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        pass  # The default prints a traceback for each caller that hangs up.


class _Scrape(BaseHTTPRequestHandler):
    server: MetricsServer
    timeout = _SCRAPE_TIMEOUT_S

    def do_GET(self) -> None:
        path, _, _ = self.path.partition("?")
        if path.rstrip("/") != "/metrics":
            self.send_error(HTTPStatus.NOT_FOUND, explain="The metrics are at /metrics")
            return
        body = self.server.read_page().encode(errors="replace")
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        pass

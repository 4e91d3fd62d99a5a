"""tierserve bench: load a server at a set rate, and report throughput and latency."""

import json
import threading
import time
from collections import Counter
from collections.abc import Callable
from itertools import count, islice
from pathlib import Path
from typing import Annotated, Any

import typer

from tierserve.cli.commands.target import CaFile, KeyFile, Name, open_client
from tierserve.cli.output.text import printable
from tierserve.common.errors import RequestError, TierserveError, UnavailableError

MAX_REQUESTS = 10_000_000
MAX_DISTINCT = 10_000  # requests read from a file; they are sent round and round
PERCENTILES = (50, 90, 99, 99.9)


def bench(
    url: Annotated[str, typer.Argument(help="Such as http://127.0.0.1:8080/predictions/NAME.")],
    rate: Annotated[float, typer.Option(min=0.01, help="Requests a second.")] = 100,
    seconds: Annotated[float, typer.Option(min=0.01, max=86_400)] = 10,
    file: Annotated[
        Path | None, typer.Option(help="Examples, as for `predict`. Default: the model's own example.")
    ] = None,
    batch: Annotated[int, typer.Option(min=1, help="Examples of --file in a request.")] = 1,
    entry: Annotated[str | None, typer.Option(help="An entry other than the model's forward.")] = None,
    connections: Annotated[int, typer.Option(min=1, max=1024, help="Most requests under way at once.")] = 64,
    timeout: Annotated[
        float, typer.Option(min=0.001, help="Seconds before a request counts as failed.")
    ] = 10,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
    name: Name = None,
    key_file: KeyFile = None,
    ca_file: CaFile = None,
) -> None:
    """Send predictions at a set rate, and print throughput and percentiles."""
    from tierserve.cli.files.examples import entry_of, read_requests
    from tierserve.serving.messages import Query

    if not rate * seconds <= MAX_REQUESTS:
        raise RequestError(f"A run is at most {MAX_REQUESTS:,} requests. Lower --rate or --seconds.")
    with open_client(url, name, key_file, ca_file, timeout_s=timeout, retries=0) as client:
        about = entry_of(client.describe(), entry)
        queries = [Query(about["example"]["inputs"], None, entry)]
        if file:
            requests = read_requests(file, about["inputs"], entry, batch)
            queries = [request.query for request in islice(requests, max(MAX_DISTINCT // batch, 10))]
        client.predict(*queries[0])  # a wrong request is an error, not a result
        load = _Load(lambda number: client.predict(*queries[number % len(queries)]), rate, seconds)
        report = load.run(connections)
    print(json.dumps(report) if as_json else printable(_table(report)))
    if not report["answered"]:
        raise UnavailableError("No request was answered.")


class _Load:
    """An open loop: latency counts from when a request was due, so a stall can't hide the waits it causes."""

    def __init__(self, send: Callable[[int], object], rate: float, seconds: float) -> None:
        self._send, self._rate, self._seconds = send, rate, seconds
        self._total = max(round(rate * seconds), 1)
        self._numbers = count()
        self._latencies_s: list[float] = []
        self._failures: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._stop = threading.Event()
        self._start_s = 0.0

    def run(self, connections: int) -> dict[str, Any]:
        threads = [threading.Thread(target=self._work, daemon=True) for _ in range(connections)]
        self._start_s = time.perf_counter() + 0.001 * connections  # time for the threads to start
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        except KeyboardInterrupt:  # report what there is
            self._stop.set()
            self._seconds = time.perf_counter() - self._start_s
        with self._lock:
            return self._report(max(time.perf_counter() - self._start_s, self._seconds))

    def _work(self) -> None:
        last_chance_s = self._start_s + self._seconds + 1
        while (number := next(self._numbers)) < self._total and time.perf_counter() < last_chance_s:
            due_s = self._start_s + number / self._rate
            if self._stop.wait(max(due_s - time.perf_counter(), 0)):
                return
            try:
                self._send(number)
                self._latencies_s.append(time.perf_counter() - due_s)
            except TierserveError as error:
                with self._lock:
                    known = str(error) in self._failures or len(self._failures) < 10
                    self._failures[str(error) if known else "Others"] += 1

    def _report(self, elapsed_s: float) -> dict[str, Any]:
        import numpy as np

        milliseconds, failed = np.array(self._latencies_s) * 1000, self._failures.total()
        names = {f"p{percent:g}": percent for percent in PERCENTILES} | {"max": 100}
        return {
            "offered_per_s": self._rate,
            "answered_per_s": round(len(milliseconds) / elapsed_s, 1),
            "answered": len(milliseconds),
            "failed": failed,
            "unsent": self._total - len(milliseconds) - failed,
            "latency_ms": {
                name: round(float(np.percentile(milliseconds, percent)), 3)
                for name, percent in (names.items() if len(milliseconds) else ())
            },
            "failures": dict(self._failures),
        }


def _table(report: dict[str, Any]) -> str:
    lines = [
        f"throughput  {report['answered_per_s']:,} requests/s of {report['offered_per_s']:,g} offered",
        "requests    " + ", ".join(f"{report[kind]:,} {kind}" for kind in ("answered", "failed", "unsent")),
        "latency ms  " + "  ".join(f"{name} {value:.2f}" for name, value in report["latency_ms"].items()),
        *(f"{times:>10,}  {message}" for message, times in report["failures"].items()),
    ]
    if report["unsent"]:
        lines.append("Unsent requests fell too far behind: the server or this process is too slow.")
    return "\n".join(lines)

"""Runs one scenario of MLCommons' LoadGen, in which each query is issued exactly once."""

import json
import tempfile
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import mlperf_loadgen as lg

_OFFLINE_CONNECTIONS = 8  # enough to keep every worker busy
_SERVER_CONNECTIONS = 64  # A query that waits for one of these has that in its latency too.
_LOG_PREFIX = ":::MLLOG "

Answer = Callable[[int], object]  # sends the query with this number, and returns once it is answered


class Outcome(NamedTuple):
    """LoadGen's own figures."""

    queries_per_second: float
    median_s: float
    p99_s: float


def offline(answer: Answer, queries: int) -> Outcome:
    """All the queries are handed over at once."""
    settings = lg.TestSettings()
    settings.scenario = lg.TestScenario.Offline
    log = _run(answer, queries, settings, _OFFLINE_CONNECTIONS)
    return _outcome(log, "result_samples_per_second")


def server(answer: Answer, queries: int, queries_per_second: float) -> Outcome:
    """The queries arrive at random times, whether or not the earlier ones have been answered."""
    settings = lg.TestSettings()
    settings.scenario = lg.TestScenario.Server
    settings.server_target_qps = queries_per_second
    log = _run(answer, queries, settings, _SERVER_CONNECTIONS)
    return _outcome(log, "result_completed_samples_per_sec")


def _outcome(log: dict[str, Any], rate_key: str) -> Outcome:
    median_s = log["result_50.00_percentile_latency_ns"] / 1e9
    p99_s = log["result_99.00_percentile_latency_ns"] / 1e9
    return Outcome(log[rate_key], median_s, p99_s)


def _run(answer: Answer, queries: int, settings: lg.TestSettings, connections: int) -> dict[str, Any]:
    """Return the values of LoadGen's log, by their keys."""
    settings.mode = lg.TestMode.PerformanceOnly
    settings.performance_issue_unique = True  # by default it draws with replacement, which favours a cache
    settings.min_duration_ms = 0
    settings.min_query_count = queries
    issued: list[int] = []
    answers: list[Future[None]] = []

    def complete(query_id: int, number: int) -> None:
        try:
            answer(number)
        finally:  # LoadGen would wait for ever for a query that failed
            lg.QuerySamplesComplete([lg.QuerySampleResponse(query_id, 0, 0)])

    def issue(samples: list[lg.QuerySample]) -> None:
        for sample in samples:
            issued.append(sample.index)
            answers.append(pool.submit(complete, sample.id, sample.index))

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(connections) as pool:
        log_settings = lg.LogSettings()
        log_settings.enable_trace = False
        log_settings.log_output.outdir = folder
        system = lg.ConstructSUT(issue, _do_nothing)
        library = lg.ConstructQSL(queries, queries, _do_nothing, _do_nothing)
        no_overrides = str(Path(folder, "audit.config"))
        lg.StartTestWithLogSettings(system, library, settings, log_settings, no_overrides)
        lg.DestroyQSL(library)
        lg.DestroySUT(system)
        log = _read_log(Path(folder, "mlperf_log_detail.txt"))

    for answered in answers:
        answered.result()
    if sorted(issued) != list(range(queries)):
        raise SystemExit(f"LoadGen issued {len(issued)} queries, and not each of the {queries} once.")
    return log


def _do_nothing(*_: object) -> None:
    """The queries are in memory already, and none is held back to be flushed."""


def _read_log(path: Path) -> dict[str, Any]:
    values = {}
    for line in path.read_text().splitlines():
        if line.startswith(_LOG_PREFIX):
            event = json.loads(line.removeprefix(_LOG_PREFIX))
            values[event["key"]] = event["value"]
    return values

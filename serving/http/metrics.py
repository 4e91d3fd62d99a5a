"""The Prometheus metrics of every server, and how an endpoint's counters become their samples."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from enum import StrEnum
from itertools import accumulate
from typing import Any, NamedTuple

LATENCY_BOUNDS_S = (0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)


class MetricKind(StrEnum):
    COUNTER = "counter"
    GAUGE = "gauge"
    HISTOGRAM = "histogram"
    INFO = "info"  # A gauge that is always 1. Its label is what it has to say.

    @property
    def adds_up(self) -> bool:
        """Whether the workers' values are summed. Otherwise the latest report holds."""
        return self in (MetricKind.COUNTER, MetricKind.HISTOGRAM)


class MetricSpec(NamedTuple):
    name: str
    kind: MetricKind
    unit: str
    label: str | None = None  # If the endpoint reports a mapping, this label holds each of its keys.


# The keys are those of an endpoint's `counters()`.
METRICS = {
    "latency": MetricSpec("tierserve_request_duration_seconds", MetricKind.HISTOGRAM, "seconds", "entry"),
    "export": MetricSpec("tierserve_export_info", MetricKind.INFO, "count", "export"),
    "batches": MetricSpec("tierserve_batches_total", MetricKind.COUNTER, "count"),
    "examples": MetricSpec("tierserve_examples_total", MetricKind.COUNTER, "count"),
    "submodule_seconds": MetricSpec(
        "tierserve_submodule_seconds_total", MetricKind.COUNTER, "seconds", "submodule"
    ),
    "ssd_hits": MetricSpec("tierserve_ssd_hits_total", MetricKind.COUNTER, "count"),
    "ssd_reads": MetricSpec("tierserve_ssd_reads_total", MetricKind.COUNTER, "count"),
    "rows_written": MetricSpec("tierserve_rows_written_total", MetricKind.COUNTER, "count"),
    "refusals": MetricSpec("tierserve_refusals_total", MetricKind.COUNTER, "count", "status"),
    "overloads": MetricSpec("tierserve_overload_refusals_total", MetricKind.COUNTER, "count"),
    "version": MetricSpec("tierserve_version", MetricKind.GAUGE, "count"),
    "version_age_s": MetricSpec("tierserve_version_age_seconds", MetricKind.GAUGE, "seconds"),
    "log_bytes": MetricSpec("tierserve_log_bytes", MetricKind.GAUGE, "bytes"),
    "stored": MetricSpec("tierserve_stored_ids", MetricKind.GAUGE, "count", "table"),
    "updated_rows": MetricSpec("tierserve_updated_rows", MetricKind.GAUGE, "count", "table"),
    "compaction_debt_bytes": MetricSpec(
        "tierserve_compaction_debt_bytes", MetricKind.GAUGE, "bytes", "table"
    ),
    # The state keeps this total over restarts. As a counter, each new writer would add all of it again.
    "compaction_written_bytes": MetricSpec(
        "tierserve_compaction_written_bytes", MetricKind.GAUGE, "bytes", "table"
    ),
    "expired_ids": MetricSpec("tierserve_expired_ids_total", MetricKind.COUNTER, "count", "table"),
    "expiry_held": MetricSpec("tierserve_expiry_held", MetricKind.GAUGE, "count", "table"),
    "lag": MetricSpec("tierserve_replica_lag_messages", MetricKind.GAUGE, "count"),
    "following": MetricSpec("tierserve_replica_following", MetricKind.GAUGE, "count"),
}


class Series(NamedTuple):
    """One line of a metrics page, apart from its model and its value."""

    key: str  # in METRICS
    labels: tuple[tuple[str, str], ...] = ()
    suffix: str = ""  # of the metric's name, for a histogram's parts


Sample = tuple[Series, float]


class Histogram:
    """How many latencies fell below each of `LATENCY_BOUNDS_S`, and above them all."""

    def __init__(self) -> None:
        self.counts = [0] * (len(LATENCY_BOUNDS_S) + 1)
        self.sum_s = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(LATENCY_BOUNDS_S, seconds)] += 1
        self.sum_s += seconds


def samples(counters: Mapping[str, Any]) -> Iterator[Sample]:
    """Yields the samples of an endpoint's counters. It skips those that are no metric."""
    for key, metric in METRICS.items():
        counter = counters.get(key)
        if counter is None:
            continue
        if metric.label is None:
            yield Series(key), counter
            continue
        for label_value, value in counter.items():
            label = (metric.label, str(label_value))
            if metric.kind is MetricKind.HISTOGRAM:
                yield from _histogram_samples(key, label, value)
            else:
                yield Series(key, (label,)), value


def _histogram_samples(key: str, label: tuple[str, str], histogram: Histogram) -> Iterator[Sample]:
    counts = list(accumulate(histogram.counts))
    bounds = [str(float(bound)) for bound in LATENCY_BOUNDS_S]
    for bound, count in zip([*bounds, "+Inf"], counts, strict=True):
        yield Series(key, (label, ("le", bound)), "_bucket"), count
    yield Series(key, (label,), "_sum"), histogram.sum_s
    yield Series(key, (label,), "_count"), counts[-1]

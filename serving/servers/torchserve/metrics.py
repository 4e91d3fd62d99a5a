"""The Prometheus metrics, which TorchServe exports only if they are declared to it."""

from enum import Enum
from typing import NamedTuple

import yaml


class MetricKind(Enum):
    """The values are the names of the sections of TorchServe's metrics file."""

    COUNTER = "counter"
    GAUGE = "gauge"


class MetricSpec(NamedTuple):
    name: str
    kind: MetricKind
    unit: str
    label: str | None = None  # If the endpoint reports a mapping, this label holds each of its keys.


# The keys are those of an endpoint's `counters()`.
METRICS = {
    "batches": MetricSpec("tierserve_batches_total", MetricKind.COUNTER, "count"),
    "examples": MetricSpec("tierserve_examples_total", MetricKind.COUNTER, "count"),
    "submodule_seconds": MetricSpec(
        "tierserve_submodule_seconds_total", MetricKind.COUNTER, "seconds", label="submodule"
    ),
    "ssd_hits": MetricSpec("tierserve_ssd_hits_total", MetricKind.COUNTER, "count"),
    "ssd_reads": MetricSpec("tierserve_ssd_reads_total", MetricKind.COUNTER, "count"),
    "rows_written": MetricSpec("tierserve_rows_written_total", MetricKind.COUNTER, "count"),
    "refusals": MetricSpec("tierserve_refusals_total", MetricKind.COUNTER, "count", label="status"),
    "version": MetricSpec("tierserve_version", MetricKind.GAUGE, "count"),
    "version_age_s": MetricSpec("tierserve_version_age_seconds", MetricKind.GAUGE, "seconds"),
    "log_bytes": MetricSpec("tierserve_log_bytes", MetricKind.GAUGE, "bytes"),
    "stored": MetricSpec("tierserve_stored_ids", MetricKind.GAUGE, "count", label="table"),
    "updated_rows": MetricSpec("tierserve_updated_rows", MetricKind.GAUGE, "count", label="table"),
    "compaction_debt_bytes": MetricSpec(
        "tierserve_compaction_debt_bytes", MetricKind.GAUGE, "bytes", label="table"
    ),
    # The state keeps this total over restarts. As a counter, each new writer would add all of it again.
    "compaction_written_bytes": MetricSpec(
        "tierserve_compaction_written_bytes", MetricKind.GAUGE, "bytes", label="table"
    ),
    "expired_ids": MetricSpec("tierserve_expired_ids_total", MetricKind.COUNTER, "count", label="table"),
    "expiry_held": MetricSpec("tierserve_expiry_held", MetricKind.GAUGE, "count", label="table"),
    "lag": MetricSpec("tierserve_replica_lag_messages", MetricKind.GAUGE, "count"),
    "following": MetricSpec("tierserve_replica_following", MetricKind.GAUGE, "count"),
}

# TorchServe's own counters. They alone see the requests that a full queue refuses.
_BY_MODEL = ["model_name", "model_version", "hostname"]
_TORCHSERVE_COUNTERS = [
    {"name": "Requests2XX", "unit": "count", "dimensions": ["Level", "Hostname"]},
    {"name": "Requests4XX", "unit": "count", "dimensions": ["Level", "Hostname"]},
    {"name": "Requests5XX", "unit": "count", "dimensions": ["Level", "Hostname"]},
    {"name": "ts_inference_requests_total", "unit": "count", "dimensions": _BY_MODEL},
    {"name": "ts_inference_latency_microseconds", "unit": "microseconds", "dimensions": _BY_MODEL},
    {"name": "ts_queue_latency_microseconds", "unit": "microseconds", "dimensions": _BY_MODEL},
]


def metrics_yaml() -> bytes:
    """Returns the file that TorchServe's `metrics_config` names."""
    model_metrics: dict[str, list[object]] = {kind.value: [] for kind in MetricKind}
    for metric in METRICS.values():
        labels = ["model"]
        if metric.label:
            labels.append(metric.label)
        declaration = {"name": metric.name, "unit": metric.unit, "dimensions": labels}
        model_metrics[metric.kind.value].append(declaration)
    sections = {"ts_metrics": {"counter": _TORCHSERVE_COUNTERS}, "model_metrics": model_metrics}
    return yaml.safe_dump(sections).encode()

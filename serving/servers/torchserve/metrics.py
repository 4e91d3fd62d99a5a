"""The Prometheus metrics, which TorchServe exports only if they are declared to it."""

from typing import NamedTuple

import yaml


class Metric(NamedTuple):
    name: str
    kind: str  # "counter" or "gauge"
    unit: str
    label: str | None = None  # where the value is a mapping: what its keys are


# By their keys in an endpoint's counters().
METRICS = {
    "batches": Metric("tierserve_batches_total", "counter", "count"),
    "examples": Metric("tierserve_examples_total", "counter", "count"),
    "submodule_seconds": Metric("tierserve_submodule_seconds_total", "counter", "seconds", "submodule"),
    "ssd_hits": Metric("tierserve_ssd_hits_total", "counter", "count"),
    "ssd_reads": Metric("tierserve_ssd_reads_total", "counter", "count"),
    "rows_written": Metric("tierserve_rows_written_total", "counter", "count"),
    "refusals": Metric("tierserve_refusals_total", "counter", "count", "status"),
    "version": Metric("tierserve_version", "gauge", "count"),
    "version_age_s": Metric("tierserve_version_age_seconds", "gauge", "seconds"),
    "log_bytes": Metric("tierserve_log_bytes", "gauge", "bytes"),
    "lag": Metric("tierserve_replica_lag_messages", "gauge", "count"),
    "following": Metric("tierserve_replica_following", "gauge", "count"),
}

# TorchServe's own counters. They alone see the requests that a full queue refuses.
_BY_MODEL = ["model_name", "model_version", "hostname"]
_FRONT_END = [
    *({"name": f"Requests{n}XX", "unit": "count", "dimensions": ["Level", "Hostname"]} for n in (2, 4, 5)),
    {"name": "ts_inference_requests_total", "unit": "count", "dimensions": _BY_MODEL},
    {"name": "ts_inference_latency_microseconds", "unit": "microseconds", "dimensions": _BY_MODEL},
    {"name": "ts_queue_latency_microseconds", "unit": "microseconds", "dimensions": _BY_MODEL},
]


def metrics_yaml() -> bytes:
    """The file that TorchServe's `metrics_config` names."""
    ours: dict[str, list[object]] = {"counter": [], "gauge": []}
    for metric in METRICS.values():
        labels = ["model", metric.label] if metric.label else ["model"]
        ours[metric.kind].append({"name": metric.name, "unit": metric.unit, "dimensions": labels})
    return yaml.safe_dump({"ts_metrics": {"counter": _FRONT_END}, "model_metrics": ours}).encode()

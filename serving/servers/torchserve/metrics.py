"""The Prometheus metrics, which TorchServe exports only if they are declared to it."""

import yaml

from tierserve.serving.http.metrics import METRICS, MetricKind

# A user's own TorchServe exports our metrics of these kinds. It can't be given a histogram's buckets, nor
# told to forget a label. The kinds' values are the names of the sections of its metrics file.
DECLARED_KINDS = (MetricKind.COUNTER, MetricKind.GAUGE)

# TorchServe's own counters.
_BY_MODEL = ["model_name", "model_version", "hostname"]
OWN_METRICS = [
    {"name": "Requests2XX", "unit": "count", "dimensions": ["Level", "Hostname"]},
    {"name": "Requests4XX", "unit": "count", "dimensions": ["Level", "Hostname"]},
    {"name": "Requests5XX", "unit": "count", "dimensions": ["Level", "Hostname"]},
    {"name": "ts_inference_requests_total", "unit": "count", "dimensions": _BY_MODEL},
    {"name": "ts_inference_latency_microseconds", "unit": "microseconds", "dimensions": _BY_MODEL},
    {"name": "ts_queue_latency_microseconds", "unit": "microseconds", "dimensions": _BY_MODEL},
]


def metrics_yaml() -> bytes:
    """Returns the file that TorchServe's `metrics_config` names."""
    model_metrics: dict[str, list[object]] = {kind.value: [] for kind in DECLARED_KINDS}
    for metric in METRICS.values():
        if metric.kind not in DECLARED_KINDS:
            continue
        labels = ["model"]
        if metric.label:
            labels.append(metric.label)
        declaration = {"name": metric.name, "unit": metric.unit, "dimensions": labels}
        model_metrics[metric.kind.value].append(declaration)
    sections = {"ts_metrics": {"counter": OWN_METRICS}, "model_metrics": model_metrics}
    return yaml.safe_dump(sections).encode()

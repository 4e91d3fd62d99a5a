"""Passes an endpoint's counters to TorchServe, which exports them to Prometheus."""

import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

from ts.metrics.dimension import Dimension
from ts.metrics.metric import Metric

from tierserve.common.threads import Repeater
from tierserve.serving.servers.torchserve.metrics import METRICS, MetricKind, MetricSpec
from tierserve.serving.servers.torchserve.patches import METRIC_LINE_PREFIX

PERIOD_S = 1.0
_MAX_LABEL_CHARACTERS = 120


class MetricsReporter:
    """Reports from a thread of its own, so metrics cost a request nothing and stay current while none comes.

    Args:
        model: The model's name, which labels each metric.
        read_counters: Returns the endpoint's totals: for each key of `METRICS`, a number or a mapping.
    """

    def __init__(self, model: str, read_counters: Callable[[], Mapping[str, Any]]) -> None:
        self._model = model
        self._read_counters = read_counters
        self._reported_totals: dict[tuple[str, str], float] = {}  # by the metric's name and its label's value
        self._thread = Repeater("tierserve-metrics", "reports metrics", self._report, PERIOD_S)
        self._thread.start()

    def close(self) -> None:
        self._thread.stop()
        self._thread.join()

    def _report(self) -> None:
        lines = self._lines(self._read_counters())
        sys.stdout.write("".join(lines))
        sys.stdout.flush()

    def _lines(self, counters: Mapping[str, Any]) -> list[str]:
        """Returns the lines of output from which TorchServe takes these counters."""
        lines = []
        for key, metric in METRICS.items():
            counter = counters.get(key)
            if counter is None:
                continue
            if metric.label:
                for label_value, value in counter.items():
                    lines.append(self._line(metric, value, str(label_value)))
            else:
                lines.append(self._line(metric, counter))
        return lines

    def _line(self, metric: MetricSpec, value: float, label_value: str = "") -> str:
        if metric.kind is MetricKind.COUNTER:  # TorchServe adds up all that its workers send for a counter.
            value = self._increase(metric, label_value, total=value)
        dimensions = [Dimension("model", _safe_label(self._model))]
        if metric.label:
            dimensions.append(Dimension(metric.label, _safe_label(label_value)))
        sample = Metric(metric.name, f"{value:.9f}", metric.unit, dimensions)
        return f"{METRIC_LINE_PREFIX}{sample}\n"

    def _increase(self, metric: MetricSpec, label_value: str, total: float) -> float:
        """Returns how much a counter has risen since it was last reported."""
        series = (metric.name, label_value)
        reported = self._reported_totals.get(series, 0)
        self._reported_totals[series] = total
        return max(total - reported, 0)


def _safe_label(value: str) -> str:
    """Replaces the characters that TorchServe could take for the separators of a metric's line."""
    safe = re.sub(r"[^A-Za-z0-9_.-]", "_", value)
    return safe[:_MAX_LABEL_CHARACTERS] or "_"

"""Passes an endpoint's counters to TorchServe from a thread: free for requests, and current when idle."""

import logging
import re
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from ts.metrics.dimension import Dimension
from ts.metrics.metric import Metric

from tierserve.serving.servers.torchserve.metrics import METRICS

PERIOD_S = 1.0

logger = logging.getLogger(__name__)


class Reporter:
    def __init__(self, model: str, counters: Callable[[], dict[str, Any]]) -> None:
        self._model = model
        self._counters = counters
        self._sent: dict[tuple[str, str], float] = {}
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._closed.wait(PERIOD_S):
            try:
                sys.stdout.write("".join(self._lines(self._counters())))
                sys.stdout.flush()
            except Exception:
                logger.exception("Can't report metrics")

    def _lines(self, counters: dict[str, Any]) -> Iterator[str]:
        for key, metric in METRICS.items():
            found = counters.get(key)
            if found is None:
                continue
            for label, total in found.items() if metric.label else [("", found)]:
                value = total
                if metric.kind == "counter":  # TorchServe adds up what all workers send
                    value = max(total - self._sent.get((key, label), 0), 0)
                    self._sent[key, label] = total
                labels = {"model": self._model} | ({metric.label: str(label)} if metric.label else {})
                dimensions = [Dimension(name, _plain(text)) for name, text in labels.items()]
                yield f"[METRICS]{Metric(metric.name, f'{value:.9f}', metric.unit, dimensions)}\n"


def _plain(label: str) -> str:
    """Without the characters that TorchServe parts its lines by."""
    return re.sub(r"[^A-Za-z0-9_.-]", "_", label)[:120] or "_"

"""More callers than the queue holds. TIERSERVE_SOAK_OVERLOAD_SECONDS sets for how long."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tests.support.server import DIM, SERVERS, RowModel, Serve, rows_of, scores
from tierserve.common.errors import UnavailableError
from tierserve.export import export
from tierserve.serving.servers.config import BATCH_REQUESTS, QUEUE_REQUESTS

pytestmark = pytest.mark.soak

SECONDS = float(os.environ.get("TIERSERVE_SOAK_OVERLOAD_SECONDS", 30))
WORKERS = 2
CALLERS = WORKERS * (QUEUE_REQUESTS + BATCH_REQUESTS) + 200  # on Granian, each worker has a queue
IDS = list(range(16))


class SlowModel(RowModel):
    """Gives its rows, after enough arithmetic that the workers, and not the callers, are what runs out."""

    def __init__(self):
        super().__init__()
        self.register_buffer("identity", torch.eye(32 * DIM))

    def forward(self, user, gain):
        rows = super().forward(user, gain).repeat(1, 32)
        for _ in range(20):
            rows = rows @ self.identity
        return rows[:, :DIM]


def timed(client):
    """Whether one request was answered, and how soon it was answered or refused."""
    start_s = time.monotonic()
    try:
        assert scores(client, IDS) == IDS
    except UnavailableError as error:
        assert "answered 503" in str(error) or "is overloaded" in str(error)
        return False, time.monotonic() - start_s
    return True, time.monotonic() - start_s


def call_until(client, end_s):
    calls = []
    while time.monotonic() < end_s:
        calls.append(timed(client))
        time.sleep(0 if calls[-1][0] else 1)
    return calls


@pytest.mark.parametrize("kind", SERVERS)
def test_overload_gets_quick_refusals_and_recovers(tmp_path, capsys, kind):
    export(SlowModel(), (torch.tensor([1, 2, 3]), torch.ones(3)), tmp_path / "slow", format="torch")
    with (
        Serve(tmp_path / "slow", "--workers", WORKERS, server=kind) as server,
        server.ready().client(retries=0) as client,
    ):
        workers, before = server.workers(), [timed(client) for _ in range(50)]
        end_s = time.monotonic() + SECONDS
        with ThreadPoolExecutor(CALLERS) as pool:
            callers = [pool.submit(call_until, client, end_s) for _ in range(CALLERS)]
            writes = 0
            while time.monotonic() < end_s:  # they have a queue of their own, so none is refused
                writes = client.write("users", [99], rows_of([writes]))
                time.sleep(0.1)
        drained_s = time.monotonic() - end_s
        after = [timed(client) for _ in range(50)]
        assert server.workers() == workers

    calls = [call for caller in callers for call in caller.result()]
    seconds = {
        "answered before": [s for answered, s in before if answered],
        "answered in overload": [s for answered, s in calls if answered],
        "refused in overload": [s for answered, s in calls if not answered],
        "answered after": [s for answered, s in after if answered],
    }
    assert all(seconds.values())
    medians = {name: np.median(each) for name, each in seconds.items()}
    with capsys.disabled():
        print(f"\n{CALLERS} callers for {SECONDS:g} s, with {writes} writes; drained in {drained_s:.1f} s")
        for name, each in seconds.items():
            p99 = np.percentile(each, 99)
            print(
                f"  {name:<22}{len(each):7,}  median {1e3 * medians[name]:7.1f} ms  p99 {1e3 * p99:7.1f} ms"
            )
    assert medians["refused in overload"] < medians["answered in overload"] / 10
    assert len(seconds["answered after"]) == len(after)
    assert medians["answered after"] < 3 * medians["answered before"]

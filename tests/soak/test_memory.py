"""Memory under mixed reads and writes. TIERSERVE_SOAK_SECONDS sets for how long."""

import os
import re
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

from tests.support.load import Load, export_ledger, updates_of
from tests.support.server import Serve

pytestmark = pytest.mark.soak

SECONDS = float(os.environ.get("TIERSERVE_SOAK_SECONDS", 600))
SAMPLES = 300
# The first third is warm-up. From the second to the last, a peak may rise by no more than this.
SLACK_SHARE, SLACK_MB = 0.03, 16
SLACK_DISK_MB = 128  # the log comes and goes in segments of 64 MB


def own_mb(process):
    """Without mapped files, which are page cache that the kernel shares and takes back."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"RssAnon:\s+(\d+)", status)[1]) / 1024


def mapped_mb(process):
    """A file that stays mapped after compaction has removed it would show here."""
    return sum(each.rss for each in process.memory_maps() if "/updates/" in each.path) / 2**20


def disk_mb(folder):
    done = subprocess.run(["du", "-sm", folder], capture_output=True, text=True)  # files vanish as it counts
    return int(done.stdout.split()[0])


def test_memory_and_disk_are_flat_under_mixed_reads_and_writes(tmp_path, capsys):
    folder = export_ledger(tmp_path / "ledger")
    samples, snapshots = [], set()
    with (
        Serve(folder, "--workers", 2, "--rollback-window", "64MB") as server,
        server.ready().client(retries=0) as client,
    ):
        workers = dict(
            zip(("worker 1", "worker 2", "writer"), server.workers() + server.workers("write"), strict=True)
        )
        processes = {"command": server.process, "JVM": server.main(), **workers}
        with Load(client) as load:
            start_s = time.monotonic()
            for number in range(1, SAMPLES + 1):
                load.until(
                    lambda due_s=start_s + SECONDS * number / SAMPLES: time.monotonic() > due_s, SECONDS
                )
                samples.append(
                    {name: own_mb(process) for name, process in processes.items()}
                    | {f"{name}, mapped": mapped_mb(process) for name, process in workers.items()}
                    | {"state on disk": disk_mb(folder / "state")}
                )
                snapshots.add(updates_of(folder).snapshots()[-1].version)
        load.check_history(client)

    peaks = {name: np.reshape([each[name] for each in samples], (3, -1)).max(axis=1) for name in samples[0]}
    with capsys.disabled():
        print(f"\n{SECONDS:g} s: {len(load.sights):,} predictions, {len(load.writes):,} writes, ", end="")
        print(f"{len(snapshots) - 1} compactions. Peak MB in each third:")
        for name, thirds in peaks.items():
            print(f"  {name:<18}" + "".join(f"{peak:8.0f}" for peak in thirds))
    for name, (_, second, last) in peaks.items():
        slack_mb = SLACK_SHARE * second + SLACK_MB if name in processes else SLACK_DISK_MB
        assert last <= second + slack_mb, name

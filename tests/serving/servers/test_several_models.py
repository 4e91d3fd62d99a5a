"""One export served twice by one command, as a model and its canary, with the log in JSON."""

import json
import re

import pytest

from tests.support.server import Serve, call, kill, row_folder, rows_of, scores, until
from tierserve.common.errors import AuthError, LimitError
from tierserve.serving import Client
from tierserve.serving.http.keys import write_key


@pytest.mark.parametrize("kind", [pytest.param("torchserve", marks=pytest.mark.slow), "granian"])
def test_each_model_has_its_own_rows_keys_metrics_and_events(tmp_path, kind):
    folder, states = row_folder(tmp_path), tmp_path / "states"
    options = [folder, "--name", "live,canary", "--workers", 1, "--log-format", "json"]
    options += ["--request-memory", "1MB"]
    with Serve(folder, *options, "--metrics-host", "127.0.0.2", state=states, server=kind) as server:
        server.ready()
        assert re.findall(r"Ready: (\w+)", server.output) == ["live", "canary"]
        assert server.metrics_url.startswith("http://127.0.0.2:")
        with (
            server.client() as live,
            Client(server.url, "canary", write_key(states / "canary")) as canary,
            Client(server.url, "canary", write_key(states / "live")) as mistaken,
        ):
            live.write("users", [1], rows_of([500]))
            canary.write("users", [2, 3], rows_of([600, 700]))
            with pytest.raises(AuthError):
                mistaken.write("users", [1], rows_of([0]))
            assert (scores(live, [1, 2]), scores(canary, [1, 2])) == ([500, 2], [1, 600])
            with pytest.raises(LimitError, match="--request-memory"):
                scores(canary, range(50_000))
            canary.rollback(0)
            assert (scores(live, [1, 2]), scores(canary, [1, 2])) == ([500, 2], [1, 2])

        written = {
            "tierserve_rows_written_total live-write": 1,
            "tierserve_rows_written_total canary-write": 2,
        }
        until(lambda: written.items() <= server.metrics().items(), timeout_s=30)
        assert call(server.metrics_url.replace("/metrics", "/other"))[0] == 404
        kill(server.workers("write")[:1])
        until(lambda: '"restart"' in server.output, timeout_s=30)
        logged = [json.loads(line) for line in server.output.splitlines() if line.startswith("{")]

    rollback, restart = logged
    assert rollback.items() >= {"level": "info", "event": "rollback", "model": "canary", "to": 0}.items()
    assert restart.keys() == {"time", "level", "event", "message"}

"""A start on a full disk gives predictions, and writes get 503 until there is room."""

import gc

import psutil
import pytest

from tests.support.server import SERVERS, Serve, call, inputs, row_folder, rows_of, scores, until
from tests.support.shop import post
from tests.support.small_disk import small_disk
from tierserve.common.errors import UnavailableError
from tierserve.serving import Predictor
from tierserve.serving.http.endpoints import WriteEndpoint
from tierserve.serving.http.keys import write_key
from tierserve.serving.settings import Settings

WRITE = {"upsert": {"table": "users", "ids": [2], "values": rows_of([-2]).tolist()}}


@pytest.fixture
def disk(tmp_path):
    with small_disk(tmp_path / "disk") as disk:
        yield disk


@pytest.fixture
def folder(tmp_path):
    return row_folder(tmp_path)


def used_state(folder, disk):
    state = disk.path / "state"
    with Predictor(folder, state) as model:
        model.write("users", [1], rows_of([-1]))
    write_key(state)
    return state


@pytest.mark.parametrize("files_too", [False, True])
@pytest.mark.parametrize("head", ["kept", "lost"])
def test_a_predictor_restarts(folder, disk, head, files_too):
    state = used_state(folder, disk)
    if head == "lost":
        (state / "head").unlink()
    disk.fill(files_too)
    with Predictor(folder, state) as model:
        descriptors = []
        for _ in range(4):
            with pytest.raises(UnavailableError, match="No space left"):
                model.write("users", [2], rows_of([-2]))
            assert scores(model, [1, 2]) == [-1, 2]
            gc.collect()
            descriptors.append(psutil.Process().num_fds())
        assert descriptors[-1] < descriptors[0] + 3
        disk.make_room()
        assert model.write("users", [2], rows_of([-2])) == 2
        assert scores(model, [1, 2]) == [-1, -2]


@pytest.mark.parametrize("files_too", [False, True])
def test_a_first_start_makes_its_key_once_there_is_room(folder, disk, files_too):
    state = disk.path / "state"
    disk.fill(files_too)
    endpoint = WriteEndpoint(Settings(str(folder), str(state)))
    status, body = post(endpoint, WRITE, x_write_key="any")
    assert status == 503 and "No space left" in body["error"]
    disk.make_room()
    assert post(endpoint, WRITE)[0] == 401
    assert post(endpoint, WRITE, x_write_key=write_key(state)) == (200, {"version": 1})
    endpoint.close()


@pytest.mark.slow
@pytest.mark.parametrize("kind", SERVERS)
def test_a_server_restarts(folder, disk, monkeypatch, kind):
    state = used_state(folder, disk)
    disk.fill(files_too=True)
    monkeypatch.setenv("TMPDIR", str(disk.path))
    with Serve(folder, "--workers", 1, state=state, server=kind) as server:
        server.ready()
        key = {"X-Write-Key": server.write_key}
        status, body = call(server.predict_url, {"inputs": inputs([1])})
        assert (status, body["outputs"]["output"][0][0]) == (200, -1)
        status, body = call(f"{server.predict_url}-write", WRITE, key)
        assert status == 503 and "No space left" in body["error"]
        until(lambda: "writes are refused" in server.output)
        assert "Traceback" not in server.output
        disk.make_room()
        assert call(f"{server.predict_url}-write", WRITE, key) == (200, {"version": 2})
        with server.client() as client:
            assert scores(client, [1, 2]) == [-1, -2]

"""Client, NVIDIA's client and the commands, against one real TorchServe."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torchrec import KeyedJaggedTensor
from tritonclient.http import InferenceServerClient, InferInput, InferRequestedOutput
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.support.server import Serve, call
from tests.support.shop import INPUTS, WEIGHTS, arguments, expected, random_inputs, shop_folder, tierserve
from tierserve.common.errors import AuthError, ConflictError, LimitError, RequestError
from tierserve.serving import Client, Predictor, TierserveError


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Serve(shop_folder(tmp_path_factory.mktemp("client")), "--workers", 1) as server:
        yield server.ready()


@pytest.fixture
def client(server):
    """Its writes are undone afterwards."""
    with server.client() as client:
        version = client.describe()["version"]
        yield client
        if client.describe()["version"] != version:
            client.rollback(version)


@pytest.fixture
def triton(server):
    with InferenceServerClient(server.url.removeprefix("http://")) as triton:
        yield triton


def triton_inputs(arrays, binary=True):
    return [
        InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array, binary
        )
        for name, array in arrays.items()
    ]


def outcome(model, *query):
    try:
        return {name: (array.dtype, array.tolist()) for name, array in model.predict(*query).outputs.items()}
    except TierserveError as error:
        return type(error)


def test_threads_each_get_their_own_answers(client):
    def check(seed):
        rng = np.random.default_rng(seed)
        inputs = random_inputs(rng, rng.choice([1, 2, 40, 700]))
        rows = client.predict(inputs).outputs["rows"]
        assert rows.tolist() == expected(inputs) and rows.flags.writeable

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check, range(80)))
    assert client.predict(arguments()).outputs["rows"].tolist() == expected()


def test_client_and_predictor_agree_on_every_form(server, client):
    rng = np.random.default_rng(0)
    good = random_inputs(rng, 300)
    bags, once = good["item"], {"dense": torch.ones(2), "user": 7, "tags": {"values": [1], "weights": [2]}}
    fine = [
        {"item": [bag or None for bag in bags]},
        {"item": [list(map(str, bag)) for bag in bags]},
        {"item": [np.array(bag, int) for bag in bags]},
        {"user": np.ones(300, ">i4")},
        {"user": [7.0] * 300},
        {"user": tuple(np.arange(300) % 200)},
        {"user": torch.ones(300, 2, dtype=torch.int32).t().contiguous().t()},
        {"dense": torch.ones(300, 2, dtype=torch.bfloat16, requires_grad=True)},
        {"tags": bags, "tags.weights": [[0.5] * len(bag) for bag in bags]},
        {"unused": "text"},
    ]
    wrong = [
        {"user": [True] * 300},
        {"user": [7] * 299 + [float("nan")]},
        {"user": [7] * 299 + [2**64]},
        {"user": np.full(300, 7.5)},
        {"user": [object()] * 300},
        {"user": [[[7]]] * 300},
        {"dense": [[1, 2]] * 299 + [[1]]},
        {"tags.values": [1]},
    ]
    with Predictor(server.folder) as local:
        for change in fine + wrong:
            result = outcome(local, good | change)
            assert (result is RequestError) == any(change is one for one in wrong), change.keys()
            assert outcome(client, good | change) == result, change.keys()
        assert outcome(client, {"item": bags}, once) == outcome(local, {"item": bags}, once) != RequestError
        assert client.describe() == local.describe()


def test_writes(client):
    ids, rows = np.array([2**64 - 2, 2**53 + 1], np.uint64), np.arange(8, dtype=np.float32).reshape(2, 4)
    version = client.write("item", ids, rows)
    assert client.read("item", ids.tolist()).tolist() == rows.tolist()
    prediction = client.predict(INPUTS | {"item": [ids[:1], [], ids[1:]]})
    assert prediction.version == version and prediction.outputs["rows"][::2, 6:10].tolist() == rows.tolist()

    packed = KeyedJaggedTensor(
        ["user", "tags"], torch.tensor([5, 6]), torch.tensor(rows).ravel(), torch.ones(2).int()
    )
    assert client.write(packed) == version + 1
    assert [*client.read("user", [5]).tolist(), *client.read("tags", [6]).tolist()] == rows.tolist()

    delete = [{"table": "item", "ids": ids}]
    assert client.apply(delete=delete, id="once") == client.apply(delete=delete, id="once") == version + 2
    with pytest.raises(ConflictError):
        client.apply(delete=delete, export="another")


def test_ten_megabytes_each_way_and_the_limit(client):
    ids = np.arange(700_000) % 200
    client.write("user", ids, np.repeat(ids[:, None], 4, axis=1).astype(np.float32))
    assert np.array_equal(client.read("user", ids)[:, 3], ids)
    with pytest.raises(LimitError):
        client.write("user", np.zeros(3_000_000, int), np.zeros((3_000_000, 4), np.float32))
    assert client.read("user", [9]).tolist() == [[9] * 4]


def test_wrong_key_name_and_content_type(server):
    with pytest.raises(AuthError, match="X-Write-Key"):
        Client(server.url, server.name).read("user", [1])
    with pytest.raises(RequestError, match="model's name"):
        Client(server.url, "other").describe()
    status, answer = call(
        server.predict_url, {"inputs": INPUTS}, {"Content-Type": "application/x-www-form-urlencoded"}
    )
    assert status == 415 and "Content-Type" in answer["error"]


@pytest.mark.parametrize("binary", [True, False])
def test_tritonclient_predicts(triton, binary):
    arrays = {
        "dense": np.array(INPUTS["dense"], np.float32),
        "user": np.array(INPUTS["user"]),
        "item.values": np.array([1, 2, 199], np.int32),
        "item.lengths": np.array([2, 0, 1]),
        **{f"tags.{part}": np.array(value) for part, value in INPUTS["tags"].items()},
    }
    result = triton.infer(
        "shop", triton_inputs(arrays, binary), "", [InferRequestedOutput("rows", binary)], "r7"
    )
    assert result.as_numpy("rows").tolist() == expected() and result.as_numpy("inverse") is None
    assert result.get_response()["id"] == "r7"
    assert triton.infer("shop", triton_inputs(arrays, binary)).as_numpy("inverse").tolist() == [
        2,
        0.5,
        np.inf,
    ]
    with pytest.raises(InferenceServerException, match="'user' is missing"):
        triton.infer("shop", triton_inputs({name: arrays[name] for name in arrays if name != "user"}, binary))


def test_tritonclient_writes_and_reads(server, client, triton):
    ids, rows, key = np.array([3]), np.ones((1, 4), np.float32), {"X-Write-Key": server.write_key}
    inputs = triton_inputs({"upsert.0.ids": ids, "upsert.0.values": rows})
    written = triton.infer("shop-write", inputs, headers=key, parameters={"upsert.0.table": "user"})
    assert written.get_response()["parameters"]["version"] == client.describe()["version"]
    read = triton.infer(
        "shop-write", triton_inputs({"ids": ids}), headers=key, parameters={"op": "read", "table": "user"}
    )
    assert read.as_numpy("values").tolist() == rows.tolist()


def test_write_predict_and_rollback_commands_take_a_url(server, client, tmp_path, capsys):
    version, key = client.describe()["version"], ["--key-file", server.state / "write.key"]
    (tmp_path / "rows.csv").write_text("user,values\n7,1 2 3 4\n")
    (tmp_path / "request.json").write_text(json.dumps({"inputs": INPUTS}))
    command = ["write", server.predict_url, tmp_path / "rows.csv", "--table", "user"]
    status, _, error = tierserve(capsys, *command)
    assert status == 1 and "X-Write-Key" in error and "No row was written" in error
    assert tierserve(capsys, *command, *key)[0] == 0
    _, output, _ = tierserve(capsys, "predict", server.url, tmp_path / "request.json", "--name", "shop")
    assert json.loads(output.splitlines()[0])["rows"][2:6] == [1, 2, 3, 4]
    assert tierserve(capsys, "rollback", server.predict_url, "--to", version, *key)[0] == 0
    assert client.read("user", [7]).tolist() == [WEIGHTS["user"][7].tolist()]


def test_bench_counts_answers_and_failures(server, tmp_path, capsys):
    command = ["bench", server.predict_url, "--rate", 40, "--seconds", 0.5]
    assert "20 answered, 0 failed, 0 unsent" in tierserve(capsys, *command)[1]
    bodies = [{"inputs": INPUTS}, {"inputs": INPUTS | {"user": [1, 2, 999]}}]
    (tmp_path / "mixed.jsonl").write_text("\n".join(map(json.dumps, bodies)))
    report = json.loads(tierserve(capsys, *command, "--file", tmp_path / "mixed.jsonl", "--json")[1])
    assert (report["answered"], report["failed"]) == (10, 10) and "999" in next(iter(report["failures"]))
    assert 0 < report["latency_ms"]["p50"] <= report["latency_ms"]["max"]

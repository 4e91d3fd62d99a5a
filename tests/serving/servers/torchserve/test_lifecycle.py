"""Starting and stopping: what is refused, what survives, and that nothing is left behind."""

import re
import signal
import socket
import subprocess
import time
from pathlib import Path

import psutil
import pytest
import yaml

from tests.support.server import (
    Serve,
    answer,
    call,
    inputs,
    kill,
    row_folder,
    rows_of,
    running,
    scores,
    send,
    until,
)
from tierserve.serving import Client, TierserveError
from tierserve.serving.servers.torchserve.address import Address, read_tls
from tierserve.serving.servers.torchserve.config import working_files
from tierserve.serving.servers.torchserve.server import Server, worker_count
from tierserve.serving.settings import Settings


@pytest.fixture
def folder(tmp_path):
    return row_folder(tmp_path)


def certificate(folder, *kind):
    cert, key = folder / f"{kind[0][:2]}.crt", folder / f"{kind[0][:2]}.key"
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    command = ["openssl", "req", "-x509", "-nodes", *subject, "-out", cert, "-keyout", key, "-newkey", *kind]
    subprocess.run(command, check=True, capture_output=True)
    return cert, key


def contents(folder):
    return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


def arrived(server):
    text = call(server.metrics_url)[1]
    return float(re.search(r'^ts_inference_requests_total\{model_name="rows",.* (\S+)$', text, re.M)[1])


def test_writes_survive_kill_9_and_sigterm_answers_what_has_arrived(folder):
    with Serve(folder, "--workers", 2) as first, first.ready().client() as client:
        version = client.write("users", [7, 70_000], rows_of([500, 600]))
        working_folder = first.jvm().cwd()
        kill([first.jvm(), *first.jvm().children(), first.process])
        until(lambda: not Path(working_folder).exists())

    port = first.url.rpartition(":")[2]
    with Serve(folder, "--workers", 2, "--port", port) as second, second.ready().client() as client:
        assert second.write_key == first.write_key
        assert [scores(client, [7, 70_000]) for _ in range(6)] == [[500, 600]] * 6
        assert client.describe()["version"] == version

        family, workers, working_folder = second.family(), second.workers(), second.jvm().cwd()
        for worker in workers:
            worker.suspend()
        before = arrived(second)
        sent = [send(second.predict_url, {"inputs": inputs([7])}) for _ in range(20)]
        until(lambda: arrived(second) == before + 20)
        second.process.terminate()
        until(lambda: arrived(second) == before + 21)  # the launcher's own request, behind ours
        for worker in workers:
            worker.resume()
        assert [answer(request)[0] for request in sent] == [200] * 20
        assert second.process.wait(60) == 0
        assert not running(family) and not Path(working_folder).exists()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_launcher_stopped_while_it_loads_leaves_nothing(folder, stop):
    with Serve(folder, "--workers", 1) as serve:
        until(lambda: len(serve.family()) == 5)  # itself, its guard, the JVM and two workers
        family, working_folder = serve.family(), serve.jvm().cwd()
        for worker in serve.jvm().children():
            worker.suspend()  # as deaf as one that is busy loading
        serve.process.send_signal(stop)
        until(lambda: not running(family) and not Path(working_folder).exists())
        assert "Traceback" not in serve.output


def test_tls_from_a_folder_that_is_never_written(folder, tmp_path, monkeypatch):
    cert, key = certificate(tmp_path, "rsa:2048")
    key.write_text(cert.read_text() + key.read_text())  # one file for both is common
    monkeypatch.setenv("LOCAL_RANK", "1")  # as under torchrun
    before, children = contents(folder), psutil.Process().children(recursive=True)
    settings = Settings(str(folder), state=str(tmp_path / "state"))
    with Server(settings, name="my.model", port=0, workers=1, tls_cert=cert, tls_key=key) as server:
        family = set(psutil.Process().children(recursive=True)) - set(children)
        with Client(server.url, "my.model", server.write_key, ca_file=cert) as client:
            client.write("users", [7], rows_of([500]))
            assert server.url.startswith("https://") and scores(client, [7, 8]) == [500, 8]
        assert call(server.url.replace("https", "http") + "/ping")[1]["status"].endswith("HTTPS requests")
    assert len(family) == 4 and not running(family)
    assert contents(folder) == before


def test_only_the_pem_blocks_are_taken_whatever_else_their_file_holds(tmp_path):
    cert, key = certificate(tmp_path, "rsa:2048")
    both = b"friendlyName: caf\xe9 \x81\n" + cert.read_bytes() + b"\xff\xfe\n" + key.read_bytes()
    (tmp_path / "both.pem").write_bytes(both.replace(b"\n", b"\r\n"))
    tls = read_tls(tmp_path / "both.pem", tmp_path / "both.pem")
    assert tls == (cert.read_bytes().strip(), key.read_bytes().strip())


def test_a_load_error_is_shown_at_once(folder):
    largest = max((path for path in folder.rglob("*") if path.is_file()), key=lambda p: p.stat().st_size)
    largest.unlink()
    with Serve(folder, "--workers", 1) as serve:
        assert serve.process.wait(120) == 1
        assert largest.name in serve.output and "Traceback" not in serve.output


@pytest.mark.soak
def test_a_model_that_takes_minutes_to_load_becomes_ready(folder):
    with Serve(folder, "--workers", 1) as serve:
        log = folder / "state/server.log"
        until(lambda: log.exists() and "model_name: rows," in log.read_text())
        (worker,) = serve.workers()
        worker.suspend()
        time.sleep(150)  # TorchServe's defaults give up at 120
        assert "Ready" not in serve.output
        worker.resume()
        assert serve.ready().workers() == [worker]


def test_wrong_options_are_refused_before_anything_starts(folder, tmp_path):
    cert, key = certificate(tmp_path, "rsa:2048")
    ec_cert, ec_key = certificate(tmp_path, "ec", "-pkeyopt", "ec_paramgen_curve:P-256")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for options, message in [
            ({"port": taken.getsockname()[1]}, "already in use. Choose another --port"),
            ({"metrics_port": taken.getsockname()[1]}, "another --metrics-port"),
            ({"port": 70_000}, "1 to 65534"),
            ({"workers": 0}, "--workers"),
            ({"name": "a,b=c"}, "--name"),
            ({"host": "::1"}, "IPv4"),
            ({"tls_cert": cert}, "both"),
            ({"tls_cert": cert, "tls_key": ec_key}, "its own PEM key"),
            ({"tls_cert": tmp_path / "none", "tls_key": key}, "No such file"),
            ({"tls_cert": ec_cert, "tls_key": ec_key}, "not an RSA key"),
        ]:
            with pytest.raises(TierserveError, match=message):
                Server(folder, **{"port": 0} | options)
    with pytest.raises(TierserveError, match="nothing"):
        Server(tmp_path / "nothing", port=0)
    with pytest.raises(TierserveError, match="--state"), Server(Settings(str(folder), str(cert)), port=0):
        pass


def test_an_old_java_is_named_with_the_remedy(folder, tmp_path, monkeypatch):
    (tmp_path / "java").write_text("#!/bin/sh\necho 'openjdk version \"1.8.0_392\"' >&2\n")
    (tmp_path / "java").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("JAVA_HOME", raising=False)
    monkeypatch.setattr("sys.prefix", str(tmp_path))
    with pytest.raises(TierserveError, match=r"is Java 8.*apt-get install"), Server(folder, port=0):
        pass


def test_defaults(folder):
    assert Server(folder.rename(folder.with_name("my rows é")), port=0).name == "my_rows__"
    assert worker_count(None, uses_gpu=True) == 1


@pytest.mark.parametrize(("ip", "needed"), [("127.0.0.1", False), ("0.0.0.0", True), ("192.0.2.1", True)])
def test_off_loopback_predictions_need_a_key_and_other_ports_stay_local(folder, ip, needed):
    files = working_files(Server(folder, port=0).config._replace(address=Address(ip, ip, 8080)))
    assert yaml.safe_load(files["store/predict/torchserve.yaml"])["handler"]["require_read_key"] is needed
    properties = dict(line.split("=", 1) for line in files["config.properties"].decode().splitlines())
    assert properties.pop("inference_address") == f"http://{ip}:8080"
    assert all("//127.0.0.1:" in value for key, value in properties.items() if key.endswith("address"))

"""REST on dlrm-26 with one worker, beside TorchRec in a plain handler; and latency under writes.

wrk keeps 32 requests under way, on the same cores as the server.
"""

import contextlib
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks import workload
from benchmarks.measure import report, report_rates
from tierserve.serving import Client
from tierserve.serving.servers.torchserve.address import LOOPBACK, free_address
from tierserve.serving.servers.torchserve.config import command, working_files
from tierserve.serving.servers.torchserve.java import find_java
from tierserve.serving.servers.torchserve.server import Server
from tierserve.serving.settings import Settings
from tierserve.serving.wire.frames import LENGTH_HEADER
from tierserve.serving.wire.packing import pack_predict

Request = tuple[dict[str, str], bytes]
WRITTEN_ROWS_PER_S = 50_000


def as_lists(batch: workload.Batch) -> dict[str, Any]:
    bags = batch[1].values().view(26, -1, 1).tolist()
    return {
        "dense_features": batch[0].double().numpy().round(4).tolist(),
        **dict(zip(workload.NAMES, bags, strict=True)),
    }


def in_json(batch: workload.Batch) -> Request:
    return {"Content-Type": "application/json"}, json.dumps({"inputs": as_lists(batch)}).encode()


def in_binary(batch: workload.Batch) -> Request:
    body, header_length = pack_predict(workload.as_inputs(batch), None, None)
    return {"Content-Type": "application/octet-stream", LENGTH_HEADER: str(header_length)}, bytes(body)


def post(url: str, request: Request) -> Any:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(urllib.request.Request(url, request[1], request[0]), timeout=120) as response:
        return json.load(response)["outputs"]["output"]


def wrk(url: str, requests: list[Request], folder: Path, seconds: int) -> float:
    (folder / "bodies").write_bytes(b"".join(body for _, body in requests))
    lines = [f'file = io.open("{folder / "bodies"}", "rb"); all = {{}}; sent = 0', "function init()"]
    for headers, body in requests:
        fields = ", ".join(f'["{name}"] = "{value}"' for name, value in headers.items())
        lines.append(f'table.insert(all, wrk.format("POST", nil, {{{fields}}}, file:read({len(body)})))')
    lines += ["end", "function request() sent = sent + 1; return all[sent % #all + 1] end"]
    (folder / "load.lua").write_text("\n".join(lines))
    arguments = ["-t1", "-c32", f"-d{seconds}s", "--timeout=30s", "-s", folder / "load.lua", url]
    output = subprocess.check_output(["wrk", *arguments], text=True)
    assert "Non-2xx" not in output and "Socket errors" not in output, output
    time.sleep(1)  # the requests left in the queue still run
    return float(re.search(r"Requests/sec:\s*(\S+)", output)[1])


@contextlib.contextmanager
def peer_server(ours: Server, model: Path, folder: Path, tuned: bool) -> Iterator[str]:
    """TorchServe with our settings, or with its defaults."""
    ports = {"address": free_address(LOOPBACK, 0, ""), "metrics_port": free_address(LOOPBACK, 0, "").port}
    config = ours.config._replace(**ports)
    for name, content in working_files(config).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.replace(b"tierserve.handlers.predict", b"peer_handler"))
    shutil.copy(Path(__file__).with_name("peer_handler.py"), folder / "store" / "predict")
    kept = [
        line for line in (folder / "config.properties").read_text().splitlines() if "load_models" not in line
    ]
    arguments = command(find_java().command, folder)
    if not tuned:
        kept = [line for line in kept if re.search("address|port|model_store|token|_size", line)]
        arguments = [word for word in arguments if not re.match("-XX|-Djava.util|-Dlog4j", word)]
        (folder / "store" / "predict" / "torchserve.yaml").write_text("minWorkers: 1\nmaxWorkers: 1\n")
    (folder / "config.properties").write_text("\n".join([*kept, "load_models=peer=predict"]))
    variables = os.environ | {"PEER_MODEL": str(model), "PEER_TUNED": "1" * tuned}
    jvm = psutil.Popen(
        arguments, cwd=folder, env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    try:
        url = f"http://{LOOPBACK}:{config.address.port}/predictions/peer"
        for _ in range(120):
            with contextlib.suppress(OSError):
                post(url, in_json(workload.batch(1, np.random.default_rng(0))))
                break
            time.sleep(0.5)
        yield url
    finally:
        for process in [*jvm.children(recursive=True), jvm]:
            process.kill()
        jvm.wait()


def throughput(server: Server, tuned: str, default: str, folder: Path) -> None:
    url = f"{server.url}/predictions/{server.name}"
    for size, goal in [(1, 1.5), (256, 2.5)]:
        batches = workload.batches(size)[:1000]
        text, binary = list(map(in_json, batches)), list(map(in_binary, batches))
        np.testing.assert_allclose(post(url, text[0]), post(tuned, text[0]), atol=1e-5)
        loads = {
            "JSON": (url, text),
            "binary": (url, binary),
            "tuned": (tuned, text),
            "default": (default, text),
        }
        rounds = [{name: wrk(*load, folder, 4) for name, load in loads.items()} for _ in range(4)]
        rates = {name: statistics.median(each[name] for each in rounds[1:]) for name in loads}
        for form in ("JSON", "binary"):
            report_rates(f"REST, {form}, batch {size}", rates[form], rates["tuned"], goal)
        print(f"  the peer with TorchServe's defaults: {rates['default']:,.0f}/s")


@contextlib.contextmanager
def writing(server: Server) -> Iterator[None]:
    rng, stop, sent = np.random.default_rng(0), threading.Event(), []
    values, started = rng.random((1000, workload.DIM), np.float32), time.perf_counter()

    def write() -> None:
        with Client(server.url, server.name, server.write_key) as client:
            while not stop.wait(
                max(0, started + 1000 * len(sent) / WRITTEN_ROWS_PER_S - time.perf_counter())
            ):
                sent.append(
                    client.write(f"t{len(sent) % 26}", rng.integers(workload.ROWS, size=1000), values)
                )

    thread = threading.Thread(target=write)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
    assert 1000 * len(sent) > 0.95 * WRITTEN_ROWS_PER_S * (time.perf_counter() - started), (
        "the writes fell behind"
    )


def latency_under_writes(server: Server, folder: Path) -> None:
    """Through `tierserve bench`, at half the rate that it reaches. Each turn with writes has a compaction."""

    def bench(size: int, rate: float, seconds: int) -> Any:
        options = f"--rate {rate} --seconds {seconds} --connections 16 --json --file".split()
        arguments = ["bench", f"{server.url}/predictions/{server.name}", *options, folder / f"{size}.jsonl"]
        return json.loads(subprocess.check_output([sys.executable, "-m", "tierserve.cli", *arguments]))

    for size in (1, 256):
        bodies = [in_json(each)[1] for each in workload.batches(size)[: 10_240 // size]]
        (folder / f"{size}.jsonl").write_bytes(b"\n".join(bodies))
        rate, quiet, busy = bench(size, 50_000, 3)["answered_per_s"] / 2, [], []
        for _ in range(3):
            quiet.append(bench(size, rate, 12)["latency_ms"]["p99"])
            with writing(server):
                busy.append(bench(size, rate, 12)["latency_ms"]["p99"])
            time.sleep(2)
        ours, peer = statistics.median(busy), statistics.median(quiet)
        report(
            f"REST p99 under writes, batch {size}", f"{ours:.1f} ms", f"{peer:.1f} ms", ours / peer, 1.5, True
        )
        print(f"  at {rate:,.0f} requests/s")


def main() -> None:
    if not shutil.which("wrk"):
        raise SystemExit("This benchmark needs wrk. On Debian: apt-get install wrk")
    model = workload.dlrm()
    with workload.scratch() as folder:
        workload.scripted(model).save(folder / "peer.pt")
        settings = Settings(str(workload.exported(model, folder / "ours")), threads=1)
        with Server(settings, port=0, workers=1) as server:
            with (
                peer_server(server, folder / "peer.pt", folder / "tuned", tuned=True) as tuned,
                peer_server(server, folder / "peer.pt", folder / "default", tuned=False) as default,
            ):
                throughput(server, tuned, default, folder)
            latency_under_writes(server, folder)


if __name__ == "__main__":
    main()

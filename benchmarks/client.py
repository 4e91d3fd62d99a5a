"""The CPU time that Client's own HTTP code takes for a small request, beside http.client and urllib3.

The server is a stand-in on loopback that sends a fixed answer, so no model and no packing is timed.
"""

import http.client
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import urllib3

from benchmarks.results import Results, argument_parser
from tierserve.serving.wire.connections import Connections

HOST = "127.0.0.1"
PATH = "/v2/models/movies/infer"
TIMEOUT_S = 60
ROUNDS = 20
CALLS_PER_TURN = 50

# The sizes are about those of one example for dlrm-26, and the answer has TorchServe's headers.
REQUEST_BODY = bytes(1000)
REQUEST_HEADERS = {"Content-Type": "application/octet-stream", "Inference-Header-Content-Length": "480"}
ANSWER_BODY = bytes(150)
ANSWER = (
    b"HTTP/1.1 200 OK\r\n"
    b"Content-Type: application/octet-stream\r\n"
    b"Inference-Header-Content-Length: 144\r\n"
    b"x-request-id: 00000000-0000-0000-0000-000000000000\r\n"
    b"Pragma: no-cache\r\n"
    b"Cache-Control: no-cache; no-store, must-revalidate, private\r\n"
    b"Expires: Thu, 01 Jan 1970 00:00:00 UTC\r\n"
    b"content-length: 150\r\n"
    b"connection: keep-alive\r\n\r\n"
) + ANSWER_BODY


class FixedAnswer(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.wfile.write(ANSWER)


@contextmanager
def stand_in_server() -> Iterator[int]:
    """Serve on a free port, and yield it."""
    with ThreadingHTTPServer((HOST, 0), FixedAnswer) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def cpu_in_turns(contenders: Mapping[str, Callable[[], bytes]]) -> dict[str, float]:
    """Return each contender's median CPU seconds a call. Only this thread counts, and not the server's."""
    turns: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, post in contenders.items():
            assert post() == ANSWER_BODY  # This also connects, and warms up.
            started = time.thread_time()
            for _ in range(CALLS_PER_TURN):
                post()
            turns[name].append((time.thread_time() - started) / CALLS_PER_TURN)
    return {name: statistics.median(times) for name, times in turns.items()}


def main() -> None:
    options = argument_parser(__doc__).parse_args()
    header_lines = "".join(f"{name}: {value}\r\n" for name, value in REQUEST_HEADERS.items())
    with (
        stand_in_server() as port,
        closing(Connections(f"http://{HOST}:{port}", ca_file=None)) as ours,
        closing(http.client.HTTPConnection(HOST, port, timeout=TIMEOUT_S)) as standard,
        urllib3.HTTPConnectionPool(HOST, port, timeout=TIMEOUT_S, retries=False) as pool,
    ):

        def post_by_ours() -> bytes:
            return ours.post(PATH, header_lines, REQUEST_BODY, time.monotonic() + TIMEOUT_S).body

        def post_by_http_client() -> bytes:
            standard.request("POST", PATH, REQUEST_BODY, REQUEST_HEADERS)
            return standard.getresponse().read()

        def post_by_urllib3() -> bytes:
            return pool.urlopen("POST", PATH, REQUEST_BODY, REQUEST_HEADERS).data

        cpu_s = cpu_in_turns(
            {"ours": post_by_ours, "http.client": post_by_http_client, "urllib3": post_by_urllib3}
        )
    results = Results()
    for peer in ("http.client", "urllib3"):
        results.compare_times("client", f"Client's CPU time, beside {peer}", cpu_s["ours"], cpu_s[peer])
    results.save(options.save)


if __name__ == "__main__":
    main()

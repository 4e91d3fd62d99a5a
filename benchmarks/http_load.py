"""Sends HTTP requests: one at a time, or as fast as a server answers them, through wrk."""

import re
import subprocess
import time
import urllib.request
from pathlib import Path
from typing import NamedTuple

CONNECTIONS = 32

_SUMMARY = re.compile(
    r" 50% +(?P<median>[\d.]+)(?P<unit>us|ms|s)\b.* (?P<answered>\d+) requests in (?P<seconds>[\d.]+)s",
    re.DOTALL,
)
_SECONDS = {"us": 1e-6, "ms": 1e-3, "s": 1}

# wrk's script: it reads each body from one file, and sends the requests round and round.
_SCRIPT = """
file = io.open("{bodies}", "rb")
requests = {{}}
sent = 0

function add(headers, length)
  table.insert(requests, wrk.format("POST", nil, headers, file:read(length)))
end

function init()
{additions}
end

function request()
  sent = sent + 1
  return requests[sent % #requests + 1]
end
"""


class Post(NamedTuple):
    headers: dict[str, str]
    body: bytes


def send(url: str, post: Post) -> bytes:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(urllib.request.Request(url, post.body, post.headers), timeout=120) as response:
        return response.read()


def wait_until_ready(url: str, post: Post, timeout_s: float = 120) -> None:
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            send(url, post)
            return
        except OSError:
            if time.monotonic() > deadline:
                raise
        time.sleep(0.5)


def requests_per_second(url: str, posts: list[Post], folder: Path, seconds: int) -> float:
    """Return how many requests a second the server answers. wrk's files go into `folder`."""
    summary = _run_wrk(url, posts, folder, seconds, CONNECTIONS)

    # wrk ends with a request under way on each connection. Leaving those out would wrong a server that
    # answers in large batches. They still run, and one more request is answered after them.
    started = time.perf_counter()
    send(url, posts[0])
    drain_s = time.perf_counter() - started
    answered = int(summary["answered"]) + CONNECTIONS + 1
    return answered / (float(summary["seconds"]) + drain_s)


def lone_request_s(url: str, posts: list[Post], folder: Path, seconds: int) -> float:
    """Return the median time of a request, when each is sent once the one before is answered."""
    summary = _run_wrk(url, posts, folder, seconds, connections=1)
    return float(summary["median"]) * _SECONDS[summary["unit"]]


def _run_wrk(url: str, posts: list[Post], folder: Path, seconds: int, connections: int) -> re.Match[str]:
    script = _write_script(posts, folder)
    arguments = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=30s", "--latency"]
    output = subprocess.check_output([*arguments, "-s", str(script), url], text=True)
    summary = _SUMMARY.search(output)
    if summary is None or "Non-2xx" in output or "Socket errors" in output:
        raise SystemExit(f"Some requests failed:\n{output}")
    return summary


def _write_script(posts: list[Post], folder: Path) -> Path:
    bodies = folder / "bodies"
    bodies.write_bytes(b"".join(post.body for post in posts))
    additions = []
    for post in posts:
        headers = ", ".join(f'["{name}"] = "{value}"' for name, value in post.headers.items())
        additions.append(f"  add({{{headers}}}, {len(post.body)})")
    script = folder / "load.lua"
    script.write_text(_SCRIPT.format(bodies=bodies, additions="\n".join(additions)))
    return script

"""tierserve serve: serve a model folder through TorchServe."""

import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from tierserve.cli.interrupts import raise_on_stop_signals
from tierserve.common.sizes import parse_size

if TYPE_CHECKING:
    from tierserve.serving.servers.torchserve.server import Server


def serve(
    folder: Annotated[Path, Argument(metavar="DIR", help="A model folder.")],
    port: Annotated[int, Option(help="0 picks a free port.")] = 8080,
    workers: Annotated[
        int | None, Option(help="Processes that predict. Default: one a core, up to 8; one for a GPU plan.")
    ] = None,
    name: Annotated[str | None, Option(help="The model's name in URLs. Default: the folder's.")] = None,
    state: Annotated[
        Path | None, Option(help="Where the update log, keys and server log lie. Default: DIR/state.")
    ] = None,
    host: Annotated[str, Option(help="Off loopback, predictions need a key too.")] = "127.0.0.1",
    tls_cert: Annotated[Path | None, Option(help="A PEM certificate chain, to serve HTTPS.")] = None,
    tls_key: Annotated[Path | None, Option(help="The certificate's PEM RSA key.")] = None,
    metrics_port: Annotated[int, Option(help="Prometheus metrics, on loopback. 0 picks a free port.")] = 0,
    cache: Annotated[
        str | None, Option(metavar="SIZE", help="Each worker's SSD row cache, as 256MB. Default: the plan's.")
    ] = None,
    rollback_window: Annotated[
        str, Option(metavar="SIZE", help="How much of the latest update log can be rolled back.")
    ] = "256MB",
    require_gpu: Annotated[
        bool, Option("--require-gpu", help="Fail rather than run a GPU plan on the CPU.")
    ] = False,
    updates: Annotated[
        str | None,
        Option(
            metavar="nats://HOST:PORT",
            envvar="TIERSERVE_UPDATES",
            help="Be a replica of this broker's writes.",
        ),
    ] = None,
    ray: Annotated[
        str | None, Option(metavar="HOST:PORT", help="The head of the Ray cluster that holds remote shards.")
    ] = None,
) -> None:
    """Serve a model folder through TorchServe, until Ctrl-C."""
    from tierserve.serving.servers.torchserve.server import Server
    from tierserve.serving.settings import Settings

    settings = Settings(
        str(folder),
        state=None if state is None else str(state),
        cache_bytes=None if cache is None else parse_size(cache),
        require_gpu=require_gpu,
        ray=ray,
        rollback_bytes=parse_size(rollback_window),
        updates=updates,
    )
    server = Server(settings, name, host, port, workers, tls_cert, tls_key, metrics_port)
    raise_on_stop_signals()
    print(f"Loading {server.name} ...", flush=True)
    with suppress(KeyboardInterrupt), server:
        print(_summary(server), flush=True)
        server.wait()


def _summary(server: "Server") -> str:
    address = server.config.address
    url = f"{server.url}/predictions/{server.name}"
    read_key_hint = ""
    if not address.is_loopback:
        read_key_hint = f"  (X-Read-Key: {_key_source(server, 'read')})"
    lines = [
        f"Ready: {server.name} answers on {server.url}, with {server.workers} worker(s). Ctrl-C stops it.",
        f"  predict  {url}{read_key_hint}",
        f"  write    {url}-write  (X-Write-Key: {_key_source(server, 'write')})",
        f"  metrics  {server.metrics_url}",
        f"  log      {server.log_path}",
    ]
    if not address.is_loopback and not server.config.tls:
        lines.append(f"It listens on {address.ip} without TLS, so keys travel in the clear. See --tls-cert.")
    return "\n".join(lines)


def _key_source(server: "Server", kind: Literal["read", "write"]) -> str:
    """Say where the user finds a key, without printing the key."""
    from tierserve.serving.http.keys import AccessKeys

    keys = AccessKeys(server.settings.state_path, kind)
    if os.environ.get(keys.variable, "").strip():
        return f"${keys.variable}"
    return f"in {keys.path}"

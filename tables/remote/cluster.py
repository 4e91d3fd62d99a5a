"""Joining a Ray cluster, and finding a shard's actor in it."""

import logging
import os
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tierserve.common.errors import RequestError, UnavailableError, shown
from tierserve.tables.remote.holder import Holder

try:
    import ray
except ImportError:
    raise UnavailableError("Remote shards need Ray. Run `pip install 'tierserve[ray]'`.") from None

NAMESPACE = "tierserve"
RELEASE = version("tierserve")
_joining = threading.Lock()


class Actor(Holder):
    def __init__(self, name: str) -> None:
        super().__init__(Path(os.environ.get("TIERSERVE_SHARDS") or "~/.tierserve/shards", name).expanduser())

    def release(self) -> str:
        return version("tierserve")


def join(address: str) -> None:
    """A process can be in one cluster only. If it is in one already, that one is used."""
    if not (parts := re.fullmatch(r"\[?([\w.:-]+?)\]?:(\d{1,5})", address)) or int(parts[2]) > 65535:
        raise RequestError(f"{shown(address)} is not the address of a Ray head. Write it like 10.0.0.1:6379.")
    with _joining, ThreadPoolExecutor(1) as thread:  # on the main thread, Ray would take over SIGTERM
        if ray.is_initialized():
            return
        try:
            socket.create_connection((parts[1], int(parts[2])), 5).close()  # Ray would try for minutes
            thread.submit(ray.init, address, log_to_driver=False, logging_level=logging.ERROR).result()
        except Exception as error:  # Ray's errors have no common base
            raise UnavailableError(
                f"Can't join the Ray cluster at {address}: {cause(error)}. Check the address, and that "
                "`ray start` has been run on this host too."
            ) from error


def check_joined() -> None:
    """Outside a cluster, any call to Ray would start a new one."""
    if not ray.is_initialized():
        raise UnavailableError("this process has left the Ray cluster")


def actor_on(host: str) -> Any:
    """The one actor of a host such as 'remote:a'. All callers share it, and it outlives them."""
    check_joined()
    if host not in ray.cluster_resources():
        raise UnavailableError(f"no Ray node was started with --resources '{{\"{host}\": 1}}'")
    remote: Any = ray.remote  # its annotations lack concurrency_groups
    kind = remote(concurrency_groups={"files": 1}, max_restarts=-1, num_cpus=0, resources={host: 1})(Actor)
    named = kind.options(name=host, namespace=NAMESPACE, lifetime="detached", get_if_exists=True)
    return named.remote(host.partition(":")[2])


def cause(error: BaseException) -> str:
    """In one line, without the traceback that Ray wraps an actor's error in."""
    error = getattr(error, "cause", None) or error
    if isinstance(error, ray.exceptions.GetTimeoutError):
        return "it didn't answer in time"
    if isinstance(error, ray.exceptions.RayActorError):
        return "its actor has died, or can't be reached"
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300].rstrip(".")

"""A real Ray cluster of two nodes, in a network namespace that has only loopback.

Ray asks cloud metadata services where it runs, even with usage reports off, and connects a UDP socket
to a public address to learn its own. A setting below avoids the first, and the namespace stops both.
`python -m tests.support.ray_cluster COMMAND...` is what runs in that namespace.
"""

import contextlib
import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

ANYWHERE = "TIERSERVE_RAY_WITHOUT_NAMESPACE"  # set it to run where no namespace can be made
NO_NAMESPACE = f"`unshare` can't make a network namespace here. Set {ANYWHERE}=1 to run Ray without one."
ROOT = Path(__file__).parents[2]
HEAD_IP = "127.0.0.2"  # Ray would replace 127.0.0.1 by an outside address
# With process ids of its own too, so that nothing outlives the command.
_UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def isolating():
    """What to put before a command that uses Ray; None if it must not run here."""
    with contextlib.suppress(FileNotFoundError):
        prefix = [*_UNSHARE, sys.executable, "-m", "tests.support.ray_cluster"]
        if subprocess.run([*prefix, "true"], cwd=ROOT, capture_output=True).returncode == 0:
            return prefix
    return [] if os.environ.get(ANYWHERE) else None


def may_start():
    up = {name for name, status in psutil.net_if_stats().items() if status.isup}
    return up == {"lo"} or bool(os.environ.get(ANYWHERE))


class Cluster:
    """The head has the resource remote:a, and the other node remote:b. Each has its own folder."""

    def __enter__(self):
        assert may_start(), "Ray runs only where there is nothing but loopback"
        self._keeper = tempfile.TemporaryDirectory(prefix="ray")  # a socket's path must be short
        self._home, self._nodes = Path(self._keeper.name), []
        (self._home / "ray_bootstrap_config.yaml").write_text("{}")  # with it, no metadata service is asked
        os.environ.update(
            RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_AUTO_CONNECT="0", RAY_TMPDIR=str(self._home)
        )
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=os.urandom(32).hex())
        with socket.create_server((HEAD_IP, 0)) as probe:
            port = probe.getsockname()[1]
        self.address = f"{HEAD_IP}:{port}"
        try:
            head = ["--head", f"--port={port}", "--include-dashboard=false", "--disable-usage-stats"]
            self._start("a", HEAD_IP, head)
            self._start("b", "127.0.0.3", [f"--address={self.address}"])
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        if ray := sys.modules.get("ray"):
            ray.shutdown()
        for process in [p for node in self._nodes for p in (*node.children(recursive=True), node)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._keeper.cleanup()

    def folder(self, name):
        return self._home / f"node-{name}" / name

    def actor(self, name):
        """The process of a node's actor."""
        family = self._nodes["ab".index(name)].children(recursive=True)
        return next(p for p in family if "".join(p.cmdline()).startswith("ray::Actor"))

    def _start(self, name, ip, options):
        command = [
            *(Path(sys.executable).with_name("ray"), "start", "--block", *options),
            *(f"--node-ip-address={ip}", "--num-cpus=0", "--num-gpus=0", "--object-store-memory=200000000"),
            f"--resources={json.dumps({f'remote:{name}': 1})}",
        ]
        environment = os.environ | {
            "HOME": str(self._home),
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),  # kernels
            "TIERSERVE_SHARDS": str(self.folder(name).parent),
            "PYTHONUNBUFFERED": "1",
        }
        node = psutil.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        self._nodes.append(node)
        said = []
        for line in node.stdout:
            said.append(line)
            if "--block" in line:
                return
        self._nodes.remove(node)
        raise RuntimeError("".join(said))


if __name__ == "__main__":
    with socket.socket() as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    sys.exit(subprocess.call(sys.argv[1:]))

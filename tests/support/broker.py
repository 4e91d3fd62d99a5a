"""A real nats-server on loopback, and an operator's hand on it."""

import asyncio
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.server import until

nats = pytest.importorskip("nats")
PASSWORD = "s3cret-word"
_PLACES = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", ""), "/usr/sbin"])


class Broker:
    """Its messages hold 4 KB, so that small writes already go in chunks."""

    def __init__(self, folder, max_payload=4096, authorization=f'user: ops, password: "{PASSWORD}"'):
        self._command = shutil.which("nats-server", path=_PLACES) or pytest.skip("run `make nats` first")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"nats://ops:{PASSWORD}@127.0.0.1:{self.port}"
        self.store, self._config = folder / "jetstream", folder / "nats.conf"
        self._config.write_text(
            f'listen: "127.0.0.1:{self.port}"\nmax_payload: {max_payload}\n'
            f'jetstream {{ store_dir: "{folder}" }}\n'
            f"authorization {{ {authorization} }}\n"
        )
        self._log = folder / "nats.log"

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    def start(self):
        with self._log.open("w") as log:
            self.process = subprocess.Popen([self._command, "-c", self._config], stderr=log)
        until(lambda: "Server is ready" in self._log.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None, self._log.read_text()
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def call(self, method, *arguments, **options):
        """One call of nats-py's JetStream API."""

        async def run():
            client = await nats.connect(self.url, allow_reconnect=False)
            try:
                return await getattr(client.jetstream(), method)(*arguments, **options)
            finally:
                await client.close()

        return asyncio.run(run())

"""Lays out TorchServe's working folder, and gives the command that starts its JVM there."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import msgspec

from tierserve.common.errors import UnavailableError
from tierserve.serving.messages import MAX_BODY_BYTES
from tierserve.serving.servers.torchserve.address import LOOPBACK, Address, Tls
from tierserve.serving.servers.torchserve.archive import WRITE_SUFFIX, model_files
from tierserve.serving.servers.torchserve.metrics import metrics_yaml
from tierserve.serving.settings import Settings

WORKER_EXIT = "Stopped Scanner"  # how TorchServe's line begins when a worker's output ends

# By default every request is logged several times over. MODEL_LOG is the workers' own output.
_LOG4J = f"""<Configuration>
  <Appenders>
    <Console name="out"><PatternLayout pattern="%m%n" charset="UTF-8"/></Console>
  </Appenders>
  <Loggers>
    <Logger name="MODEL_LOG" level="info"/>
    <Logger name="org.pytorch.serve.wlm.WorkerLifeCycle" level="info">
      <RegexFilter regex="{WORKER_EXIT} .*-stderr" onMatch="ACCEPT" onMismatch="DENY"/>
    </Logger>
    <Root level="warn"><AppenderRef ref="out"/></Root>
  </Loggers>
</Configuration>
"""


class Config(NamedTuple):
    settings: Settings
    name: str
    workers: int
    address: Address
    metrics_port: int
    tls: Tls | None

    @property
    def scheme(self) -> str:
        return "https" if self.tls else "http"


def cores() -> int:
    return len(os.sched_getaffinity(0))


def working_files(config: Config) -> dict[str, bytes]:
    """By relative path. The models here only point to the model folder, which may be read-only."""
    files = {
        "config.properties": "".join(f"{k}={v}\n" for k, v in _properties(config).items()).encode(),
        "log4j2.xml": _LOG4J.encode(),
        "metrics.yaml": metrics_yaml(),
    }
    if config.tls:
        files |= {"cert.pem": config.tls.certificates.encode(), "key.pem": config.tls.key.encode()}
    options = msgspec.to_builtins(config.settings) | {
        "require_read_key": not config.address.is_loopback,
        "max_response_bytes": MAX_BODY_BYTES,
    }
    for handler, workers in (("predict", config.workers), ("write", 1)):
        for path, content in model_files(handler, workers, options).items():
            files[f"store/{handler}/{path}"] = content
    return files


def _properties(config: Config) -> dict[str, object]:
    tls = {"certificate_file": "cert.pem", "private_key_file": "key.pem"} if config.tls else {}
    return {
        "inference_address": f"{config.scheme}://{config.address.ip}:{config.address.port}",
        "metrics_address": f"http://{LOOPBACK}:{config.metrics_port}",
        # These three can't be turned off. On port 0 they never collide with another server's.
        "management_address": f"http://{LOOPBACK}:0",
        "grpc_inference_port": 0,
        "grpc_management_port": 0,
        "model_store": "store",
        "load_models": f"{config.name}=predict,{config.name}{WRITE_SUFFIX}=write",
        "enable_model_api": "false",  # it would run any code that a local user registers
        "disable_token_authorization": "true",  # the handlers check keys that outlive a restart
        # Above our own limit, so that a handler can name it. Too large a response kills its worker.
        "max_request_size": 2 * MAX_BODY_BYTES,
        "max_response_size": 2 * MAX_BODY_BYTES,
        "number_of_gpu": 0,
        "number_of_netty_threads": max(1, cores() // 2),
        "netty_client_threads": config.workers + 1,
        "disable_system_metrics": "true",
        "metrics_mode": "prometheus",
        "metrics_config": "metrics.yaml",
        **tls,
    }


def command(java: str, folder: Path) -> list[str]:
    """The JVM itself: the `torchserve` command would leave it running when killed."""
    spec = find_spec("ts")
    if spec is None or spec.origin is None:
        raise UnavailableError("TorchServe is not installed. Run: pip install torchserve==0.12.0")
    package = Path(spec.origin).parent
    return [
        java,
        # The JVM only passes bytes along: leave the cores to the workers.
        "-XX:+UseSerialGC",
        "-XX:TieredStopAtLevel=1",
        "-XX:-UsePerfData",
        # Below 2, the JVM starts a thread for every batch.
        f"-Djava.util.concurrent.ForkJoinPool.common.parallelism={max(2, cores() - 1)}",
        f"-Djava.io.tmpdir={folder}",
        f"-Dmodel_server_home={package.parent}",
        "-Dlog4j.configurationFile=log4j2.xml",
        *("-cp", str(package / "frontend" / "model-server.jar"), "org.pytorch.serve.ModelServer"),
        *("--python", sys.executable, "--ts-config", "config.properties", "--no-config-snapshot"),
    ]


def environment(config: Config) -> dict[str, str]:
    # TS_CONFIG_FILE would replace our settings, and a worker with a LOCAL_RANK never answers.
    kept = {k: v for k, v in os.environ.items() if not k.startswith("TS_") and k != "LOCAL_RANK"}
    return kept | {"OMP_NUM_THREADS": str(config.settings.threads)}

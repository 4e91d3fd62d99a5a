"""Lays out TorchServe's working folder, and gives the command that starts its JVM there."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import msgspec

from tierserve.common.errors import UnavailableError
from tierserve.serving.messages import MAX_BODY_BYTES
from tierserve.serving.servers.torchserve import patches
from tierserve.serving.servers.torchserve.address import LOOPBACK, Address, Tls
from tierserve.serving.servers.torchserve.archive import WRITE_SUFFIX, model_files
from tierserve.serving.servers.torchserve.metrics import metrics_yaml
from tierserve.serving.settings import Settings

_GPUS = "CUDA_VISIBLE_DEVICES"

# By default TorchServe logs every request several times over. We keep only its warnings, the workers' own
# output (MODEL_LOG), and the line that tells of a worker's end.
_LOG4J = f"""<Configuration>
  <Appenders>
    <Console name="out"><PatternLayout pattern="%m%n" charset="UTF-8"/></Console>
  </Appenders>
  <Loggers>
    <Logger name="MODEL_LOG" level="info"/>
    <Logger name="{patches.WORKER_EXIT_LOGGER}" level="info">
      <RegexFilter regex="{patches.WORKER_EXIT_PREFIX} .*-stderr" onMatch="ACCEPT" onMismatch="DENY"/>
    </Logger>
    <Root level="warn"><AppenderRef ref="out"/></Root>
  </Loggers>
</Configuration>
"""


class ServerConfig(NamedTuple):
    """A server's options, checked and with their defaults filled in."""

    settings: Settings
    name: str
    workers: int  # that predict; there is one more, which writes
    address: Address
    metrics_port: int
    tls: Tls | None

    @property
    def scheme(self) -> str:
        if self.tls:
            return "https"
        return "http"


def cores() -> int:
    """Returns the number of cores that this process may use."""
    return len(os.sched_getaffinity(0))


def working_files(config: ServerConfig) -> dict[str, bytes]:
    """Returns the files of TorchServe's working folder, by relative path.

    Its model store has two models, one that predicts and one that writes. Both only point to the model
    folder, which may be read-only.
    """
    property_lines = [f"{name}={value}\n" for name, value in _properties(config).items()]
    files = {
        "config.properties": "".join(property_lines).encode(),
        "log4j2.xml": _LOG4J.encode(),
        "metrics.yaml": metrics_yaml(),
    }
    if config.tls:
        files["cert.pem"] = config.tls.certificates
        files["key.pem"] = config.tls.key
    options = msgspec.to_builtins(config.settings)
    options["require_read_key"] = not config.address.is_loopback
    options["max_response_bytes"] = MAX_BODY_BYTES
    workers_by_handler = {"predict": config.workers, "write": 1}
    for handler, workers in workers_by_handler.items():
        for path, content in model_files(handler, workers, options).items():
            files[f"store/{handler}/{path}"] = content
    return files


def _properties(config: ServerConfig) -> dict[str, object]:
    properties: dict[str, object] = {
        "inference_address": f"{config.scheme}://{config.address.ip}:{config.address.port}",
        "metrics_address": f"http://{LOOPBACK}:{config.metrics_port}",
        # These three can't be turned off. On port 0 they never collide with another server's.
        "management_address": f"http://{LOOPBACK}:0",
        "grpc_inference_port": 0,
        "grpc_management_port": 0,
        "model_store": "store",
        "load_models": f"{config.name}=predict,{config.name}{WRITE_SUFFIX}=write",
        "enable_model_api": "false",  # It would run any code that a local user registers.
        "disable_token_authorization": "true",  # The handlers check our keys, which outlive a restart.
        # These lie above our own limit, so that a handler's refusal can name that limit.
        # A response over TorchServe's limit kills its worker.
        "max_request_size": 2 * MAX_BODY_BYTES,
        "max_response_size": 2 * MAX_BODY_BYTES,
        "number_of_gpu": 0,
        "number_of_netty_threads": max(1, cores() // 2),
        "netty_client_threads": config.workers + 1,
        "disable_system_metrics": "true",
        "metrics_mode": "prometheus",
        "metrics_config": "metrics.yaml",
    }
    if config.tls:
        properties["certificate_file"] = "cert.pem"
        properties["private_key_file"] = "key.pem"
    return properties


def command(java: str, folder: Path) -> list[str]:
    """Returns the command that starts TorchServe's JVM in the working folder `folder`.

    We don't use the `torchserve` command, because killing it leaves the JVM running.

    Raises:
        UnavailableError: TorchServe is not installed.
    """
    spec = find_spec("ts")
    if spec is None or spec.origin is None:
        raise UnavailableError(
            f"TorchServe is not installed. Run: pip install torchserve=={patches.CHECKED_VERSION}"
        )
    package = Path(spec.origin).parent
    jvm_options = [
        # The JVM only passes bytes along, so these three leave the cores to the workers.
        "-XX:+UseSerialGC",
        "-XX:TieredStopAtLevel=1",
        "-XX:-UsePerfData",
        # Below 2, the JVM starts a thread for every batch.
        f"-Djava.util.concurrent.ForkJoinPool.common.parallelism={max(2, cores() - 1)}",
        f"-Djava.io.tmpdir={folder}",
        f"-Dmodel_server_home={package.parent}",
        "-Dlog4j.configurationFile=log4j2.xml",
    ]
    program = ["-cp", str(package / patches.SERVER_JAR), patches.SERVER_MAIN_CLASS]
    arguments = ["--python", _worker_program(), "--ts-config", "config.properties", "--no-config-snapshot"]
    return [java, *jvm_options, *program, *arguments]


def _worker_program() -> str:
    if _GPUS in os.environ:
        return str(Path(__file__).with_name("start_worker.sh"))
    return sys.executable


def environment(config: ServerConfig) -> dict[str, str]:
    """Returns the environment variables of the JVM, which its workers inherit."""
    variables = {}
    for name, value in os.environ.items():
        # TS_CONFIG_FILE would replace our settings, and a worker with a LOCAL_RANK never answers.
        if name.startswith("TS_") or name == "LOCAL_RANK":
            continue
        variables[name] = value
    variables["OMP_NUM_THREADS"] = str(config.settings.threads)
    if _GPUS in variables:  # The JVM takes only numbers, and fails on a GPU's or a MIG instance's UUID.
        variables["TIERSERVE_WORKER_GPUS"] = variables.pop(_GPUS)
        variables["TIERSERVE_WORKER_PYTHON"] = sys.executable
    return variables

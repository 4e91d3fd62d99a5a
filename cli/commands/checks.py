"""Checks of this machine and its installed packages, each fault with the command that mends it."""

import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Literal, NamedTuple

from tierserve.common.errors import TierserveError
from tierserve.serving.servers.torchserve.java import find_java
from tierserve.serving.settings import Settings

TORCHSERVE = "0.12.0"
_FBGEMM_BUILDS = ("fbgemm-gpu", "fbgemm-gpu-cpu")
_TORCHREC_NEEDS = "tensordict torchmetrics==1.0.3 tqdm pyre-extensions"


class Finding(NamedTuple):
    level: Literal["ok", "warn", "fault"]  # it serves despite a warning
    text: str
    remedy: str | None = None


def installed_versions() -> dict[str, str]:
    found = {}
    for name in ("torch", "torchrec", "torchserve", "triton", *_FBGEMM_BUILDS):
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return found


def check_java() -> Finding:
    try:
        java = find_java()
    except TierserveError as error:
        text, _, remedy = str(error).partition(" Run: ")
        return Finding("fault", text, remedy)
    return Finding("ok", f"Java {java.version}")


def check_torchserve(versions: Mapping[str, str]) -> Finding:
    found = versions.get("torchserve", "missing")
    if found != TORCHSERVE:
        return Finding("fault", f"TorchServe is {found}", f"pip install torchserve=={TORCHSERVE}")
    return Finding("ok", f"TorchServe {found}")


def check_pairing(versions: Mapping[str, str], cuda_torch: bool) -> Finding:
    """FBGEMM and TorchRec 1.N are built for torch 2.(N+5)."""
    builds = [name for name in _FBGEMM_BUILDS if name in versions]
    names = ", ".join(
        f"{name} {versions[name]}" for name in ("torch", *builds, "torchrec") if name in versions
    )
    if not builds and "torchrec" not in versions:
        return Finding("ok", f"{names}; no TorchRec, which only its own models and the demo need")
    wanted = f"1.{_minor(versions['torch']) - 5}"
    if len(builds) != 1:
        fault = "both FBGEMM builds write the same folder" if builds else "TorchRec needs FBGEMM"
    elif builds == ["fbgemm-gpu"] and not cuda_torch:
        fault = "FBGEMM's CUDA build can't load beside a CPU torch"
    elif any(not versions[n].startswith(f"{wanted}.") for n in (*builds, "torchrec") if n in versions):
        fault = f"this torch needs FBGEMM and TorchRec {wanted}"
    else:
        return Finding("ok", names)
    return Finding("fault", f"{names}: {fault}", install_torchrec(versions, cuda_torch))


def check_torchrec_import(versions: Mapping[str, str], cuda_torch: bool) -> Finding:
    """In a process of its own: a wrong build may crash rather than raise."""
    done = subprocess.run([sys.executable, "-P", "-c", "import torchrec"], capture_output=True, text=True)
    if done.returncode == 0:
        return Finding("ok", "TorchRec imports")
    cause = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
    return Finding("fault", f"TorchRec doesn't import: {cause}", install_torchrec(versions, cuda_torch))


def check_direct_io(path: Path) -> Finding:
    from tierserve.tables.ssd import probe

    if reason := probe(path):
        return Finding(
            "warn",
            f"SSD tables in {path} would be read more slowly: {reason}",
            f"df -T {shlex.quote(str(path))}    (then keep the model folder on a local ext4 or XFS disk)",
        )
    return Finding("ok", f"Direct, asynchronous reads work in {path}")


def check_gpu(versions: Mapping[str, str], cuda_torch: bool, gpus: list[str]) -> Finding:
    if gpus and "triton" not in versions:
        return Finding("warn", f"GPU: {', '.join(gpus)}, but no Triton for its kernels", "pip install triton")
    if gpus:
        return Finding("ok", f"GPU: {', '.join(gpus)}")
    if not shutil.which("nvidia-smi"):
        return Finding("ok", "No GPU: a GPU plan runs on the CPU")
    if cuda_torch:
        return Finding(
            "warn", "NVIDIA's driver is here, but torch sees no GPU", "nvidia-smi; echo $CUDA_VISIBLE_DEVICES"
        )
    return Finding(
        "warn",
        "NVIDIA's driver is here, but torch is a CPU build",
        f"pip uninstall -y torch && pip install torch=={versions['torch'].partition('+')[0]}",
    )


def check_model(folder: Path, state: Path | None) -> list[Finding]:
    from tierserve.serving.folder.checksums import check_folder

    faults = check_folder(Settings(str(folder), None if state is None else str(state)))
    return [Finding("fault", fault) for fault in faults] or [Finding("ok", f"{folder} is sound")]


def _minor(version: str) -> int:
    return int(re.findall(r"\d+", version)[1])


def install_torchrec(versions: Mapping[str, str], cuda_torch: bool) -> str:
    wanted = f"1.{_minor(versions['torch']) - 5}.*"
    build = "fbgemm-gpu" if cuda_torch else "fbgemm-gpu-cpu"
    return (
        f"pip uninstall -y {' '.join(_FBGEMM_BUILDS)} && "
        f"pip install --no-deps '{build}=={wanted}' 'torchrec=={wanted}' && pip install {_TORCHREC_NEEDS}"
    )

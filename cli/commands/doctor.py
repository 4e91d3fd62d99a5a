"""tierserve doctor"""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from tierserve.cli.output.text import printable

if TYPE_CHECKING:
    from tierserve.cli.commands.checks import Finding


def doctor(
    folder: Annotated[Path | None, Argument(metavar="[DIR]", help="A model folder to check too.")] = None,
    state: Annotated[Path | None, Option(help="The folder's state. Default: DIR/state.")] = None,
) -> None:
    """Check this machine, and a model folder, and say how to mend each fault."""
    faults = 0
    for finding in _findings(folder, state):
        faults += finding.level == "fault"
        print(f"{finding.level:<6}{printable(finding.text)}", flush=True)
        if finding.remedy:
            print(f"      Run: {printable(finding.remedy)}", flush=True)
    if faults:
        raise Exit(1)


def _findings(folder: Path | None, state: Path | None) -> Iterator["Finding"]:
    import torch

    from tierserve.cli.commands import checks

    versions, cuda_torch = checks.installed_versions(), torch.version.cuda is not None
    yield checks.check_java()
    yield checks.check_torchserve(versions)
    pairing = checks.check_pairing(versions, cuda_torch)
    yield pairing
    if pairing.level == "ok" and "torchrec" in versions:
        yield checks.check_torchrec_import(versions, cuda_torch)
    yield checks.check_direct_io(folder if folder and folder.is_dir() else Path.cwd())
    gpus = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    yield checks.check_gpu(versions, cuda_torch, gpus)
    if folder:
        yield from checks.check_model(folder, state)

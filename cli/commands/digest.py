"""tierserve digest: compare replicas' rows."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tierserve.cli.arguments.target import StateOption, check_state_exists, folder_settings


def digest(
    folder: Annotated[Path, Argument(metavar="DIR", help="A model folder. It may be being served.")],
    at: Annotated[int | None, Option(min=0, help="An earlier version. Default: the latest.")] = None,
    state: StateOption = None,
) -> None:
    """Print a checksum of all rows at a version, to compare replicas."""
    from tierserve.serving.runtime.digest import digest as digest_of

    check_state_exists(state)
    checksum, version = digest_of(folder_settings(folder, state), at)
    print(f"{checksum} at version {version}")

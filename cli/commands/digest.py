"""tierserve digest: compare replicas' rows."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tierserve.cli.commands.target import State


def digest(
    folder: Annotated[Path, Argument(metavar="DIR", help="A model folder. It may be being served.")],
    at: Annotated[int | None, Option(min=0, help="An earlier version. Default: the latest.")] = None,
    state: State = None,
) -> None:
    """Print a checksum of all rows at a version, to compare replicas."""
    from tierserve.common.errors import RequestError
    from tierserve.serving.runtime.digest import digest as digest_of
    from tierserve.serving.settings import Settings

    if state and not state.expanduser().is_dir():
        raise RequestError(f"There is no state folder {state}. Give --state as `tierserve serve` has it.")
    checksum, version = digest_of(Settings(str(folder), None if state is None else str(state)), at)
    print(f"{checksum} at version {version}")

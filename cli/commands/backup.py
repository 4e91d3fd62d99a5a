"""tierserve backup: copy a model folder and its state, also while it is being served."""

import logging
import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument

from tierserve.cli.arguments.target import StateOption, check_state_exists, folder_settings
from tierserve.cli.interrupts import exit_when_interrupted

logger = logging.getLogger(__name__)


def backup(
    folder: Annotated[Path, Argument(metavar="DIR", help="A model folder. It may be being served.")],
    target: Annotated[Path, Argument(metavar="DEST", help="A new or empty folder.")],
    state: StateOption = None,
) -> None:
    """Copy a model folder with every write acknowledged so far."""
    from tierserve.serving.backup import backup as back_up

    check_state_exists(state)
    with exit_when_interrupted():
        copy = back_up(folder_settings(folder, state), target.expanduser().absolute())
    if state is None and copy.version == 0:
        logger.warning(
            "%s holds no writes, so the copy has none. If it is served with --state, back up with that too.",
            folder,
        )
    print(f"Backed up export {copy.export} at version {copy.version}.")
    print(f"To restore it: tierserve serve {shlex.quote(str(target))}")

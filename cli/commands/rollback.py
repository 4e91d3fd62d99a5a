"""tierserve rollback: undo the writes after a version."""

from typing import Annotated

import typer

from tierserve.cli.commands.target import CaFile, KeyFile, Name, State, Target, open_model


def rollback(
    target: Target,
    to: Annotated[int, typer.Option(min=0, help="The version whose rows to serve again.")],
    name: Name = None,
    state: State = None,
    key_file: KeyFile = None,
    ca_file: CaFile = None,
) -> None:
    """Return to the rows of an earlier version."""
    with open_model(target, name, state, key_file, ca_file) as model:
        version = model.rollback(to)
    print(f"Version {version} serves the rows of version {to}.")

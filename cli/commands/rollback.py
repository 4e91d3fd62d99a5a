"""tierserve rollback: undo the writes after a version."""

from typing import Annotated

from typer import Option

from tierserve.cli.arguments.target import (
    CaFileOption,
    KeyFileOption,
    NameOption,
    StateOption,
    TargetArgument,
    open_model,
)


def rollback(
    target: TargetArgument,
    to: Annotated[int, Option(min=0, help="The version whose rows to serve again.")],
    name: NameOption = None,
    state: StateOption = None,
    key_file: KeyFileOption = None,
    ca_file: CaFileOption = None,
) -> None:
    """Return to the rows of an earlier version."""
    with open_model(target, name, state, key_file, ca_file) as model:
        version = model.rollback(to)
    print(f"Version {version} serves the rows of version {to}.")

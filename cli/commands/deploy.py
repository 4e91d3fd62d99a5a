"""tierserve deploy: move a served folder to a new export, or back."""

import logging
import shlex
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from tierserve.cli.commands.target import CaFile, KeyFile, Name, State, open_client
from tierserve.cli.output.text import printable
from tierserve.common.errors import FolderError, RequestError, UnavailableError

if TYPE_CHECKING:
    from tierserve.serving import Client
    from tierserve.serving.deploy import Deployment
    from tierserve.serving.folder.manifest import Manifest

log = logging.getLogger("tierserve")

# No request can pick its worker. They take turns, so this many answers in a row stand for them all.
ANSWERS_IN_A_ROW = 256


def deploy(
    to: Annotated[Path, Option(metavar="DIR", help="The model folder that is being served.")],
    new: Annotated[
        Path | None, Argument(metavar="NEW", help="The model folder to serve from now on.")
    ] = None,
    back: Annotated[
        bool, Option("--back", help="Return to the export before, and its live updates.")
    ] = False,
    wait: Annotated[
        str | None, Option(metavar="URL", help="Wait until this server's workers answer from the export.")
    ] = None,
    timeout: Annotated[float, Option(min=0, help="How many seconds --wait may take.")] = 600,
    name: Name = None,
    state: State = None,
    key_file: KeyFile = None,
    ca_file: CaFile = None,
) -> None:
    """Move a running server to a new export, or back, with no failed request."""
    if back == (new is not None):
        raise RequestError("Give one of the two: the new export's folder, or --back.")
    if state and not state.expanduser().is_dir():
        raise RequestError(f"There is no state folder {state}. Give --state as `tierserve serve` has it.")
    from tierserve.serving import deploy as folders
    from tierserve.serving.folder.compatibility import breaking_changes
    from tierserve.serving.settings import Settings

    served = Settings(str(to), None if state is None else str(state))
    with ExitStack() as stack:
        client = stack.enter_context(open_client(wait, name, key_file, ca_file)) if wait else None
        if client:
            _check_serves(client, served.folder_path)
        done = folders.deploy(new and new.expanduser(), served)
        for surprise in breaking_changes(done.before, done.after):
            log.warning("%s Check the callers.", surprise)
        if new and done.after is not done.before:
            _warn_of_updates_in(new.expanduser(), done.after)
        print(printable(_summary(done, to, served.state_path.is_dir())), flush=True)
        if client:
            _await_workers(client, done.after, timeout)
            print("The server's workers answer from it.")


def _summary(done: "Deployment", folder: Path, state_seen: bool) -> str:
    old, new = done.before.export, done.after.export
    if done.after is done.before:
        return f"{folder} serves export {new} already. Nothing was changed."
    if old == new:
        return (
            f"{folder} now serves generation {done.after.generation} of export {new}.\n"
            "It is the same export, so its live updates stay. --back goes by export, and won't undo this."
        )
    if done.updated_to:
        rows = f"Its live updates are back, up to version {done.updated_to}."
    else:
        rows = (
            f"It starts from its own rows{'' if state_seen else ', and any live updates that it had here'}."
        )
    return (
        f"{folder} now serves export {new}. Workers load it in the background, and switch between batches.\n"
        f"{rows} Updates made to export {old} stay with that one, since they suit its weights only.\n"
        f"To return to {old} and its updates: tierserve deploy --back --to {shlex.quote(str(folder))}"
    )


def _warn_of_updates_in(source: Path, manifest: "Manifest") -> None:
    from tierserve.serving.settings import Settings
    from tierserve.tables.store.state import Updates

    with suppress(FolderError, OSError):  # that state is not being deployed, so its faults don't matter
        if Updates(Settings(str(source)).state_path, manifest.export).last_version():
            log.warning("Rows were written to %s after its export. They stay there, undeployed.", source)


def _check_serves(client: "Client", folder: Path) -> None:
    """A worker may still be on the previous export: that is when --back is needed most."""
    from tierserve.serving.folder.generations import CURRENT, PREVIOUS, read_manifest

    names = [CURRENT, PREVIOUS] if (folder / PREVIOUS).exists() else [CURRENT]
    held = [read_manifest(folder, name).export for name in names]
    if (export := client.describe()["export"]) not in held:
        raise RequestError(
            f"That server answers from export {export}, which {folder} doesn't hold. Nothing was deployed. "
            "Check --to and --wait."
        )


def _await_workers(client: "Client", manifest: "Manifest", timeout_s: float) -> None:
    def switched() -> bool:
        served = client.describe()
        return bool(served["export"] == manifest.export and served["generation"] >= manifest.generation)

    deadline_s = time.monotonic() + timeout_s
    while not all(switched() for _ in range(ANSWERS_IN_A_ROW)):
        if time.monotonic() > deadline_s:
            raise UnavailableError(
                f"After {timeout_s:g} s, a worker still answers from what it served before. "
                "Either it is loading, or the server's log says why it can't. --back undoes the deploy."
            )
        time.sleep(0.1)

"""tierserve demo: its options, and the checks that spare a user a wait for nothing."""

import os
import signal
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Option

from tierserve.common.errors import ConflictError, UnavailableError

USUAL_PORT = 8080


def demo(
    ratings: Annotated[
        Path | None,
        Option(metavar="FILE", help="MovieTweetings or MovieLens ratings. Default: made-up ones."),
    ] = None,
    keep_serving: Annotated[
        bool, Option("--keep-serving", help="Stay up until Ctrl-C, and print curl lines to try.")
    ] = False,
    port: Annotated[
        int | None, Option(help=f"Default: a free one; with --keep-serving, {USUAL_PORT} if it is free.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The model folder to make. Default: model_store/demo.")
    ] = None,
) -> None:
    """Train a small model, export it, serve it, and update a row live."""
    from tierserve.serving.servers.torchserve.address import LOOPBACK, free_address
    from tierserve.serving.servers.torchserve.java import find_java

    find_java()
    free_address(LOOPBACK, port or 0, "--port")
    folder = out.expanduser() if out else _default_folder()
    _check_folder(folder)
    _check_torchrec()
    for stop in (signal.SIGINT, signal.SIGTERM):  # a shell starts background jobs with SIGINT ignored
        signal.signal(stop, signal.default_int_handler)

    from tierserve.cli.demo import tour

    examples = tour.read(ratings)
    model = tour.train(examples)
    tour.export(model, examples, folder)
    with tour.serve(folder, _default_port(keep_serving) if port is None else port) as (server, client):
        tour.score(model, examples, client)
        request = tour.update(examples, client)
        if keep_serving:
            with suppress(KeyboardInterrupt):
                tour.invite(server, request)
                server.wait()
    tour.end(folder)


def _check_torchrec() -> None:
    import torch

    from tierserve.cli.commands.checks import install_torchrec, installed_versions

    try:
        import torchrec  # noqa: F401
    except Exception as error:  # a build for another torch fails in many ways
        remedy = install_torchrec(installed_versions(), torch.version.cuda is not None)
        raise UnavailableError(
            f"The demo trains with TorchRec, which doesn't import: {error}. To install it, run:\n  {remedy}"
        ) from None


def _default_folder() -> Path:
    home = Path("model_store") if os.access(".", os.W_OK) else Path(tempfile.mkdtemp(prefix="tierserve-"))
    return home / "demo"


def _check_folder(folder: Path) -> None:
    """It can be written, and no server is on it: an export would replace what that one serves."""
    from tierserve.serving.folder.generations import Draft
    from tierserve.serving.settings import Settings
    from tierserve.tables.store.disk import Disk
    from tierserve.tables.store.state import lock_state, unlock_state

    with Draft(folder.absolute()) as draft:
        try:
            if draft.current:
                unlock_state(lock_state(Settings(str(folder)).state_path, Disk()))
        except ConflictError:
            raise ConflictError(
                f"{folder} is being served. Stop that server, or give another --out."
            ) from None


def _default_port(keep_serving: bool) -> int:
    from tierserve.serving.servers.torchserve.address import LOOPBACK, free_address

    try:
        return free_address(LOOPBACK, USUAL_PORT if keep_serving else 0, "--port").port
    except UnavailableError:
        return 0

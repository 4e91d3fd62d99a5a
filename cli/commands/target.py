"""The model that a command works on: a folder, or a server's URL."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tierserve.common.errors import RequestError

if TYPE_CHECKING:
    from tierserve.serving import Client, Predictor

Target = Annotated[
    str, typer.Argument(help="A model folder, or a URL such as http://127.0.0.1:8080/predictions/NAME.")
]
Name = Annotated[str | None, typer.Option(help="The model's name, if the URL doesn't end with it.")]
State = Annotated[Path | None, typer.Option(help="The folder's state, if it lies elsewhere.")]
KeyFile = Annotated[
    Path | None,
    typer.Option(help="A server's write.key or read.key. Default: TIERSERVE_WRITE_KEY, TIERSERVE_READ_KEY."),
]
CaFile = Annotated[Path | None, typer.Option(help="The certificates to trust for an https URL.")]

_ROUTE = re.compile(r"(.*?)(?:/predictions/([^/]+)|/v2/models/([^/]+)(?:/infer)?)?/*", re.DOTALL)


def open_model(
    target: str, name: str | None, state: Path | None, key_file: Path | None, ca_file: Path | None
) -> "Client | Predictor":
    if "://" in target:
        if state:
            raise RequestError(
                "--state goes with a folder. For a server's key, use --key-file STATE/write.key."
            )
        return open_client(target, name, key_file, ca_file)
    if re.match(r"[\w.-]+:\d+(/|$)", target) and not Path(target).exists():
        raise RequestError(f"There is no folder {target}. For a server, write http://{target}.")
    from tierserve.serving import Predictor

    return Predictor(target, state=state)


def open_client(
    url: str, name: str | None, key_file: Path | None, ca_file: Path | None, **options: Any
) -> "Client":
    from tierserve.serving import Client

    route = _ROUTE.fullmatch(url)
    assert route
    if not (name := name or (route[2] or route[3] or "").removesuffix("-write")):
        raise RequestError("Say which model: end the URL with /predictions/NAME, or give --name NAME.")
    key = _first_key(key_file) if key_file else None
    return Client(
        route[1],
        name,
        write_key=key or os.environ.get("TIERSERVE_WRITE_KEY"),
        read_key=key or os.environ.get("TIERSERVE_READ_KEY"),
        token=os.environ.get("TIERSERVE_TOKEN"),
        ca_file=ca_file,
        **options,
    )


def _first_key(path: Path) -> str:
    from tierserve.serving.http.keys import keys_in

    try:
        return keys_in(path)[0]
    except OSError as error:
        raise RequestError(f"Can't read the key file {path}: {error.strerror}.") from None
    except IndexError:
        raise RequestError(f"{path} holds no key.") from None

"""The demo's steps, each with what it says."""

import json
import logging
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.console import Console

from tierserve import export as exporting
from tierserve.cli.commands.inspect import inspect
from tierserve.cli.demo import model as model_file
from tierserve.cli.demo import training
from tierserve.cli.demo.ratings import Ints, made_up_ratings, read_ratings
from tierserve.cli.demo.training import Examples, Inputs, arguments
from tierserve.cli.output.text import printable
from tierserve.export.report import auc
from tierserve.serving import Client
from tierserve.serving.http.keys import AccessKeys
from tierserve.serving.servers.torchserve import jvm
from tierserve.serving.servers.torchserve.server import Server
from tierserve.serving.settings import Settings

PLACEMENT = {"users": "cuda=12.5%,cpu=25%,ssd", "films": "cpu", "genres": "cuda"}
CHECKPOINT = "trained.pt"
REQUEST_EXAMPLES = 1000
SHOWN_FILMS = 5

# TorchRec calls a deprecated function of torch's, which is nothing that a user can mend.
logging.getLogger("torch.fx._symbolic_trace").setLevel(logging.ERROR)


def read(path: Path | None) -> Examples:
    ratings = read_ratings(path.expanduser()) if path else made_up_ratings()
    examples = Examples(ratings)
    _heading("1. Train a TorchRec DLRM")
    _say(
        f"{len(ratings.liked):,} {'' if path else 'made-up '}ratings by {ratings.user.max() + 1:,} users of "
        f"{len(ratings.films):,} films{f', from {path}' if path else ' (--ratings FILE reads real ones)'}.",
        f"It learns who rates a film {0.8 * ratings.scale:g} or more out of {ratings.scale}. "
        f"A random {len(examples.held_out):,} are held out.",
    )
    return examples


def train(examples: Examples) -> torch.nn.Module:
    torch.set_num_threads(1)  # the model is too small to gain from more
    return training.train(examples)


def export(model: torch.nn.Module, examples: Examples, folder: Path) -> None:
    _heading("2. Export it: int8 rows, split for a GPU, with the users on GPU, RAM and SSD")
    _say("The first run also compiles the lookup kernels.")
    example, _ = next(examples.batches(examples.training, 8))
    exporting.export(model, arguments(example), folder, device="cuda", placement=PLACEMENT, cache="16MB")
    torch.save(model.state_dict(), folder / CHECKPOINT)
    _say(f"$ tierserve inspect {shlex.quote(str(folder))}", "")
    inspect(folder)


@contextmanager
def serve(folder: Path, port: int) -> Iterator[tuple[Server, Client]]:
    _heading("3. Serve it on TorchServe")
    if not torch.cuda.is_available():
        _say("There is no GPU here, so the GPU submodule and its shards run on the CPU.")
        # The worker is about to warn of the same.
        logging.getLogger(jvm.__name__).addFilter(lambda record: "usable GPU" not in record.getMessage())
    settings = Settings(str(folder), threads=1)  # as in training
    with Server(settings, port=port) as server, Client(server.url, server.name, server.write_key) as client:
        _say(f"Ready on {server.url}/predictions/{server.name}")
        yield server, client


def score(model: torch.nn.Module, examples: Examples, client: Client) -> None:
    _heading(f"4. Score the {len(examples.held_out):,} held-out ratings over REST")
    requests, labels = zip(*examples.batches(examples.held_out, REQUEST_EXAMPLES), strict=True)
    with torch.no_grad():
        trained = auc((model(*arguments(inputs)).numpy() for inputs in requests), labels)
    served = auc((client.predict(inputs).outputs["output"] for inputs in requests), labels)
    _say(
        f"AUC of the float model  {trained:.4f}",
        f"AUC of the endpoint     {served:.4f}  ({served / trained:.2%} of it)",
    )


def update(examples: Examples, client: Client) -> Inputs:
    """Gives a user on SSD the row of the user least like them. Returns the request that shows it."""
    _heading("5. Write a row while it serves")
    ratings = examples.ratings
    user = min(int(ratings.user.max()), model_file.USERS // 2)
    films = np.arange(min(SHOWN_FILMS, len(ratings.films)))
    request = examples.inputs(np.full(len(films), user), films)
    before = client.predict(request)
    other = _least_alike(examples, client, films, before.outputs["output"][:, 0])
    version = client.write("users", [user], client.read("users", [other]))
    after = client.predict(request)

    _say(
        f"User {user} gets the row of user {other}, whose taste is far from theirs.",
        f"That is version {version}: on disk before it was acknowledged, and in every prediction since.",
        "",
        f"{f'Chance that user {user} likes':<42}"
        f"{f'version {before.version}':>12}{f'version {after.version}':>14}",
    )
    chances = (_chance(each.outputs["output"][:, 0]) for each in (before, after))
    for film, was, now in zip(ratings.films, *chances, strict=False):
        _say(f"  {printable(film.title)[:38]:<40}{was:>12.1%}  -> {now:>9.1%}")
    return request


def _least_alike(examples: Examples, client: Client, films: Ints, logits: Any) -> int:
    """Of the busiest users, the one whose chances for these films are furthest from the given ones."""
    users = np.arange(min(100, examples.ratings.user.max() + 1))
    theirs = client.predict(examples.inputs(users.repeat(len(films)), np.tile(films, len(users))))
    gaps = _chance(theirs.outputs["output"].reshape(len(users), -1)) - _chance(logits)
    return int(np.abs(gaps).sum(axis=1).argmax())


def _chance(logits: Any) -> Any:
    return 1 / (1 + np.exp(-logits))


def invite(server: Server, request: Inputs) -> None:
    url, keys = f"{server.url}/predictions/{server.name}", AccessKeys(server.settings.state_path, "write")
    key = (
        f"${keys.variable}" if os.environ.get(keys.variable) else f"$(head -1 {shlex.quote(str(keys.path))})"
    )
    inputs = {name: values[:2] for name, values in request.items()}
    row = {"table": "users", "ids": inputs["user"][0], "values": [[0] * model_file.DIM]}
    _heading("6. Your turn, in another terminal")
    _say(
        "# Score two films for that user",
        _curl(url, {"inputs": inputs}),
        "",
        "# Forget the user's taste, then score again",
        _curl(f"{url}-write", {"upsert": [row]}, f'-H "X-Write-Key: {key}"'),
        "",
        "# See the inputs, outputs and tables",
        _curl(url, {"op": "describe"}),
        "",
        "Serving until Ctrl-C.",
    )


def end(folder: Path) -> None:
    source, checkpoint = shlex.quote(f"{model_file.__file__}:build"), shlex.quote(str(folder / CHECKPOINT))
    _heading("The server has stopped. From here:")
    _say(
        "# Serve it again",
        f"tierserve serve {shlex.quote(str(folder))}",
        "",
        "# Export it yourself. For a model of your own, copy that file",
        f"tierserve export {source} --checkpoint {checkpoint} --out model_store/movies",
    )


def _curl(url: str, body: dict[str, Any], *options: str) -> str:
    data = shlex.quote(json.dumps(body, separators=(",", ":")))
    return " ".join(["curl", url, "-H 'Content-Type: application/json'", *options, "-d", data])


def _heading(text: str) -> None:
    Console().print(f"\n{text}", style="bold", markup=False, highlight=False, soft_wrap=True)


def _say(*lines: str) -> None:
    print("\n".join(f"   {printable(line)}".rstrip() for line in lines), flush=True)

"""Online learning on a ratings file: does a live endpoint score the future better than a frozen one?

    python examples/online_learning.py ratings.dat --plot online_learning.png

Each line of the file is `user::film::rating::time`, as in MovieTweetings and MovieLens. The model trains on
the first 80% by time, and is exported and served. Each later slice is scored by the server first, and trained
on after. Needs Java for TorchServe, and matplotlib.
"""

import argparse
import copy
import tempfile
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import torch
from torch import nn

from tierserve.export import export
from tierserve.serving import Client
from tierserve.serving.launcher import Server
from tierserve.streaming import Streamer

DIM, BATCH, EPOCHS, HISTORY_SHARE = 16, 128, 2, 0.8


class Ratings(NamedTuple):
    """In order of time. Users and films are numbered as they first appear, so new ones get new rows."""

    user: torch.Tensor
    film: torch.Tensor
    liked: torch.Tensor

    def part(self, rows: torch.Tensor) -> "Ratings":
        return Ratings(*(column[rows] for column in self))


class Model(nn.Module):
    def __init__(self, users: int, films: int) -> None:
        super().__init__()
        self.users = nn.Embedding(users, DIM, sparse=True)
        self.films = nn.Embedding(films, DIM, sparse=True)
        self.top = nn.Linear(3 * DIM, 1)
        # Near zero, which is what the server gives for an id that it hasn't been sent yet.
        nn.init.normal_(self.users.weight, std=0.01)
        nn.init.normal_(self.films.weight, std=0.01)

    def forward(self, user: torch.Tensor, film: torch.Tensor) -> torch.Tensor:
        users, films = self.users(user), self.films(film)
        return self.top(torch.cat([users, films, users * films], dim=1)).squeeze(1)


def read_ratings(path: Path, liked_from: float) -> Ratings:
    rows = [line.split("::") for line in path.read_text().splitlines() if line]
    users, films, ratings, _ = zip(*sorted(rows, key=lambda row: int(row[3])), strict=True)
    liked = torch.tensor([float(rating) >= liked_from for rating in ratings])
    return Ratings(numbered(users), numbered(films), liked.float())


def numbered(names: tuple[str, ...]) -> torch.Tensor:
    numbers: dict[str, int] = {}
    return torch.tensor([numbers.setdefault(name, len(numbers)) for name in names])


def train_step(model: Model, optimizer: torch.optim.Optimizer, batch: Ratings) -> None:
    optimizer.zero_grad()
    nn.functional.binary_cross_entropy_with_logits(model(batch.user, batch.film), batch.liked).backward()
    optimizer.step()


def export_known(model: Model, history: Ratings, folder: Path) -> None:
    """Export only the users and films seen so far, in tables with room for the rest."""
    known = copy.deepcopy(model)
    known.users = nn.Embedding.from_pretrained(model.users.weight[: history.user.max() + 1])
    known.films = nn.Embedding.from_pretrained(model.films.weight[: history.film.max() + 1])
    room = {"users": model.users.num_embeddings, "films": model.films.num_embeddings}
    export(known, (history.user[:8], history.film[:8]), folder, key_value=room, missing="zeros")


def scores(client: Client, ratings: Ratings) -> np.ndarray:
    return client.predict({"user": ratings.user, "film": ratings.film}).outputs["output"]


def auc(scores: np.ndarray, liked: torch.Tensor) -> float:
    """The chance that a liked film outscores another, with ties as half."""
    good, bad = scores[liked.numpy() == 1], np.sort(scores[liked.numpy() == 0])
    beaten = np.searchsorted(bad, good, "left") + np.searchsorted(bad, good, "right")
    return float(beaten.mean() / (2 * len(bad)))


def follow(model: Model, optimizer: torch.optim.Optimizer, slices: list[Ratings], client: Client) -> list:
    """Each slice's scores from before the model has trained on it."""
    model.top.requires_grad_(False)  # only rows are streamed, so the dense part stays as exported
    live = []
    with Streamer(model, client) as streamer:
        for ratings in slices:
            live.append(scores(client, ratings))
            for rows in torch.arange(len(ratings.user)).split(BATCH):
                train_step(model, optimizer, ratings.part(rows))
                streamer.step()
            streamer.flush()
    return live


def report(history: Ratings, slices: list[Ratings], endpoints: dict[str, list], plot: Path) -> None:
    later = Ratings(*map(torch.cat, zip(*slices, strict=True)))
    new = ((later.user > history.user.max()) | (later.film > history.film.max())).numpy()
    groups = {"all": np.ones_like(new), "new user or film": new, "known user and film": ~new}
    print("| ratings | count | frozen AUC | live AUC |\n|---|---|---|---|")
    for group, rows in groups.items():
        figures = [auc(np.concatenate(parts)[rows], later.liked[rows]) for parts in endpoints.values()]
        print(f"| {group} | {rows.sum():,} | {figures[0]:.4f} | {figures[1]:.4f} |")

    figure, axes = plt.subplots(figsize=(7, 3.4), layout="constrained")
    numbers = range(1, len(slices) + 1)
    for (name, parts), color in zip(endpoints.items(), ("tab:gray", "tab:blue"), strict=True):
        figures = [auc(part, ratings.liked) for part, ratings in zip(parts, slices, strict=True)]
        print(f"{name}, by slice:", *(f"{value:.3f}" for value in figures))
        axes.plot(numbers, figures, marker="o", markersize=4, color=color, label=f"{name} endpoint")
    axes.set(xlabel=f"slice of {len(slices[0].user):,} later ratings, in order of time", ylabel="AUC")
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(plot, dpi=100)
    print(f"The plot is in {plot}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("ratings", type=Path)
    parser.add_argument("--liked-from", type=float, default=8, help="the lowest rating that counts as liked")
    parser.add_argument("--slices", type=int, default=20)
    parser.add_argument("--plot", type=Path, default=Path("online_learning.png"))
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.sparse.check_sparse_tensor_invariants.disable()

    ratings = read_ratings(options.ratings, options.liked_from)
    cut = int(HISTORY_SHARE * len(ratings.user))
    history = ratings.part(torch.arange(cut))
    slices = [ratings.part(rows) for rows in torch.arange(cut, len(ratings.user)).chunk(options.slices)]

    model = Model(int(ratings.user.max()) + 1, int(ratings.film.max()) + 1)
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.05)  # moves only the rows that were looked up
    for _ in range(EPOCHS):
        for rows in torch.randperm(cut).split(BATCH):
            train_step(model, optimizer, history.part(rows))

    with tempfile.TemporaryDirectory() as scratch:
        export_known(model, history, folder := Path(scratch, "films"))
        with (
            Server(folder, port=0, workers=1) as server,
            Client(server.url, server.name, write_key=server.write_key) as client,
        ):
            frozen = [scores(client, ratings) for ratings in slices]  # nothing has been written yet
            live = follow(model, optimizer, slices, client)
    report(history, slices, {"frozen": frozen, "live": live}, options.plot)


if __name__ == "__main__":
    main()

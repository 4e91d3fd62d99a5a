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

DIM = 16
BATCH_SIZE = 128
EPOCHS = 2
HISTORY_SHARE = 0.8  # of the ratings, which the model trains on before it is exported


class RatingLog(NamedTuple):
    """Ratings in order of time. Users and films are numbered as they appear, so new ones get new rows."""

    user: torch.Tensor
    film: torch.Tensor
    liked: torch.Tensor  # 1.0 or 0.0

    @property
    def size(self) -> int:
        return len(self.user)

    def select(self, positions: torch.Tensor) -> "RatingLog":
        return RatingLog(self.user[positions], self.film[positions], self.liked[positions])


class TasteModel(nn.Module):
    """Scores how likely a user is to like a film."""

    def __init__(self, users: int, films: int) -> None:
        super().__init__()
        self.users = nn.Embedding(users, DIM, sparse=True)
        self.films = nn.Embedding(films, DIM, sparse=True)
        self.top = nn.Linear(3 * DIM, 1)
        # Rows start near zero, which is what the server gives for an id that it hasn't been sent yet.
        nn.init.normal_(self.users.weight, std=0.01)
        nn.init.normal_(self.films.weight, std=0.01)

    def forward(self, user: torch.Tensor, film: torch.Tensor) -> torch.Tensor:
        user_rows = self.users(user)
        film_rows = self.films(film)
        features = torch.cat([user_rows, film_rows, user_rows * film_rows], dim=1)
        return self.top(features).squeeze(1)


def read_ratings(path: Path, liked_from: float) -> RatingLog:
    records = []
    for line in path.read_text().splitlines():
        if line:
            user, film, rating, time = line.split("::")
            records.append({"user": user, "film": film, "rating": float(rating), "time": int(time)})
    records.sort(key=lambda record: record["time"])
    return RatingLog(
        user=numbered([record["user"] for record in records]),
        film=numbered([record["film"] for record in records]),
        liked=torch.tensor([record["rating"] >= liked_from for record in records]).float(),
    )


def numbered(names: list[str]) -> torch.Tensor:
    """Replace each name with a number, counted from 0 in order of first appearance."""
    numbers: dict[str, int] = {}
    for name in names:
        if name not in numbers:
            numbers[name] = len(numbers)
    return torch.tensor([numbers[name] for name in names])


def train_step(model: TasteModel, optimizer: torch.optim.Optimizer, batch: RatingLog) -> None:
    optimizer.zero_grad()
    logits = model(batch.user, batch.film)
    loss = nn.functional.binary_cross_entropy_with_logits(logits, batch.liked)
    loss.backward()
    optimizer.step()


def export_known(model: TasteModel, history: RatingLog, folder: Path) -> None:
    """Export only the users and films seen so far, in key-value tables with room for the rest."""
    known = copy.deepcopy(model)
    known.users = nn.Embedding.from_pretrained(model.users.weight[: history.user.max() + 1])
    known.films = nn.Embedding.from_pretrained(model.films.weight[: history.film.max() + 1])
    example_inputs = (history.user[:8], history.film[:8])
    capacities = {"users": model.users.num_embeddings, "films": model.films.num_embeddings}
    export(known, example_inputs, folder, key_value=capacities, missing="zeros")


def served_scores(client: Client, ratings: RatingLog) -> np.ndarray:
    prediction = client.predict({"user": ratings.user, "film": ratings.film})
    return prediction.outputs["output"]


def score_then_train(
    model: TasteModel, optimizer: torch.optim.Optimizer, slices: list[RatingLog], client: Client
) -> list[np.ndarray]:
    """Return each slice's scores from the server, taken before the model has trained on that slice."""
    model.top.requires_grad_(False)  # Only rows are streamed, so the dense part must stay as exported.
    scores = []
    with Streamer(model, client) as streamer:
        for ratings in slices:
            scores.append(served_scores(client, ratings))
            for positions in torch.arange(ratings.size).split(BATCH_SIZE):
                train_step(model, optimizer, ratings.select(positions))
                streamer.step()
            streamer.flush()  # The server has this slice's rows before it scores the next.
    return scores


def auc(scores: np.ndarray, liked: torch.Tensor) -> float:
    """Return the chance that a liked film outscores one that isn't liked, with ties as half."""
    positives = scores[liked.numpy() == 1]
    negatives = np.sort(scores[liked.numpy() == 0])
    beaten = np.searchsorted(negatives, positives, "left")
    beaten_or_tied = np.searchsorted(negatives, positives, "right")
    return float((beaten + beaten_or_tied).mean() / (2 * len(negatives)))


def print_table(history: RatingLog, later: RatingLog, frozen: np.ndarray, live: np.ndarray) -> None:
    """Compare the two endpoints' scores of all later ratings, and of those with and without a new id."""
    has_new_user = later.user > history.user.max()
    has_new_film = later.film > history.film.max()
    is_new = (has_new_user | has_new_film).numpy()
    groups = {"all": np.ones_like(is_new), "new user or film": is_new, "known user and film": ~is_new}
    print("| ratings | count | frozen AUC | live AUC |")
    print("|---|---|---|---|")
    for group, members in groups.items():
        frozen_auc = auc(frozen[members], later.liked[members])
        live_auc = auc(live[members], later.liked[members])
        print(f"| {group} | {members.sum():,} | {frozen_auc:.4f} | {live_auc:.4f} |")


def plot_slices(
    slices: list[RatingLog], frozen: list[np.ndarray], live: list[np.ndarray], path: Path
) -> None:
    """Print and plot each endpoint's AUC, slice by slice."""
    figure, axes = plt.subplots(figsize=(7, 3.4), layout="constrained")
    slice_numbers = range(1, len(slices) + 1)
    for name, scores_by_slice, color in (("frozen", frozen, "tab:gray"), ("live", live, "tab:blue")):
        aucs = [auc(scores, ratings.liked) for scores, ratings in zip(scores_by_slice, slices, strict=True)]
        print(f"{name}, by slice:", " ".join(f"{value:.3f}" for value in aucs))
        axes.plot(slice_numbers, aucs, marker="o", markersize=4, color=color, label=f"{name} endpoint")
    axes.set(xlabel=f"slice of {slices[0].size:,} later ratings, in order of time", ylabel="AUC")
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=100)
    print(f"The plot is in {path}.")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("ratings", type=Path)
    parser.add_argument("--liked-from", type=float, default=8, help="the lowest rating that counts as liked")
    parser.add_argument("--slices", type=int, default=20)
    parser.add_argument("--plot", type=Path, default=Path("online_learning.png"))
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    torch.manual_seed(0)
    torch.sparse.check_sparse_tensor_invariants.disable()

    # Split the ratings by time.
    ratings = read_ratings(arguments.ratings, arguments.liked_from)
    history = ratings.select(torch.arange(int(HISTORY_SHARE * ratings.size)))
    later = ratings.select(torch.arange(history.size, ratings.size))
    slices = [later.select(positions) for positions in torch.arange(later.size).chunk(arguments.slices)]

    # Train on the history. Adagrad suits streaming, since it moves only the rows that were looked up.
    model = TasteModel(users=int(ratings.user.max()) + 1, films=int(ratings.film.max()) + 1)
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.05)
    for _ in range(EPOCHS):
        for positions in torch.randperm(history.size).split(BATCH_SIZE):
            train_step(model, optimizer, history.select(positions))

    # Serve it, and score the later ratings twice: before any write, and while training goes on.
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "films")
        export_known(model, history, folder)
        with (
            Server(folder, port=0, workers=1) as server,
            Client(server.url, server.name, write_key=server.write_key) as client,
        ):
            frozen = [served_scores(client, ratings) for ratings in slices]
            live = score_then_train(model, optimizer, slices, client)

    print_table(history, later, np.concatenate(frozen), np.concatenate(live))
    plot_slices(slices, frozen, live, arguments.plot)


if __name__ == "__main__":
    main()

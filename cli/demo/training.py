"""Turns ratings into the model's inputs, and trains it on them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from tierserve.cli.demo.model import FILMS, GENRES, USERS, build, sparse_features
from tierserve.cli.demo.ratings import Ints, Ratings
from tierserve.common.errors import RequestError
from tierserve.export import progress

HELD_OUT_SHARE = 0.2
BATCH, EPOCHS = 512, 2

Inputs = dict[str, Any]  # as a request gives them


class Examples:
    """Ratings split at random. No input depends on a held-out rating's value."""

    def __init__(self, ratings: Ratings) -> None:
        self.ratings = ratings
        order = np.random.default_rng(0).permutation(len(ratings.liked))
        self.held_out, self.training = np.split(order, [round(HELD_OUT_SHARE * len(order))])
        for part in (self.held_out, self.training):
            if len(np.unique(ratings.liked[part])) < 2:
                raise RequestError(
                    f"These {len(order):,} ratings are too few or too alike to learn from and test on. "
                    f"Give some thousands, both above and below {0.8 * ratings.scale:g}."
                )
        self._activity = [
            np.log1p(np.bincount(ids[self.training], minlength=ids.max() + 1)) / 5
            for ids in (ratings.user, ratings.film)
        ]

    def batches(self, rows: Ints, size: int) -> Iterator[tuple[Inputs, npt.NDArray[np.bool_]]]:
        for start in range(0, len(rows), size):
            batch = rows[start : start + size]
            yield self.inputs(self.ratings.user[batch], self.ratings.film[batch]), self.ratings.liked[batch]

    def inputs(self, users: Ints, films: Ints) -> Inputs:
        """Where there are more ids than rows, the rarest share the last row."""
        genres = (self.ratings.films[film].genres for film in films.tolist())
        return {
            "dense_features": np.c_[self._activity[0][users], self._activity[1][films]].round(2).tolist(),
            "user": users.clip(max=USERS - 1)[:, None].tolist(),
            "film": films.clip(max=FILMS - 1)[:, None].tolist(),
            "genres": [[min(genre, GENRES - 1) for genre in bag] for bag in genres],
        }


def arguments(inputs: Inputs) -> tuple[Any, ...]:
    bags = {name: inputs[name] for name in ("user", "film", "genres")}
    return torch.tensor(inputs["dense_features"]), sparse_features(bags)


def train(examples: Examples) -> torch.nn.Module:
    torch.manual_seed(0)
    model: torch.nn.Module = build()[0]
    for table in model.get_submodule("sparse_arch").parameters():
        torch.nn.init.normal_(table, std=0.01)  # so that a user with no ratings yet is an average one
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.05, initial_accumulator_value=1e-5)
    with progress.step("Training", EPOCHS * len(examples.training)) as advance:
        for inputs, liked in examples.batches(np.tile(examples.training, EPOCHS), BATCH):
            logits = model(*arguments(inputs)).squeeze(1)
            optimizer.zero_grad()
            torch.nn.functional.binary_cross_entropy_with_logits(
                logits, torch.tensor(liked).float()
            ).backward()
            optimizer.step()
            advance(len(liked))
    return model.eval()

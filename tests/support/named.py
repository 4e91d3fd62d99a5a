"""A ranker that is served by name. Row i of `films` holds i + 1, and that of `bias` its negative."""

import functools
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch

from tierserve.export import export

FILMS = ["", "tt1", "007", "7", "Amélie", "a b", "x" * 512, "🎬", "NA"]
USERS = ["ann", "bob", "cy"]
ROWS, DIM = 12, 4  # so the last rows of the films have no name
EXAMPLE = (torch.tensor([0, 1, 2]), torch.tensor([[1, 2], [3, 0], [4, 10]]))


def rows_of(values, dim=DIM):
    return np.repeat(np.array(values, np.float32)[:, None], dim, axis=1)


def counting(rows, dim, sign=1):
    return torch.nn.Embedding.from_pretrained(
        torch.tensor(rows_of(sign * (np.arange(rows) + 1), dim)), freeze=False
    )


class Ranker(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.users = counting(len(USERS), DIM)
        self.films = counting(ROWS, DIM)
        self.bias = counting(ROWS, 1, sign=-1)

    def forward(self, user, films):
        scores = self.films(films)[..., 0].masked_fill(films == 0, -1)
        return {
            "user": self.users(user)[:, 0],
            "scores": scores,
            "bias": self.bias(films)[..., 0],
            "best": films.gather(1, scores.argmax(1, keepdim=True)),
        }


def build():
    return Ranker(), EXAMPLE


def export_named(folder, **options):
    defaults = {
        "vocabulary": {"films": FILMS, "users": USERS},
        "missing": {"films": "zeros"},
        "format": "torch",
    }
    return export(*build(), folder, dtype="fp32", **defaults | options)


@functools.cache
def _exported():
    keeper = tempfile.TemporaryDirectory()
    export_named(Path(keeper.name, "named"))
    return keeper


def named_folder(parent):
    """A fresh copy of one export."""
    return shutil.copytree(Path(_exported().name, "named"), parent / "named", symlinks=True)


def ranked(model, films, user="ann"):
    """One example's outputs, as lists."""
    outputs = model.predict({"user": [user], "films": [films]}).outputs
    return {name: array[0].tolist() for name, array in outputs.items()}

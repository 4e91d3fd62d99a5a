"""A model whose output is its rows. `items` grows, and the ids of `visits` expire."""

import functools
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch

from tierserve.export import export

TRAINED, DIM = 40, 4
EXAMPLE = (torch.tensor([1, 2, 3]), torch.tensor([1, 2, 3]))


class Growing(torch.nn.Module):
    """Row i holds i + 1 throughout."""

    def __init__(self):
        super().__init__()
        self.items = torch.nn.Embedding.from_pretrained(torch.tensor(rows_of(np.arange(TRAINED) + 1)))
        self.visits = torch.nn.Embedding.from_pretrained(torch.tensor(rows_of(np.arange(TRAINED) + 1)))

    def forward(self, item, visit):
        return {"item": self.items(item)[:, 0], "visit": self.visits(visit)[:, 0]}


def build():
    return Growing(), EXAMPLE


def rows_of(values):
    return np.repeat(np.array(values, np.float32)[:, None], DIM, axis=1)


def export_growing(folder, **options):
    defaults = {"key_value": {"items": True}, "expire": {"visits": "1s"}, "missing": {"visits": "zeros"}}
    return export(*build(), folder, dtype="fp32", format="torch", **defaults | options)


@functools.cache
def _exported():
    keeper = tempfile.TemporaryDirectory()
    export_growing(Path(keeper.name, "growing"))
    return keeper


def growing_folder(parent):
    """A fresh copy of one export."""
    return shutil.copytree(Path(_exported().name, "growing"), parent / "growing", symlinks=True)


def stored(model, table):
    return model.describe()["tables"][table]["stored"]

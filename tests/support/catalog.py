"""A model with a data table of each kind of type, which it reads in each way. It is its own reference."""

import functools
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from tierserve.export import export

ITEMS, DIM, GENRES = 60, 4, 5
DATA_TABLES = ["stock", "genre_of", "price", "bias", "sizes", "barcode", "facts.listed"]


class Catalog(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        generator = torch.Generator().manual_seed(seed)

        def eighths(*shape):
            return torch.randint(-40, 40, shape, generator=generator) / 8

        self.items = nn.Embedding.from_pretrained(eighths(ITEMS, DIM), freeze=False)
        self.genres = nn.Embedding.from_pretrained(eighths(GENRES, DIM), freeze=False)
        self.bias = nn.Parameter(eighths(ITEMS, 1))
        self.register_buffer("stock", torch.randint(3, (ITEMS,), generator=generator, dtype=torch.int16))
        self.register_buffer("genre_of", torch.randint(GENRES, (ITEMS,), generator=generator))
        self.register_buffer("price", eighths(ITEMS).double() + 1e-12)
        self.register_buffer("sizes", eighths(ITEMS, 2, 3).half(), persistent=False)
        self.barcode = 2**62 + torch.arange(ITEMS)
        self.facts = nn.Module()
        self.facts.register_buffer("listed", eighths(ITEMS) > -4)

    def forward(self, item, genre):
        vectors = self.items(item) + self.genres(self.genre_of[item])
        on_sale = (self.stock > 0) & self.facts.listed
        return {
            "score": vectors.sum(-1) + functional.embedding(item, self.bias).squeeze(-1),
            "price": self.price.index_select(0, item.reshape(-1)).reshape(item.shape),
            "width": self.sizes[item, 1],
            "barcode": self.barcode.gather(0, item[:, 0]),
            "choice": on_sale & (self.genre_of == genre[:, None]),
            "stock": self.stock[None].expand(len(item), -1),
        }

    def tensor(self, table):
        if table == "items":
            return self.items.weight
        return functools.reduce(getattr, table.split("."), self)

    def apply_upserts(self, upserts):
        for upsert in upserts:
            tensor = self.tensor(upsert["table"]).detach().numpy()
            tensor[upsert["ids"]] = upsert["values"]


EXAMPLE = {"item": torch.tensor([[1, 2, 3], [4, 5, 59]]), "genre": torch.tensor([0, 3])}
EVERY_ITEM = {"item": np.arange(ITEMS).reshape(-1, 2), "genre": np.arange(ITEMS // 2) % GENRES}


def export_catalog(folder, model=None, **options):
    options = {"tables": DATA_TABLES, "dtype": "fp32", "format": "torch"} | options
    return export(model or Catalog(), EXAMPLE, folder, **options)


@functools.cache
def _exported():
    keeper = tempfile.TemporaryDirectory()
    export_catalog(Path(keeper.name, "catalog"))
    return keeper


def catalog_folder(parent):
    """A fresh copy of one export."""
    return shutil.copytree(Path(_exported().name, "catalog"), parent / "catalog", symlinks=True)


def random_upserts(rng):
    """New values for a few ids, in most of the tables."""
    ids = rng.permutation(ITEMS)[: rng.integers(1, 9)]
    count = len(ids)
    values = {
        "items": rng.integers(-40, 40, (count, DIM)) / 8,
        "stock": rng.integers(0, 3, count),
        "genre_of": rng.integers(0, GENRES, count).tolist(),
        "price": rng.normal(size=count).tolist(),
        "bias": rng.integers(-40, 40, (count, 1)) / 8,
        "sizes": rng.integers(-40, 40, (count, 2, 3)) / 8,
        "barcode": rng.integers(-(2**63), 2**63, count).tolist(),
        "facts.listed": (rng.random(count) < 0.7).tolist(),
    }
    tables = rng.permutation(list(values))[:6]
    return [{"table": str(table), "ids": ids, "values": values[table]} for table in tables]


def assert_serves(served, model):
    """Every output and every stored value is the model's own, bit for bit and in its own type."""
    outputs = served.predict(EVERY_ITEM).outputs
    with torch.no_grad():
        expected = model(**{name: torch.from_numpy(array) for name, array in EVERY_ITEM.items()})
    for name, tensor in expected.items():
        np.testing.assert_array_equal(outputs[name], tensor.numpy(), name, strict=True)
    for table in DATA_TABLES:
        stored = model.tensor(table).detach().numpy()
        np.testing.assert_array_equal(served.read(table, np.arange(ITEMS)), stored, table, strict=True)

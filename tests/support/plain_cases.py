"""Models in plain PyTorch. Each function gives a `Case`, and nothing here imports TorchRec."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional

from tests.support.parity import Case, scrambled

ROWS, DIM = 50, 8


def ids(*shape):
    return torch.randint(ROWS, shape)


class Model(nn.Module):
    """A table, a layer, and whatever `score(self, x)` does with them."""

    def __init__(self, score=lambda m, x: m.head(m.table(x)), rows=ROWS, dim=DIM, **others):
        super().__init__()
        self.table, self.head, self.score = nn.Embedding(rows, dim), nn.Linear(dim, 1), score
        for name, other in others.items():
            setattr(self, name, other)
        scrambled(self)

    def forward(self, x):
        return self.score(self, x)


class Lookups(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(ROWS, DIM, padding_idx=0)
        self.tied = nn.EmbeddingBag(ROWS, DIM, mode="mean", padding_idx=-1)
        self.tied.weight = self.items.weight
        self.largest = nn.EmbeddingBag(ROWS, DIM, mode="max", padding_idx=3)
        self.weighted = nn.EmbeddingBag(ROWS, DIM, mode="sum")
        self.bounded = nn.Embedding(ROWS, DIM, max_norm=2.0)
        self.ages, self.places, self.hashed = (nn.Embedding(rows, DIM) for rows in (4, 9, 11))
        self.register_buffer("edges", torch.tensor([-1.0, 0.0, 1.0]))

    def forward(self, item, grid, bag, weights, age):
        places = torch.arange(bag.size(1), device=self.places.weight.device)
        return {
            "shapes": self.items(item) + self.items(grid).sum((1, 2)),
            "pooled": self.tied(bag) + self.largest(bag) + self.weighted(bag, per_sample_weights=weights),
            "bounded": self.bounded(item),
            "computed": self.ages(torch.bucketize(age, self.edges)) + self.hashed(item * 31 % 11),
            "indexed": self.items.weight[bag] + self.places(places) + self.items.weight.new_ones(1),
            "chained": self.hashed(self.items(item).argmax(1)),
        }


def lookups():
    def batch(size):
        length = 2 + size % 7
        return (
            ids(size).int(),
            ids(size, 2, 3),
            ids(size, length),
            torch.rand(size, length),
            torch.randn(size),
        )

    return Case(scrambled(Lookups()), batch)


class Offsets(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.largest = nn.EmbeddingBag(ROWS, DIM), nn.EmbeddingBag(ROWS, DIM, mode="max")
        self.head = nn.Linear(DIM, 2)

    def forward(self, text, offsets):
        return self.head(self.words(text, offsets) + self.largest(text, offsets))


def offsets():
    def batch(size):
        lengths = torch.randint(4, (size,)) + 2 * (torch.arange(size) == 0)
        return ids(int(lengths.sum())), lengths.cumsum(0) - lengths

    return Case(scrambled(Offsets()), batch)


class Lengths(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.EmbeddingBag(ROWS, DIM, mode="sum", include_last_offset=True)

    def forward(self, text, lengths, scale):
        return self.words(text, functional.pad(lengths.cumsum(0), (1, 0))) * scale


def lengths():
    def batch(size):
        counts = torch.randint(2, 5, (size,))
        return ids(int(counts.sum())), counts, torch.rand(size, 1)

    return Case(scrambled(Lengths()), batch)


@dataclass(frozen=True)
class Viewer:
    id: torch.Tensor
    history: torch.Tensor


class Habits(nn.Module):
    """What people write without a thought for export."""

    def __init__(self):
        super().__init__()
        self.items, self.places = nn.Embedding(ROWS, DIM, padding_idx=0), nn.Embedding(20, DIM)
        self.attend = nn.TransformerEncoderLayer(DIM, 2, 16, batch_first=True)
        self.head = nn.Sequential(nn.Linear(2 * DIM + 1, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, viewer, context, temperature=2.0):
        device, size, length = next(self.parameters()).device, len(viewer.id), viewer.history.shape[1]
        self.calls += 1
        rows = self.items(viewer.history.to(device))
        rows *= DIM**0.5
        rows += self.places(torch.arange(length, device=device))
        later = torch.ones(length, length, dtype=torch.bool).triu(1)
        last = self.attend(rows, later)[torch.arange(size), (viewer.history != 0).sum(1) - 1]
        with torch.no_grad():
            price = context["price"].clone()
            price[context["free"]] = 0
        joined = torch.zeros(size, 2 * DIM + 1)
        joined[:, :DIM], joined[:, DIM:-1], joined[:, -1] = last, self.items(viewer.id), price
        return (self.head(joined.view(len(joined), -1)).squeeze() / temperature).sigmoid()


def habits():
    def batch(size):
        context = {"price": torch.rand(size), "free": torch.rand(size) < 0.5}
        return Viewer(ids(size), ids(size, 2 + size % 9)), context

    return Case(scrambled(Habits()), batch)


def recurrent():
    def score(model, x):
        return model.head(model.gru(model.lstm(model.table(x))[0])[1][-1])

    layers = {"gru": nn.GRU(DIM, DIM, batch_first=True), "lstm": nn.LSTM(DIM, DIM, batch_first=True)}
    return Case(Model(score, **layers), lambda size: (ids(size, 3),))


def matrix():
    """Scores every item, with the table that it also looks its history up in."""

    def score(model, x):
        return (model.table(x).mean(1) + model.users(x[:, 0])) @ model.table.weight.T

    return Case(Model(score, users=nn.Embedding(ROWS, DIM)), lambda size: (ids(size, 3),))


class Slate(nn.Module):
    """One user and any number of candidates, of which it keeps the liked ones."""

    def __init__(self):
        super().__init__()
        self.users, self.items = nn.Embedding(ROWS, DIM), nn.Embedding(ROWS, DIM)

    def forward(self, user, mood, items):
        scores = (self.users(user) * mood * self.items(items)).sum(1).to(next(self.parameters()).device)
        return scores, items[scores > 0]


def slate():
    return Case(scrambled(Slate()), lambda size: (ids(1), torch.rand(1, DIM), ids(size)))


def _in_precision(dtype, tolerance):
    wide = nn.Sequential(nn.Linear(DIM, 2048), nn.Linear(2048, DIM))
    model = Model(lambda m, x: m.head(m.wide(m.table(x["a"])) * m.table(x["b"]) * x["c"]), wide=wide).to(
        dtype
    )
    return Case(
        model, lambda n: ({"a": ids(n), "b": ids(n), "c": torch.rand(n, 1).to(dtype) / 50},), tolerance
    )


def half():
    return _in_precision(torch.float16, 5e-3)


def bfloat():
    return _in_precision(torch.bfloat16, 3e-2)


def double():
    return _in_precision(torch.float64, 1e-5)


def autocast():
    def score(model, x):
        with torch.autocast("cpu", torch.bfloat16):
            return model.head(model.table(x))

    return Case(Model(score), lambda size: (ids(size),), 3e-2)


CASES = [lookups, offsets, lengths, habits, recurrent, matrix, slate, half, bfloat, double, autocast]

"""A model that scores every item, in whatever way a test spells it."""

import torch
from torch import nn

from tests.support.parity import Case, scrambled

ITEMS, USERS, DIM, GENRES, SEEN = 700, 30, 12, 3, 4


class Retriever(nn.Module):
    """`score(model, vectors, seen, genre)` gives the outputs."""

    def __init__(self, score, items=ITEMS, dim=DIM):
        super().__init__()
        self.score = score
        self.users = nn.Embedding(USERS, dim)
        self.items = nn.Embedding(items, dim)
        self.head = nn.Linear(dim, items)
        self.head.weight = self.items.weight
        self.register_buffer("stock", torch.randint(3, (items,), dtype=torch.int32))
        self.register_buffer("price", torch.rand(items))
        self.register_buffer("genre_of", torch.randint(GENRES, (items,)))
        self.register_buffer("has_genre", torch.rand(items, GENRES) < 0.5)

    def forward(self, user, seen, genre):
        return self.score(self, self.users(user), seen, genre)


def retriever(score, items=ITEMS, dim=DIM):
    def batch(size):
        return (
            torch.randint(USERS, (size,)),
            torch.randint(items - 1, (size, SEEN)),
            torch.randint(GENRES, (size,)),
        )

    torch.manual_seed(0)
    return Case(scrambled(Retriever(score, items, dim)), batch, tolerance=1e-4)

"""The top 100 of a table of int8 rows through `Predictor.predict`, beside faiss. One thread each."""

import contextlib
from collections.abc import Iterator

import faiss
import numpy as np
import torch
from torch import nn

from benchmarks import workload
from benchmarks.measure import Contender, in_turns
from benchmarks.results import Ratio, Results, argument_parser
from tierserve.export import export
from tierserve.serving import Predictor

DIM = 64
K = 100
USERS = 256
SEEN = 100
GENRES = 10
USERS_AT_ONCE = 32
MILLION = 1_000_000


class Retriever(nn.Module):
    def __init__(self, items: int) -> None:
        super().__init__()
        self.users = nn.Embedding(USERS, DIM)
        self.items = nn.Embedding(items, DIM)
        self.register_buffer("genre_of", torch.randint(GENRES, (items,)))
        self.register_buffer("stock", torch.randint(10, (items,), dtype=torch.int32))

    def scores(self, user: torch.Tensor) -> torch.Tensor:
        return self.users(user) @ self.items.weight.T

    def forward(self, user: torch.Tensor) -> dict[str, torch.Tensor]:
        return ranked(self.scores(user))

    def filtered(
        self, user: torch.Tensor, seen: torch.Tensor, genre: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        on_offer = (self.stock > 0) & (self.genre_of == genre[:, None])
        scores = self.scores(user).masked_fill(~on_offer, -torch.inf)
        return ranked(scores.scatter(1, seen, -torch.inf))


def ranked(scores: torch.Tensor) -> dict[str, torch.Tensor]:
    best = scores.topk(K)
    return {"scores": best.values, "items": best.indices}


@contextlib.contextmanager
def serving(model: Retriever, with_filter: bool) -> Iterator[Predictor]:
    users = torch.arange(2)
    options = {}
    if with_filter:
        seen = torch.randint(model.items.num_embeddings, (2, SEEN))
        options = {"entries": {"filtered": (Retriever.filtered, (users, seen, users))}}
        options["tables"] = ["genre_of", "stock"]
    with workload.scratch() as folder:
        export(model, (users,), folder, dtype={"users": "fp32", "items": "int8"}, **options)
        with Predictor(folder, threads=1) as predictor:
            yield predictor


def user_requests(size: int) -> list[dict[str, np.ndarray]]:
    return [{"user": users} for users in np.arange(USERS).reshape(-1, size)]


def recall(found: np.ndarray, best: np.ndarray) -> float:
    shared = sum(len(np.intersect1d(one, other)) for one, other in zip(found, best, strict=True))
    return shared / best.size


def compare_with_faiss(results: Results, model: Retriever, ours: Predictor) -> None:
    rows = model.items.weight.numpy()
    vectors = model.users.weight.numpy()
    flat = faiss.IndexFlatIP(DIM)
    eight_bit = faiss.IndexScalarQuantizer(DIM, faiss.ScalarQuantizer.QT_8bit, faiss.METRIC_INNER_PRODUCT)
    eight_bit.train(rows)
    indexes = {"flat": flat, "8-bit": eight_bit}

    contenders = {"ours": Contender(ours.predict, user_requests(1))}
    for name, index in indexes.items():
        index.add(rows)
        contenders[name] = Contender(lambda vector, index=index: index.search(vector, K), vectors[:, None])
    times = in_turns(contenders, seconds=6)

    _, best = flat.search(vectors, K)
    our_recall = recall(ours.predict({"user": np.arange(USERS)}).outputs["items"], best)
    for name, index in indexes.items():
        _, found = index.search(vectors, K)
        recalls = {"Our recall": f"{our_recall:.4f}", "Peer's recall": f"{recall(found, best):.4f}"}
        ratio = Ratio(times[name] / times["ours"])
        work = f"Top {K}, against faiss's {name} index"
        results.compare("scan", work, in_ms(times["ours"]), in_ms(times[name]), ratio, recalls)


def compare_variants(results: Results, model: Retriever, ours: Predictor) -> None:
    # The items that a user has seen are those that would be the best, which is the hardest case.
    filtered = []
    for request in user_requests(1)[:USERS_AT_ONCE]:
        request |= {"genre": request["user"] % GENRES, "seen": np.zeros((1, SEEN), np.int64)}
        seen = ours.predict(request, entry="filtered").outputs["items"]
        filtered.append(request | {"seen": seen})
    found = ours.predict(filtered[0], entry="filtered").outputs["items"]
    expected = model.filtered(**{name: torch.from_numpy(value) for name, value in filtered[0].items()})
    assert recall(found, expected["items"].numpy()) > 0.9

    contenders = {
        "plain": Contender(ours.predict, user_requests(1)),
        "filtered": Contender(lambda request: ours.predict(request, entry="filtered"), filtered),
        "batch": Contender(ours.predict, user_requests(USERS_AT_ONCE)),
    }
    times = in_turns(contenders, seconds=6)
    ratio = Ratio(times["filtered"] / times["plain"], lower_is_better=True)
    work = f"Top {K} with a filter and seen items"
    results.compare("scan_variants", work, in_ms(times["filtered"]), in_ms(times["plain"]), ratio)
    work = f"Top {K}, {USERS_AT_ONCE} users at once"
    results.compare_rates("scan_variants", work, USERS_AT_ONCE / times["batch"], 1 / times["plain"])


def measure_size(results: Results, millions: int, ours: Predictor) -> None:
    seconds = in_turns({"ours": Contender(ours.predict, user_requests(1))})["ours"]
    row = {
        "Rows": f"{millions * MILLION:,}",
        "Time": in_ms(seconds),
        "For a million": in_ms(seconds / millions),
    }
    results.add_row("scan_sizes", row)


def in_ms(seconds: float) -> str:
    return f"{seconds * 1e3:.2f} ms"


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--millions", type=int, nargs="*", default=[2, 5, 10], help="the larger tables' rows")
    options = parser.parse_args()
    results = Results()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    faiss.omp_set_num_threads(1)

    model = Retriever(MILLION).requires_grad_(False)
    with serving(model, with_filter=True) as ours:
        compare_with_faiss(results, model, ours)
        compare_variants(results, model, ours)
        measure_size(results, 1, ours)
    for millions in options.millions:
        with serving(Retriever(millions * MILLION), with_filter=False) as ours:
            measure_size(results, millions, ours)
    results.save(options.save)


if __name__ == "__main__":
    main()

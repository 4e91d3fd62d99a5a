"""Tables that no module declares: bare parameters, and rows that are computed from weights alone."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.support.parity import FORMATS, Case, assert_close, assert_parity, check, scrambled
from tests.support.plain_cases import DIM, ROWS, Model, ids
from tierserve.common.errors import ExportError, TierserveError
from tierserve.export import export
from tierserve.serving import Predictor
from tierserve.streaming import Streamer

USERS = 20


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class QuotientAndRemainder(nn.Module):
    def __init__(self):
        super().__init__()
        self.quotients = nn.Parameter(torch.randn(10, DIM))
        self.remainders = nn.ParameterList([nn.Parameter(torch.randn(5, DIM))])
        self.weight = nn.Parameter(torch.randn(ROWS, DIM))
        self.users = nn.Embedding(ROWS, DIM)

    def forward(self, bag, user):
        pooled = F.embedding_bag(bag // 5, self.quotients, mode="sum")
        pooled = pooled * F.embedding_bag(bag % 5, self.remainders[0], mode="mean")
        seen = F.embedding(bag, self.weight.to(user.device)).mean(1) + self.weight[user]
        return F.linear(pooled + seen + self.users(user), self.weight)


@pytest.mark.parametrize("format", FORMATS)
def test_a_parameter_given_to_an_embedding_function_is_a_live_table(format, tmp_path):
    case = Case(QuotientAndRemainder().eval(), lambda size: (ids(size, 2 + size % 5), ids(size)), 1e-4)
    manifest = check(case, tmp_path, format=format, placement={"quotients": "ssd"}).manifest
    assert {table.name for table in manifest.tables} == {"quotients", "remainders.0", "weight", "users"}
    with Predictor(tmp_path) as served:
        with Streamer(case.model, served) as streamer:
            optimizer = torch.optim.SGD(case.model.parameters(), lr=0.1)
            case.model(*case.batch(9)).mean().backward()
            optimizer.step()
            streamer.step()
            streamer.flush()
        assert_parity(served, case, map(case.batch, (1, 30)))


class Propagation(nn.Module):
    """Users and items, each mixed with its neighbours in a graph."""

    def __init__(self):
        super().__init__()
        self.users, self.items = nn.Embedding(USERS, DIM), nn.Embedding(ROWS, DIM)
        self.layer = nn.Linear(DIM, DIM)
        links = torch.rand(USERS + ROWS, USERS + ROWS)
        self.register_buffer("graph", (links * (links < 0.2)).to_sparse())
        self.device = torch.device("cpu")
        self.written = {}
        scrambled(self)

    def propagate(self):
        layers = [torch.cat([self.users.weight, self.items.weight])]
        for _ in range(2):
            layers.append(self.layer(torch.sparse.mm(self.graph.to(self.device), layers[-1])).tanh())
        users, items = torch.stack(layers, dim=1).mean(1).split([USERS, ROWS])
        return self.written.get("all_users", users), self.written.get("all_items", items)

    def forward(self, user, history):
        all_users, all_items = self.propagate()
        return (all_users[user, :] * F.embedding(history, all_items).mean(1)).sum(1)


def recommend(model, user):
    all_users, all_items = model.propagate()
    return (all_users.index_select(0, user) @ all_items.t()).topk(5).values


def pairs(size):
    return torch.randint(USERS, (size,)), ids(size, 2 + size % 5)


@pytest.mark.parametrize("format", FORMATS)
def test_rows_that_a_graph_propagates_are_tables_of_their_own(format, tmp_path):
    trained = Propagation()
    torch.save(trained.state_dict(), tmp_path / "trained.pt")
    folder = tmp_path / "folder"
    options = {"entries": {"recommend": (recommend, pairs(4)[:1])}, "placement": {"all_users": "ssd"}}
    case = Case(Propagation(), pairs)  # with other weights, and another graph
    report = check(case, folder, trained, checkpoint=tmp_path / "trained.pt", format=format, **options)
    assert [table.name for table in report.manifest.tables] == ["all_users", "all_items"]
    note = report.manifest.notes[0]
    assert "'all_users' holds rows that were computed once, at export, from 'items', 'layer.bias'" in note
    assert "A write replaces such a finished row" in note

    with Predictor(folder) as served:
        for name, rows in zip(("all_users", "all_items"), trained.propagate(), strict=True):
            trained.written[name] = rows.detach().clone()
            trained.written[name][:10] = torch.randn(10, DIM)
            served.write(name, range(10), trained.written[name][:10])
        assert_parity(served, case, map(pairs, (1, 30)), trained)
        user = torch.arange(USERS)
        assert_close(served.predict({"user": user}, entry="recommend").outputs, recommend(trained, user))


class Messages(nn.Module):
    """Passes messages along a list of edges, in place, and keeps the result from its first call on."""

    def __init__(self):
        super().__init__()
        self.nodes, self.bias = nn.Embedding(ROWS, DIM), nn.Embedding(ROWS, 1)
        self.register_buffer("edges", torch.cat([ids(2, 200), torch.arange(ROWS).expand(2, -1)], dim=1))
        self.kept = None

    def propagate(self):
        sources, targets = self.edges
        count = int(self.edges.max()) + 1
        layers = [self.nodes(torch.arange(count))]
        for _ in range(2):
            summed = torch.zeros(count, DIM)
            summed.index_add_(0, targets, layers[-1][sources])
            summed /= 5
            layers.append(summed)
        return torch.stack(layers, dim=1)

    def forward(self, node):
        if self.kept is None:
            self.kept = self.propagate()
        return self.kept[node].mean(1) + self.propagate()[node][:, 1] + self.nodes(node) + self.bias(node)


def test_a_table_that_rows_were_computed_from_refuses_writes(tmp_path):
    report = check(Case(Messages().eval(), lambda size: (ids(size),)), tmp_path)
    assert {table.name: table.dim for table in report.manifest.tables} == {"nodes": 8, "bias": 1, "kept": 24}
    with Predictor(tmp_path) as served:
        served.write("bias", [1], [[0.0]])
        with pytest.raises(TierserveError, match="computed other rows from it"):
            served.write("nodes", [1], [[0.0] * DIM])


def test_rows_are_not_computed_from_what_predates_the_checkpoint(tmp_path):
    model = Model(lambda m, x: m.kept.tanh()[x] + (m.kept + m.table.weight)[x])
    model.kept = model.table.weight * 2
    with pytest.raises(ExportError, match="keeps 'kept'"):
        export(model, (ids(3),), tmp_path, checkpoint=Model().state_dict(), format="torch")


def test_a_sparse_product_with_a_request_is_refused_at_its_line(tmp_path):
    model = Model(lambda m, x: torch.sparse.mm(m.graph, m.table(x).T), graph=torch.eye(DIM).to_sparse())
    with pytest.raises(ExportError, match=r"test_hidden_tables\.py:\d+\. No engine has sparse"):
        export(model, (ids(3),), tmp_path)


def test_rows_that_depend_on_a_length_stay_in_the_graph(tmp_path):
    def score(model, x):
        relative = model.places[: x.shape[1]].softmax(0)
        return model.table(x) + relative[x % 2]

    model = Model(score, places=nn.Parameter(torch.randn(9, DIM)))
    report = check(Case(model, lambda size: (ids(size, 2 + size % 5),)), tmp_path)
    assert [table.name for table in report.manifest.tables] == ["table"]


def test_a_large_weight_that_stays_dense_is_warned_of(tmp_path):
    weights = {"bare": nn.Parameter(torch.zeros(2**16, DIM)), "wide": nn.Linear(DIM, 2**19, bias=False)}
    model = Model(lambda m, x: m.wide(m.table(x) + m.bare[x]).amax(1), **weights)
    indexed, wide = export(model, (ids(3),), tmp_path, format="torch").manifest.notes
    assert "'bare' of shape [65536, 8] takes 2.0 MB" in indexed
    assert "tables=['bare']" in indexed
    assert "'wide.weight' of shape [524288, 8] takes 16.0 MB" in wide

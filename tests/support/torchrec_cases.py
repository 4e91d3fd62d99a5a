"""One model of each kind that TorchRec's users write. Each function gives a `Case`."""

import torch
from torch import nn
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    JaggedTensor,
    KeyedJaggedTensor,
    KeyedTensor,
    PoolingType,
)
from torchrec.datasets.utils import Batch
from torchrec.models import deepfm, dlrm
from torchrec.models.experimental.transformerdlrm import DLRM_Transformer
from torchrec.modules import crossnet, feature_processor
from torchrec.modules.embedding_tower import EmbeddingTower, EmbeddingTowerCollection
from torchrec.modules.feature_processor_ import PositionWeightedModule, PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.regroup import KTRegroupAsDict

from tests.support.parity import Case, scrambled

ROWS, DIM, LONGEST = 50, 16, 5
fbgemm = torch.ops.fbgemm


def jagged(keys, size, weighted=False, longest=LONGEST):
    lengths = torch.randint(longest + 1, (len(keys) * size,), dtype=torch.int32)
    total = int(lengths.sum())
    weights = torch.rand(total) if weighted else None
    return KeyedJaggedTensor(list(keys), torch.randint(ROWS, (total,)), weights, lengths)


def bags(weighted=False, mean=(), **features):
    configs = [
        EmbeddingBagConfig(
            ROWS,
            DIM,
            name,
            feature_names=list(keys),
            pooling=PoolingType.MEAN if name in mean else PoolingType.SUM,
        )
        for name, keys in features.items()
    ]
    return EmbeddingBagCollection(configs, weighted)


def sequences(need_indices=False, **features):
    configs = [EmbeddingConfig(ROWS, DIM, name, feature_names=list(keys)) for name, keys in features.items()]
    return EmbeddingCollection(configs, need_indices=need_indices)


def _architecture(build):
    model = scrambled(build(bags(first="a", second="bc", mean=["second"])))
    return Case(model, lambda size: (torch.randn(size, 3), jagged("abc", size)))


def plain_dlrm():
    return _architecture(lambda tables: dlrm.DLRM(tables, 3, [DIM], [8, 1]))


def dlrm_dcn():
    return _architecture(lambda tables: dlrm.DLRM_DCN(tables, 3, [DIM], [8, 1], 1, 4))


def dlrm_projection():
    return _architecture(lambda tables: dlrm.DLRM_Projection(tables, 3, [DIM], [8, 1], [DIM], [2 * DIM]))


def dlrm_transformer():
    return _architecture(lambda tables: DLRM_Transformer(tables, 3, [DIM], [8, 1], 2, 1))


def simple_deepfm():
    return _architecture(lambda tables: deepfm.SimpleDeepFMNN(3, tables, 8, 4))


def dlrm_train():
    """Its input is a dataclass with labels, and its first output a loss over the whole batch."""
    inner = plain_dlrm()
    return Case(
        dlrm.DLRMTrain(inner.model).eval(), lambda n: (Batch(*inner.batch(n), torch.randint(2, (n,))),)
    )


class Collections(nn.Module):
    """Two tables are named 'films', 'a' reads two tables, and one table serves 'b' and 'c'."""

    def __init__(self):
        super().__init__()
        self.plain = bags(users="a", films="bc", tags="a", mean=["tags"])
        self.scored = bags(weighted=True, films="w")
        self.regroup = KTRegroupAsDict([["b", "w"], ["a@users", "b"]], ["left", "right"])
        self.head = nn.Linear(11 * DIM, 1)

    def forward(self, ids, scores):
        pooled = [self.plain(ids), self.scored(scores)]
        groups = KeyedTensor.regroup(pooled, [["w", "a@tags"], ["c", "a@users", "b"]])
        columns = [*groups, *self.regroup(pooled).values(), pooled[0]["c"], pooled[0].to_dict()["a@tags"]]
        return self.head(torch.cat(columns, 1)).squeeze()


def collections():
    return Case(
        scrambled(Collections()), lambda size: (jagged("cab", size), jagged("w", size, weighted=True))
    )


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        each = {key: PositionWeightedModule(LONGEST) for key in "ab"}
        together = PositionWeightedModuleCollection({"b": LONGEST, "c": LONGEST})
        self.sparse = nn.ModuleDict(
            {
                "each": FeatureProcessedEmbeddingBagCollection(bags(True, first="ab"), each),
                "together": FeatureProcessedEmbeddingBagCollection(
                    bags(True, second="b", third="c"), together
                ),
            }
        )
        self.head = nn.Linear(4 * DIM, 1)

    def forward(self, ids):
        return self.head(torch.cat([collection(ids).values() for collection in self.sparse.values()], 1))


def position_weighted():
    return Case(scrambled(Positions()), lambda size: (jagged("abc", size),))


class OlderPositions(nn.Module):
    def __init__(self):
        super().__init__()
        self.grouped = feature_processor.PositionWeightedProcessor({"a": LONGEST, "c": LONGEST})
        self.single = feature_processor.PositionWeightedModule({"b": LONGEST})
        self.first, self.second = bags(True, first="ac"), bags(True, second="b")

    def forward(self, ids):
        weighted = KeyedJaggedTensor.from_jt_dict(self.single({"b": ids["b"]}))
        return self.first(self.grouped(ids)).values(), self.second(weighted).values()


def older_position_weighted():
    return Case(scrambled(OlderPositions()), lambda size: (jagged("abc", size),))


class Attention(nn.Module):
    """Pads a history with FBGEMM's ops, and masks id 0 by reading the raw ids."""

    def __init__(self):
        super().__init__()
        self.history, self.candidate = sequences(films="h"), bags(offers="c")
        self.head = nn.Linear(2 * DIM, 1)

    def forward(self, ids):
        seen, film = self.history(ids)["h"], self.candidate(ids).values()
        rows = fbgemm.jagged_to_padded_dense(seen.values(), [seen.offsets()], [4], 0.0)
        mask = ids["h"].to_padded_dense(4) != 0
        attention = (rows @ film[:, :, None]).squeeze(2).masked_fill(~mask, -1e9).softmax(1)
        score = self.head(torch.cat([(attention[:, :, None] * rows).sum(1), film], 1))
        return {"score": score, "history": JaggedTensor(seen.values() * 2, lengths=seen.lengths())}


def attention():
    return Case(scrambled(Attention()), lambda size: (jagged("hc", size),))


class Longest(nn.Module):
    """Pads to the longest history of the batch, a size that depends on data."""

    def __init__(self):
        super().__init__()
        self.history = sequences(need_indices=True, films="hg")
        self.head = nn.Linear(DIM, 1)

    def forward(self, ids):
        found = self.history(ids)
        seen = found["h"]
        rows = fbgemm.jagged_2d_to_dense(seen.values(), seen.offsets(), seen.lengths().max().item())
        raw = fbgemm.jagged_1d_to_dense(found["g"].weights(), found["g"].offsets(), 3, -1)
        return self.head(rows.sum(1)), raw


def padded_to_longest():
    return Case(scrambled(Longest()), lambda size: (jagged("hg", size),))


class Rearranged(nn.Module):
    """Cuts, joins and rebuilds its KeyedJaggedTensor before the lookups."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = bags(one="a"), bags(two="bc"), bags(three="ad")

    def forward(self, ids):
        ids = ids.to(torch.device("cpu"))
        left, right = ids.permute([2, 0, 1]).split([1, 2])
        hashed = KeyedJaggedTensor(["d"], ids["b"].values() * 7 % ROWS, lengths=ids["b"].lengths())
        whole = KeyedJaggedTensor(ids.keys(), (ids.values() + 1) % ROWS, lengths=ids.lengths())
        both = KeyedJaggedTensor.from_jt_dict({"a": whole["a"], "d": hashed["d"]})
        counts = ids.lengths().view(3, ids.stride()).t()
        return self.first(left).values(), self.second(right).values(), self.third(both).values(), counts


def rearranged():
    return Case(scrambled(Rearranged()), lambda size: (jagged("bca", size),))


class Crossed(nn.Sequential):
    def forward(self, pooled):
        return super().forward(pooled.values())


def embedding_towers():
    first = Crossed(crossnet.CrossNet(DIM, 1), crossnet.VectorCrossNet(DIM, 1))
    second = Crossed(crossnet.LowRankMixtureCrossNet(DIM, 1, 2, 4))
    towers = [EmbeddingTower(bags(one="a"), first), EmbeddingTower(bags(True, two="w"), second)]
    model = scrambled(EmbeddingTowerCollection(towers))
    return Case(model, lambda size: (jagged("a", size), jagged("w", size, weighted=True)))


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.films = bags(users=["user"], seen=["seen"], mean=["seen"]), bags(films=["film"])
        self.user_mlp = nn.Sequential(nn.Linear(2 * DIM + 3, 512), nn.ReLU(), nn.Linear(512, DIM))
        self.film_mlp = nn.Linear(DIM, DIM)

    def user(self, profile, ids):
        return self.user_mlp(torch.cat([self.users(ids).values(), profile], 1))

    def forward(self, profile, ids):
        user, rows = self.user(profile, ids), self.films(ids)
        film = self.film_mlp(rows.values())
        return {"score": (user * film).sum(1), "towers": (user, film), "rows": rows, "nothing": None}


def two_towers():
    return Case(
        scrambled(TwoTowers()), lambda size: (torch.randn(size, 3), jagged(["user", "seen", "film"], size))
    )


ARCHITECTURES = [plain_dlrm, dlrm_dcn, dlrm_projection, dlrm_transformer, simple_deepfm]
OTHERS = [
    dlrm_train,
    collections,
    position_weighted,
    older_position_weighted,
    attention,
    padded_to_longest,
    rearranged,
    embedding_towers,
    two_towers,
]

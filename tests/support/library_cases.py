"""Models from two public libraries, torchfm and torch-rechub, as they come."""

import importlib
import sys
from unittest import mock

import torch

from tests.support.parity import Case, scrambled

FIELDS, DIM = [30, 20, 10], 8


def torchfm(module, name, *arguments):
    model = getattr(importlib.import_module(f"torchfm.model.{module}"), name)(FIELDS, *arguments)
    return Case(scrambled(model), lambda n: (torch.stack([torch.randint(rows, (n,)) for rows in FIELDS], 1),))


def _rechub():
    """Its trainers and data loaders import libraries that its models don't use, and that aren't installed."""
    unused = ["pandas", "sklearn", "sklearn.cluster", "sklearn.metrics", "sklearn.preprocessing"]
    stubs = {name: mock.MagicMock() for name in unused if name not in sys.modules}
    sys.modules.update(stubs)
    try:
        for part in ("ranking", "matching", "multi_task", "generative"):
            importlib.import_module(f"torch_rechub.models.{part}")
    finally:
        for name in stubs:
            del sys.modules[name]
    return sys.modules["torch_rechub"]


def rechub(build, pooling="concat"):
    """`build` takes the library's models, and features by name."""
    library = _rechub()
    kinds = library.basic.features
    features = mock.Mock(
        user=kinds.SparseFeature("user", 30, DIM),
        item=kinds.SparseFeature("item", 20, DIM),
        price=kinds.DenseFeature("price"),
        seen=kinds.SequenceFeature("seen", 20, DIM, pooling, shared_with="item", padding_idx=0),
        others=kinds.SequenceFeature("others", 20, DIM, "concat", shared_with="item"),
    )

    def batch(size):
        seen = torch.randint(1, 20, (size, 5)) * (torch.arange(5) <= torch.randint(5, (size, 1)))
        ids = {"user": torch.randint(30, (size,)), "item": torch.randint(1, 20, (size,)), "seen": seen}
        return (ids | {"price": torch.rand(size), "others": torch.randint(20, (size, 3))},)

    return Case(scrambled(build(library.models, features)), batch)


MLP = {"dims": [8]}


def torchfm_deepfm():
    return torchfm("dfm", "DeepFactorizationMachineModel", DIM, [8], 0.2)


def torchfm_xdeepfm():
    return torchfm("xdfm", "ExtremeDeepFactorizationMachineModel", DIM, [8], 0.2, [4, 4])


def torchfm_field_aware():
    return torchfm("ffm", "FieldAwareFactorizationMachineModel", 4)


def torchfm_product():
    return torchfm("pnn", "ProductNeuralNetworkModel", DIM, [8], 0.2, "outer")


def rechub_deepfm():
    return rechub(lambda m, f: m.ranking.DeepFM([f.price, f.user], [f.user, f.item], MLP))


def rechub_din():
    return rechub(lambda m, f: m.ranking.DIN([f.user], [f.seen], [f.item], MLP, MLP))


def rechub_dssm():
    return rechub(lambda m, f: m.matching.DSSM([f.user, f.seen], [f.item], MLP, MLP), "mean")


def rechub_bst():
    return rechub(lambda m, f: m.ranking.BST([f.user], [f.seen], [f.item], MLP, nhead=2))


def rechub_dcn():
    return rechub(lambda m, f: m.ranking.DCN([f.user, f.item, f.price], 1, MLP))


def rechub_youtube():
    return rechub(lambda m, f: m.matching.YoutubeDNN([f.user, f.seen], [f.item], [f.others], MLP), "mean")


def rechub_gru():
    return rechub(lambda m, f: m.matching.GRU4Rec([f.user], [f.seen], [f.item], [f.others], MLP))


def rechub_mmoe():
    return rechub(lambda m, f: m.multi_task.MMOE([f.user, f.item], ["classification"] * 2, 2, MLP, [MLP] * 2))


def _histories(size, width=5):
    """Padded with 0. The first is full, as NARM needs one to be."""
    lengths = torch.randint(1, width + 1, (size, 1))
    lengths[0] = width
    return torch.randint(1, 20, (size, width)) * (torch.arange(width) < lengths)


def rechub_stamp():
    """Without an item feature, it scores every item."""
    library = _rechub()
    seen = library.basic.features.SequenceFeature("seen", 20, DIM, "concat")
    model = library.models.matching.STAMP(seen, weight_std=0.3, emb_std=0.3)
    return Case(scrambled(model), lambda size: ({"seen": _histories(size)},))


def rechub_hstu(**options):
    sizes = {"d_model": DIM, "n_heads": 1, "n_layers": 1, "dqk": 4, "dv": 4, "max_seq_len": 8}
    model = _rechub().models.generative.HSTUModel(20, **sizes, **options)
    return Case(scrambled(model), lambda size: (_histories(size),), tolerance=1e-4)


def rechub_sasrec():
    library = _rechub()
    kind = library.basic.features.SequenceFeature
    features = [kind("seq", 20, DIM, "concat")]
    features += [kind(name, 20, DIM, "concat", shared_with="seq") for name in ("pos", "neg")]
    model = library.models.matching.SASRec(features, max_len=5)
    return Case(scrambled(model), lambda n: ({each.name: _histories(n, 5) for each in features},), 1e-4)


def rechub_narm():
    library = _rechub()
    model = library.models.matching.NARM(library.basic.features.SequenceFeature("seen", 20, DIM), 6, 0.2, 0.2)
    return Case(scrambled(model), lambda n: ({"seen": _histories(n, 3 + n % 6)},), 1e-4)


def rechub_dien():
    library = _rechub()
    kinds = library.basic.features
    user = kinds.SparseFeature("user", 30, DIM)
    item = kinds.SparseFeature("item", 20, DIM, padding_idx=0)
    seen = kinds.SequenceFeature("seen", 20, DIM, "concat", shared_with="item", padding_idx=0)
    unseen = kinds.SequenceFeature("unseen", 20, DIM, "concat", shared_with="item", padding_idx=0)

    def batch(size):
        ids = {"user": torch.randint(30, (size,)), "item": torch.randint(1, 20, (size,))}
        ids |= {"seen": _histories(size, 4), "unseen": _histories(size, 4)}
        ids["seen"][2::3] = 0  # new users
        return (ids,)

    return Case(scrambled(library.models.ranking.DIEN([user], [seen], [unseen], [item], MLP)), batch)


CASES = [
    torchfm_deepfm,
    torchfm_xdeepfm,
    torchfm_field_aware,
    torchfm_product,
    rechub_deepfm,
    rechub_din,
    rechub_dssm,
    rechub_bst,
    rechub_dcn,
    rechub_youtube,
    rechub_gru,
    rechub_mmoe,
    rechub_narm,
]

"""Small models and batches that many tests share."""

import copy

import numpy as np
import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType
from torchrec.models.dlrm import DLRM

ROWS = {"user": 1000, "film": 333, "genres": 20}
DIM = 16


def random_bags(rng, rows, size, longest=4):
    """{feature: a list of bags}, with empty bags and repeated ids."""
    return {
        name: [rng.integers(count, size=rng.integers(longest + 1)).tolist() for _ in range(size)]
        for name, count in rows.items()
    }


def kjt(bags, weights=None):
    flat = [bag for feature in bags.values() for bag in feature]
    return KeyedJaggedTensor(
        keys=list(bags),
        values=torch.tensor([id for bag in flat for id in bag], dtype=torch.int64),
        lengths=torch.tensor([len(bag) for bag in flat], dtype=torch.int32),
        weights=weights,
    )


def randomized(model, seed=0):
    """With rows large enough to matter to the scores."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, nn.Embedding | nn.EmbeddingBag):
                module.weight.copy_(torch.randn(module.weight.shape, generator=generator) / 2)
    return model.eval()


def dlrm(seed=0, bottom=(32, DIM)):
    """Tables users, films and genres (a mean), read by the features user, film and genres."""
    torch.manual_seed(seed)
    tables = [
        EmbeddingBagConfig(
            name=name.removesuffix("s") + "s",
            num_embeddings=rows,
            embedding_dim=DIM,
            feature_names=[name],
            pooling=PoolingType.MEAN if name == "genres" else PoolingType.SUM,
        )
        for name, rows in ROWS.items()
    ]
    return randomized(DLRM(EmbeddingBagCollection(tables), 3, list(bottom), [32, 1]), seed)


def dlrm_batch(size, seed=0, longest=4):
    """The model's arguments, and the same batch as a request's inputs."""
    rng = np.random.default_rng(seed)
    dense, bags = rng.normal(size=(size, 3)).astype(np.float32), random_bags(rng, ROWS, size, longest)
    return (torch.from_numpy(dense), kjt(bags)), {"dense_features": dense.tolist(), **bags}


def torchrec_quantized(model):
    from torchrec.inference.modules import quantize_inference_model

    return quantize_inference_model(copy.deepcopy(model))

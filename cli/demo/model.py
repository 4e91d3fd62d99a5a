"""A small TorchRec DLRM that scores how much a user will like a film. Copy this file for a model of your own.

    tierserve export examples/movies.py:build --checkpoint model_store/demo/trained.pt

`tierserve demo` trains it, and leaves that checkpoint.
"""

import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType
from torchrec.models.dlrm import DLRM

USERS = 20_000
FILMS = 12_000
GENRES = 32
DIM = 16


def build() -> tuple[DLRM, tuple[torch.Tensor, KeyedJaggedTensor]]:
    """Return the model, and an example of its inputs. The weights come from the checkpoint."""
    tables = [
        EmbeddingBagConfig(USERS, DIM, name="users", feature_names=["user"]),
        EmbeddingBagConfig(FILMS, DIM, name="films", feature_names=["film"]),
        EmbeddingBagConfig(GENRES, DIM, name="genres", feature_names=["genres"], pooling=PoolingType.MEAN),
    ]
    model = DLRM(
        EmbeddingBagCollection(tables),
        dense_in_features=2,
        dense_arch_layer_sizes=[32, DIM],
        over_arch_layer_sizes=[32, 1],
    )
    # Any small batch will do. Requests name their inputs as forward does, and each sparse feature by its key.
    bags = {"user": [[7], [9], [7]], "film": [[3], [4], [5]], "genres": [[1, 2], [], [0]]}
    return model, (torch.rand(3, 2), sparse_features(bags))


def sparse_features(bags: dict[str, list[list[int]]]) -> KeyedJaggedTensor:
    """Pack the ids that are given as a bag for each feature and example."""
    values = []
    lengths = []
    for feature_bags in bags.values():
        for bag in feature_bags:
            values.extend(bag)
            lengths.append(len(bag))
    return KeyedJaggedTensor(
        keys=list(bags), values=torch.tensor(values, dtype=torch.int64), lengths=torch.tensor(lengths)
    )

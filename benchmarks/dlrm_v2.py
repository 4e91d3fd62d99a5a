"""MLPerf's DLRM-v2: TorchRec's DLRM_DCN with MLPerf's layers, rows and bag sizes, and seeded weights."""

import numpy as np
import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.models.dlrm import DLRM_DCN

from benchmarks.workload import DENSE_FEATURES, NAMES, Batch

DIM = 128
# fmt: off
ROWS = (
    40_000_000, 39_060, 17_295, 7_424, 20_265, 3, 7_122, 1_543, 63, 40_000_000, 3_067_956, 405_282, 10,
    2_209, 11_938, 155, 4, 976, 14, 40_000_000, 40_000_000, 40_000_000, 590_152, 12_973, 108, 36,
)
# fmt: on
BAG_SIZES = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)
FULL_SIZE = max(ROWS)
SMALL_TABLES = 100_000  # the cap on a table's rows where the dense part is what is measured


def table_rows(max_rows: int = FULL_SIZE) -> list[int]:
    return [min(rows, max_rows) for rows in ROWS]


def model(max_rows: int = FULL_SIZE, device: str = "cpu") -> DLRM_DCN:
    """Build the model with its tables on `device`, which may be "meta".

    The dense layers are on the CPU, and their weights are the same whatever the tables are.
    """
    configs = []
    for name, rows in zip(NAMES, table_rows(max_rows), strict=True):
        config = EmbeddingBagConfig(
            rows, DIM, name, feature_names=[name], weight_init_min=-0.05, weight_init_max=0.05
        )
        configs.append(config)
    torch.manual_seed(0)
    tables = EmbeddingBagCollection(configs, device=torch.device(device))
    torch.manual_seed(1)
    return DLRM_DCN(
        tables,
        dense_in_features=DENSE_FEATURES,
        dense_arch_layer_sizes=[512, 256, DIM],
        over_arch_layer_sizes=[1024, 1024, 512, 256, 1],
        dcn_num_layers=3,
        dcn_low_rank_dim=512,
    )


def batch_of(ids: list[np.ndarray], rng: np.random.Generator) -> Batch:
    """`ids` has an array for each table, of shape [examples, that table's bag size]."""
    size = len(ids[0])
    values = np.concatenate([table_ids.ravel() for table_ids in ids])
    lengths = np.repeat(np.array(BAG_SIZES, np.int32), size)
    sparse = KeyedJaggedTensor(NAMES, torch.from_numpy(values), lengths=torch.from_numpy(lengths))
    dense = torch.from_numpy(rng.random((size, DENSE_FEATURES), np.float32))
    return Batch(dense, sparse)


def uniform_batch(size: int, rng: np.random.Generator, max_rows: int = FULL_SIZE) -> Batch:
    ids = []
    for rows, bag_size in zip(table_rows(max_rows), BAG_SIZES, strict=True):
        ids.append(rng.integers(rows, size=(size, bag_size)))
    return batch_of(ids, rng)

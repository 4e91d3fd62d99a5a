"""Small models trained on two ranks with DistributedModelParallel, and every kind of checkpoint of them."""

from functools import cache
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed import sharding_plan as plans
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingEnv, ShardingPlan
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.modules.mc_modules import (
    LFU_EvictionPolicy,
    ManagedCollisionCollection,
    MCHManagedCollisionModule,
)

from tests.support.ranks import spawn_ranks

DIM = 8
ROWS = {"whole": 20, "rows": 31, "columns": 22, "copies": 13}
# Table -> input_hash_size: ids go to ranks by range below it, and by remainder outside.
HASH_SIZES = {"wide": 2**63 - 1, "narrow": 1001, "unbounded": 0}
SLOTS = 41
CPU, META = torch.device("cpu"), torch.device("meta")


def _configs(rows):
    return [
        EmbeddingBagConfig(name=name, num_embeddings=count, embedding_dim=DIM, feature_names=[name])
        for name, count in rows.items()
    ]


class Mixed(nn.Module):
    """One table for each way to shard."""

    def __init__(self, device=META):
        super().__init__()
        self.sparse = EmbeddingBagCollection(_configs(ROWS), device=device)
        self.top = nn.Linear(DIM * len(ROWS), 1)

    def forward(self, features):
        pooled = self.sparse(features)
        return self.top(torch.cat([pooled[name] for name in ROWS], dim=1))


class RawIds(nn.Module):
    """Managed-collision tables."""

    def __init__(self, device=META):
        super().__init__()
        configs = _configs(dict.fromkeys(HASH_SIZES, SLOTS))
        modules = {
            name: MCHManagedCollisionModule(SLOTS, device, LFU_EvictionPolicy(), 2, input_hash_size=size)
            for name, size in HASH_SIZES.items()
        }
        self.sparse = ManagedCollisionEmbeddingBagCollection(
            EmbeddingBagCollection(configs, device=device), ManagedCollisionCollection(modules, configs)
        )
        self.top = nn.Linear(DIM * len(HASH_SIZES), 1)

    def pooled(self, features):
        pooled, _ = self.sparse(features)
        return torch.cat([pooled[name] for name in HASH_SIZES], dim=1)

    def forward(self, features):
        return self.top(self.pooled(features))


def one_id_a_bag(ids):
    """A batch from {feature: ids}."""
    values = torch.cat(list(ids.values()))
    return KeyedJaggedTensor(list(ids), values, lengths=torch.ones(len(values), dtype=torch.int32))


def every_row():
    return {name: torch.arange(max(ROWS.values())) % rows for name, rows in ROWS.items()}


def raw_ids(seed, count):
    """Small and huge ids of both signs."""
    generator = torch.Generator().manual_seed(seed)
    small = torch.randint(-200, 1400, (count // 2,), generator=generator)
    huge = torch.randint(-(2**63), 2**63 - 1, (count - count // 2,), generator=generator)
    return torch.cat([small, huge])


def trained_and_unseen_ids():
    edges = torch.tensor([0, -1, 500, 501, 1000, 1001, 1002, 1003, 2**62 - 1, 2**62, 2**63 - 2, -(2**63)])
    return torch.cat([raw_ids(0, 24), raw_ids(1, 24), edges, raw_ids(2, 1000)])


@cache
def trained(base: Path) -> Path:
    """Train once for all tests. It holds `mixed/`, `dtensors/` and `raw/` (see `_save`), and `mesh/`."""
    folder = base / "sharded"
    spawn_ranks(_train_all, folder)
    return folder


def _train_all(rank, folder):
    torch.manual_seed(0)
    _train_mixed(rank, folder / "mixed", dtensors=False)
    _train_mixed(rank, folder / "dtensors", dtensors=True)
    _train_raw(rank, folder / "raw")
    _save_on_mesh(rank, folder / "mesh")


def _train_mixed(rank, folder, dtensors):
    plan = {
        "whole": plans.table_wise(rank=1),
        "rows": plans.row_wise(),
        "columns": plans.column_wise(ranks=[1, 0]),
        "copies": plans.data_parallel(),
    }
    sharder = EmbeddingBagCollectionSharder(fused_params={"learning_rate": 0.1})
    model = _shard(Mixed(), plan, sharder, dtensors)
    optimizer = _train(model, one_id_a_bag({name: ids.roll(rank) for name, ids in every_row().items()}))
    batch = one_id_a_bag(every_row())
    with torch.no_grad():
        pooled = model.module.sparse(batch)
        served = {name: pooled[name][:rows].clone() for name, rows in ROWS.items()}
        _save(rank, folder, model, optimizer, {**served, "output": model(batch)})


def _train_raw(rank, folder):
    sharder = ManagedCollisionEmbeddingBagCollectionSharder()
    model = _shard(RawIds(), dict.fromkeys(HASH_SIZES, plans.row_wise(compute_kernel="fused")), sharder)
    optimizer = _train(model, one_id_a_bag(dict.fromkeys(HASH_SIZES, raw_ids(rank, 24))))
    batch = one_id_a_bag(dict.fromkeys(HASH_SIZES, trained_and_unseen_ids()))
    with torch.no_grad():
        served = dict(zip(HASH_SIZES, model.module.pooled(batch).split(DIM, dim=1), strict=True))
        _save(rank, folder, model, optimizer, {**served, "output": model(batch)})


def _shard(model, plan, sharder, dtensors=False):
    tables = plans.construct_module_sharding_plan(
        model.sparse, plan, sharder=sharder, local_size=2, world_size=2, device_type="cpu"
    )
    env = ShardingEnv(2, dist.get_rank(), dist.group.WORLD, output_dtensor=dtensors)
    return DistributedModelParallel(model, env, CPU, ShardingPlan({"sparse": tables}), [sharder])


def _train(model, batch):
    dense = [weight for weight in model.parameters() if weight.requires_grad and weight.is_leaf]
    optimizer = torch.optim.SGD(dense, lr=0.1, momentum=0.9)
    for _ in range(5):
        optimizer.zero_grad()
        (model(batch) - 1).square().mean().backward()
        optimizer.step()
    model.eval()
    return optimizer


def _save(rank, folder, model, optimizer, served):
    """`ranks/rank{0,1}.pt`, `dcp/`, and in `served.pt` what the sharded model gives in eval mode."""
    (folder / "ranks").mkdir(parents=True, exist_ok=True)
    state = {"model": model.state_dict(), "fused": model.fused_optimizer.state_dict(), "step": 5}
    torch.save({**state, "optimizer": optimizer.state_dict()}, folder / "ranks" / f"rank{rank}.pt")
    dcp.save(state, checkpoint_id=folder / "dcp")
    if rank == 0:
        torch.save(served, folder / "served.pt")


def _save_on_mesh(rank, folder):
    """DTensors as torch itself makes them, for FSDP or tensor parallelism."""
    folder.mkdir(parents=True, exist_ok=True)
    mesh = init_device_mesh("cpu", (2,))
    placements = {"rows": Shard(0), "columns": Shard(1), "copies": Replicate()}
    weight = torch.arange(35.0).view(7, 5)
    state = {name: distribute_tensor(weight, mesh, [placement]) for name, placement in placements.items()}
    torch.save(state, folder / f"rank{rank}.pt")

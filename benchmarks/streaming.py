"""What a Streamer adds to a training step, and how soon a step's rows are served.

    python -m benchmarks.streaming

dlrm-26 trains on one CPU thread, under DistributedModelParallel with fused row-wise Adagrad, beside a real
server with one worker. Blocks of steps with and without the Streamer take turns. The delay runs from the end
of an optimizer's step to the answer of the first prediction that reflects that step's rows.
"""

import argparse
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan

from benchmarks import workload
from benchmarks.workload import DENSE, NAMES, Batch, Zipf, dlrm
from tierserve.export import export
from tierserve.serving import Client
from tierserve.serving.servers.torchserve.server import Server
from tierserve.streaming import Streamer

BLOCK_STEPS, WARM_STEPS = 5, 20
RNG = np.random.default_rng(0)


def batch(size: int, rows: int, marker: int | None = None, zipf: Zipf | None = None) -> Batch:
    """A marker names a step: the first table's other ids then come from its upper half."""
    ids = zipf.draw(len(NAMES), size) if zipf else RNG.integers(rows, size=(len(NAMES), size))
    if marker is not None:
        ids[0] = rows // 2 + ids[0] // 2
        ids[0, 0] = marker
    return workload.batch(size, RNG, ids=ids)


class Trainer:
    def __init__(self, rows: int) -> None:
        self.rows = rows
        model = dlrm(rows, "meta")
        fused = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.01}
        sharder = EmbeddingBagCollectionSharder(fused)
        whole = dict.fromkeys(NAMES, sharding_plan.table_wise(0, compute_kernel="fused"))
        tables = model.sparse_arch.embedding_bag_collection
        plan = sharding_plan.construct_module_sharding_plan(tables, whole, sharder, 1, 1, "cpu")
        plan = ShardingPlan({"sparse_arch.embedding_bag_collection": plan})
        self.model = DistributedModelParallel(model, None, torch.device("cpu"), plan, [sharder])
        dense = [weight for name, weight in self.model.named_parameters() if "sparse_arch" not in name]
        self.optimizer = torch.optim.SGD(dense, lr=0.01)

    def step(self, inputs: Batch) -> None:
        self.optimizer.zero_grad()
        logits = self.model(*inputs)
        torch.nn.functional.binary_cross_entropy_with_logits(logits, inputs[0][:, :1].round()).backward()
        self.optimizer.step()

    def timed_block(self, size: int, streamer: Streamer | None = None) -> list[float]:
        seconds = []
        for inputs in [batch(size, self.rows) for _ in range(BLOCK_STEPS)]:
            started = time.perf_counter()
            self.step(inputs)
            if streamer:
                streamer.step()
            seconds.append(time.perf_counter() - started)
        return seconds


def overhead(trainer: Trainer, client: Client, size: int, blocks: int) -> None:
    """Each block is compared with the one before it, since the machine's speed drifts."""
    print(f"| batch {size:,} | median step, ms | with no Streamer, ms | added |\n" + "|---" * 4 + "|")
    trainer.timed_block(size)
    for case, every_steps in [("tracking", BLOCK_STEPS + 1), ("tracking and sending", 1)]:
        plain, streamed = [], []
        for _ in range(blocks):
            plain.append(np.median(trainer.timed_block(size)))
            streamer = Streamer(trainer.model, client, every_steps=every_steps)
            streamed.append(np.median(trainer.timed_block(size, streamer)))
            if every_steps == 1:
                streamer.flush()
            streamer.close()
        added = np.median(np.divide(streamed, plain)) - 1
        print(f"| {case} | {1e3 * np.median(streamed):.1f} | {1e3 * np.median(plain):.1f} | {added:+.1%} |")


class Probe:
    """A target that, once a write is acknowledged, asks for a prediction and notes the steps now served."""

    def __init__(self, client: Client, markers: int, pool: ThreadPoolExecutor) -> None:
        self._client, self._markers, self._pool = client, markers, pool
        self._inputs = dict.fromkeys(NAMES, np.zeros(1, np.int64))
        self._inputs["dense_features"] = np.zeros((1, DENSE), np.float32)
        self.describe = client.describe
        self.served_at = np.full(markers, np.nan)

    def apply(self, upsert: list[dict[str, Any]], id: str, export: str) -> int:
        version = self._client.apply(upsert=upsert, id=id, export=export)
        for ids in (change["ids"] for change in upsert if change["table"] == NAMES[0]):
            self._pool.submit(self._predict, ids[ids < self._markers], version)
        return version

    def _predict(self, steps: np.ndarray, version: int) -> None:
        if self._client.predict(self._inputs).version >= version:
            self.served_at[steps] = time.perf_counter()


def delay(trainer: Trainer, client: Client, size: int, steps: int, zipf: Zipf | None) -> None:
    stepped_at = []
    with ThreadPoolExecutor(1) as pool:
        probe = Probe(client, WARM_STEPS + steps, pool)
        with Streamer(trainer.model, probe) as streamer:
            for marker in range(WARM_STEPS + steps):
                trainer.step(batch(size, trainer.rows, marker, zipf))
                stepped_at.append(time.perf_counter())
                streamer.step()
    delays_ms = 1e3 * (probe.served_at - stepped_at)[WARM_STEPS:]
    if np.isnan(delays_ms).any():
        raise SystemExit("Some step's rows were never seen by a prediction.")
    figures = [1e3 * np.median(np.diff(stepped_at)), *np.percentile(delays_ms, [50, 99, 100])]
    print(f"| {'Zipf 1.05' if zipf else 'uniform'} | {steps:,} |", *(f"{figure:.1f} |" for figure in figures))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=200_000, help="in each table")
    parser.add_argument("--blocks", type=int, default=100, help=f"of {BLOCK_STEPS} steps, for the overhead")
    parser.add_argument("--steps", type=int, default=3000, help="for the delay")
    parser.add_argument("--folder", type=Path, default=Path(), help="on a disk, not in tmpfs")
    options = parser.parse_args()
    if WARM_STEPS + options.steps > options.rows // 2:
        parser.error(f"--steps may be at most half of --rows, less {WARM_STEPS}")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        export(dlrm(options.rows, "cpu"), batch(4, options.rows), folder := Path(scratch, "dlrm"))
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        trainer = Trainer(options.rows)
        with (
            Server(folder, port=0, workers=1) as server,
            Client(server.url, server.name, write_key=server.write_key) as client,
        ):
            overhead(trainer, client, 2048, options.blocks)
            print("\n| ids, batch 256 | steps | median step, ms | served after, ms: p50 | p99 | most |")
            print("|---" * 6 + "|")
            for zipf in (None, Zipf(options.rows, RNG)):
                delay(trainer, client, 256, options.steps, zipf)
        dist.destroy_process_group()


if __name__ == "__main__":
    main()

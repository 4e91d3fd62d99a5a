"""What a Streamer adds to a training step, and how soon a step's rows are served.

    python -m benchmarks.streaming --blocks 100 --steps 3000

dlrm-26 trains on one CPU thread, under DistributedModelParallel with fused row-wise Adagrad, beside a real
server with one worker. Blocks of steps with and without the Streamer take turns. The delay runs from the end
of an optimizer's step to the answer of the first prediction that reflects that step's rows.
"""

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
from benchmarks.results import Results, Row, argument_parser
from benchmarks.workload import DENSE_FEATURES, NAMES, TABLES, Batch, Zipf
from tierserve.serving import Client
from tierserve.serving.launcher import Server
from tierserve.streaming import Streamer

OVERHEAD_BATCH = 2048
BLOCK_STEPS = 5
DELAY_BATCH = 256
WARM_UP_STEPS = 20
RNG = np.random.default_rng(0)


class Trainer:
    def __init__(self, rows: int) -> None:
        self.rows = rows
        model = workload.dlrm(rows, "meta")
        sharder = EmbeddingBagCollectionSharder(
            {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.01}
        )
        tables_plan = sharding_plan.construct_module_sharding_plan(
            model.sparse_arch.embedding_bag_collection,
            dict.fromkeys(NAMES, sharding_plan.table_wise(0, compute_kernel="fused")),
            sharder,
            local_size=1,
            world_size=1,
            device_type="cpu",
        )
        plan = ShardingPlan({"sparse_arch.embedding_bag_collection": tables_plan})
        self.model = DistributedModelParallel(
            model, device=torch.device("cpu"), plan=plan, sharders=[sharder]
        )
        dense = [weight for name, weight in self.model.named_parameters() if "sparse_arch" not in name]
        self.optimizer = torch.optim.SGD(dense, lr=0.01)

    def step(self, batch: Batch) -> None:
        self.optimizer.zero_grad()
        labels = batch.dense[:, :1].round()
        torch.nn.functional.binary_cross_entropy_with_logits(self.model(*batch), labels).backward()
        self.optimizer.step()

    def time_block(self, streamer: Streamer | None = None) -> float:
        """Return the median seconds of a step in one block."""
        batches = [workload.uniform_batch(OVERHEAD_BATCH, RNG, rows=self.rows) for _ in range(BLOCK_STEPS)]
        seconds = []
        for batch in batches:
            started = time.perf_counter()
            self.step(batch)
            if streamer:
                streamer.step()
            seconds.append(time.perf_counter() - started)
        return float(np.median(seconds))


def overhead(trainer: Trainer, client: Client, pairs: int, sending: bool) -> Row:
    """Each block is compared with the one before it, since the machine's speed drifts."""
    every_steps = 1 if sending else BLOCK_STEPS + 1
    plain_s = []
    streamed_s = []
    for _ in range(pairs):
        plain_s.append(trainer.time_block())
        streamer = Streamer(trainer.model, client, every_steps=every_steps)
        streamed_s.append(trainer.time_block(streamer))
        if sending:
            streamer.flush()
        streamer.close()

    added = np.divide(streamed_s, plain_s) - 1
    low, median, high = np.percentile(added, [25, 50, 75])
    return {
        "Pairs of blocks": str(pairs),
        "A step with a `Streamer`": f"{1e3 * np.median(streamed_s):.0f} ms",
        "Without": f"{1e3 * np.median(plain_s):.0f} ms",
        "Added": f"**{median:+.1%}**",
        "Middle half of the pairs": f"{low:+.1%} to {high:+.1%}",
    }


def marked_batch(step: int, rows: int, zipf: Zipf | None) -> Batch:
    """The first id of the first table is the step's number. Its other ids come from its upper half."""
    shape = (TABLES, DELAY_BATCH)
    ids = zipf.draw(*shape) if zipf else RNG.integers(rows, size=shape)
    ids[0] = rows // 2 + ids[0] // 2
    ids[0, 0] = step
    return workload.batch_of(ids, RNG)


class Probe:
    """A Streamer's target that follows each write with a prediction, and notes when each step is served."""

    def __init__(self, client: Client, steps: int, pool: ThreadPoolExecutor) -> None:
        self._client = client
        self._pool = pool
        self._inputs = dict.fromkeys(NAMES, np.zeros(1, np.int64))
        self._inputs["dense_features"] = np.zeros((1, DENSE_FEATURES), np.float32)
        self.served_at = np.full(steps, np.nan)

    def describe(self) -> dict[str, Any]:
        return self._client.describe()

    def apply(self, upsert: list[dict[str, Any]], id: str, export: str) -> int:
        version = self._client.apply(upsert=upsert, id=id, export=export)
        for change in upsert:
            if change["table"] == NAMES[0]:
                ids = change["ids"]
                steps = ids[ids < len(self.served_at)]
                self._pool.submit(self._predict, steps, version)
        return version

    def _predict(self, steps: np.ndarray, version: int) -> None:
        if self._client.predict(self._inputs).version >= version:
            self.served_at[steps] = time.perf_counter()


def delay(trainer: Trainer, client: Client, steps: int, zipf: Zipf | None) -> Row:
    stepped_at = []
    with ThreadPoolExecutor(1) as pool:
        probe = Probe(client, WARM_UP_STEPS + steps, pool)
        with Streamer(trainer.model, probe) as streamer:
            for step in range(WARM_UP_STEPS + steps):
                trainer.step(marked_batch(step, trainer.rows, zipf))
                stepped_at.append(time.perf_counter())
                streamer.step()

    delays_ms = 1e3 * (probe.served_at - stepped_at)[WARM_UP_STEPS:]
    if np.isnan(delays_ms).any():
        raise SystemExit("Some step's rows were never seen by a prediction.")
    return {
        "Steps": f"{steps:,}",
        "A step takes": f"{1e3 * np.median(np.diff(stepped_at)):.0f} ms",
        "Served after: p50": f"{np.median(delays_ms):.0f} ms",
        "p99": f"**{np.percentile(delays_ms, 99):.0f} ms**",
        "Most": f"{delays_ms.max():.0f} ms",
    }


def measure_all(trainer: Trainer, client: Client, pairs: int, steps: int) -> Results:
    results = Results()
    trainer.time_block()  # to warm up
    row = overhead(trainer, client, pairs, sending=False)
    results.add_row("streaming_cost", {"Work": "Tracking"} | row)
    row = overhead(trainer, client, max(1, pairs // 2), sending=True)  # a larger effect needs fewer pairs
    results.add_row("streaming_cost", {"Work": "Tracking, and sending at every step"} | row)

    row = delay(trainer, client, steps, zipf=None)
    results.add_row("streaming_delay", {"Ids": "Uniform"} | row)
    row = delay(trainer, client, steps, Zipf(trainer.rows, RNG))
    results.add_row("streaming_delay", {"Ids": "Zipf 1.05"} | row)
    return results


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--rows", type=int, default=workload.ROWS, help="in each table")
    parser.add_argument("--blocks", type=int, default=16, help=f"pairs of {BLOCK_STEPS}-step blocks")
    parser.add_argument("--steps", type=int, default=400, help="for the delay")
    parser.add_argument("--folder", type=Path, default=Path(), help="on a disk, not in tmpfs")
    options = parser.parse_args()
    if WARM_UP_STEPS + options.steps > options.rows // 2:
        parser.error(f"--steps may be at most half of --rows, less {WARM_UP_STEPS}")

    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        folder = workload.exported(workload.dlrm(options.rows), Path(scratch, "dlrm"))
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        trainer = Trainer(options.rows)
        with (
            Server(folder, port=0, workers=1) as server,
            Client(server.url, server.name, write_key=server.write_key) as client,
        ):
            results = measure_all(trainer, client, options.blocks, options.steps)
        dist.destroy_process_group()
    results.save(options.save)


if __name__ == "__main__":
    main()

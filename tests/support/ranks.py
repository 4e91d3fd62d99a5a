"""Run a function on several CPU ranks over gloo, as a real sharded training job does."""

import os
import tempfile
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def spawn_ranks(function, *args, world_size=2):
    """Call `function(rank, *args)` in each of `world_size` new processes, inside a process group.

    `function` must be importable by name, so keep it in `tests.support`. A rank's failure is raised here.
    """
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(_run_rank, (world_size, f"{folder}/rendezvous", function, args), nprocs=world_size)


def _run_rank(rank, world_size, rendezvous, function, args):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", f"file://{rendezvous}", timeout=timedelta(minutes=3), rank=rank, world_size=world_size
    )
    try:
        function(rank, *args)
        dist.barrier()
    finally:
        dist.destroy_process_group()

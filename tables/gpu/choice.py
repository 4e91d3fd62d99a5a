"""Which kernel a GPU gets: Triton's if it compiles there and gives the right answers, else ATen's."""

import itertools
import logging
from collections.abc import Callable

import numpy as np
import torch

from tierserve.tables.formats import FORMATS
from tierserve.tables.gpu import aten
from tierserve.tables.gpu.copies import send
from tierserve.tables.kernels.records import DROPPED, JOB, POOLING, SEQUENCE, ZEROS, Records

log = logging.getLogger("tierserve")
Pool = Callable[..., torch.Tensor]
_DIM = 70  # more than one tile, and no multiple of a byte's codes


def choose_pool(device: torch.device) -> Pool:
    """Trying the kernel compiles it, so no request waits for that."""
    try:
        from tierserve.tables.gpu import batched

        torch.testing.assert_close(_trial(batched.pool, device), _trial(aten.pool, device), rtol=1e-4, atol=0)
    except Exception as error:  # no Triton, no C compiler for its launcher, a card that is too old, ...
        log.warning(
            "Lookups on %s use ATen ops, which launch many kernels a table, since the Triton kernel can't be "
            "used (%s: %s). It needs the triton that suits this torch, and a C compiler.",
            device,
            type(error).__name__,
            " ".join(str(error).split())[:300],
        )
        return aten.pool
    return batched.pool


def _trial(pool: Pool, device: torch.device) -> torch.Tensor:
    stored = np.random.default_rng(0).integers(48, 64, 512, np.uint8)  # positive and finite in any format
    offsets, places = np.array([0, 0, 1, 5]), np.array([4, 0, ZEROS, DROPPED, 68])
    weights = np.arange(1, 6, dtype=np.float32)
    jobs, size = _trial_jobs(len(offsets) - 1, len(places))
    buffer, *sent = send([stored, jobs.view(np.int64), offsets, weights, places], device)
    return pool(buffer, jobs, *sent, size).cpu()


def _trial_jobs(bags: int, ids: int) -> tuple[Records, int]:
    """Every format and pooling, over the same ids."""
    kinds = list(itertools.product(FORMATS.values(), POOLING.values()))
    jobs = np.zeros(len(kinds), JOB)
    jobs["bits"], jobs["pooling"] = [form.bits for form, _ in kinds], [pooling for _, pooling in kinds]
    jobs["dim"], jobs["width"], jobs["bags"], jobs["ids"] = _DIM, _DIM, bags, ids
    jobs["weighted"] = np.arange(len(jobs)) % 2
    jobs["out_rows"] = np.where(jobs["pooling"] == SEQUENCE, ids, bags)
    jobs["out_start"] = _DIM * (jobs["out_rows"].cumsum() - jobs["out_rows"])
    return jobs, _DIM * int(jobs["out_rows"].sum())

"""Lookups in RAM on dlrm-26, id checks included, beside FBGEMM's CPU TBE. One thread each."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import workload
from benchmarks.measure import in_turns, report_times
from tierserve.serving.folder.generations import read_manifest
from tierserve.serving.inputs.features import checked_bags
from tierserve.serving.runtime.tiers import Tiers
from tierserve.serving.settings import Settings
from tierserve.tables.lookup import Lookups

CASES = [(1, 1, 4), (32, 1, 1.4), (256, 1, 1.4), (256, 20, 1.4)]  # batch, ids a bag, goal


class Ours:
    """The lookup step of an exported folder, from ids and lengths to pooled rows."""

    def __init__(self, folder: Path, state: Path | None = None) -> None:
        manifest = read_manifest(folder)
        self.tiers = Tiers(manifest, Settings(str(folder), state and str(state), threads=1), {})
        self.tiers.view.files.preload().join()
        (group,) = manifest.entries["main"].submodules[0].steps[0].groups
        self._lookups = Lookups(self.tiers.view, [group.lookups], range(26))

    def __call__(self, given: tuple[Any, Any, Any]) -> Any:
        ids, lengths, spans = given
        bags = checked_bags("ids", ids, lengths, None, spans)
        return self.tiers.host.run(self.tiers.follower.view, self._lookups, bags)[0]

    @staticmethod
    def inputs(batches: list[workload.Batch]) -> list[tuple[Any, Any, Any]]:
        size = len(batches[0][0])
        spans = np.array([[number * size, size] for number in range(26)])
        return [(sparse.values().numpy(), sparse.lengths().long().numpy(), spans) for _, sparse in batches]


def main() -> None:
    torch.set_num_threads(1)
    model = workload.dlrm()
    for dtype in workload.TORCH_DTYPES:
        with workload.scratch() as folder, torch.inference_mode():
            with torch.inference_mode(False):
                ours = Ours(workload.exported(model, folder, dtype=dtype, format="torch"))
                (tbe,) = workload.quantized(model, dtype).sparse_arch.embedding_bag_collection.tbes
            for size, bag, goal in CASES:
                batches = workload.batches(size, bag)
                mine, theirs = (
                    Ours.inputs(batches),
                    [(s.values().int(), s.offsets().int()) for _, s in batches],
                )
                np.testing.assert_allclose(ours(mine[0]), tbe(*theirs[0]), atol=1e-5)
                times = in_turns({"ours": (ours, mine), "peer": (lambda given, tbe=tbe: tbe(*given), theirs)})
                work = f"Lookup, {dtype}, batch {size}" + f", {bag} ids a bag" * (bag > 1)
                report_times(work, times["ours"], times["peer"], goal)


if __name__ == "__main__":
    main()

"""The step that scans a table. It runs on the host, and each GPU scores the rows that it holds."""

import numpy as np

from tierserve.serving.folder.manifest import ScanStep, Submodule
from tierserve.serving.runtime.boundary import Boundary
from tierserve.serving.runtime.tiers import Tiers
from tierserve.serving.runtime.values import Values
from tierserve.tables.scan.scanner import Scanner


class TableScan:
    def __init__(
        self, step: ScanStep, submodule: Submodule, boundary: Boundary, tiers: Tiers, threads: int
    ) -> None:
        self.submodule = submodule.name
        self._step = step
        self._tiers = tiers
        self._inputs = boundary.arrivals(step.inputs, submodule.name)
        self._scanner = Scanner(tiers.view, step.scan, tiers.gpus, threads)
        self._constants = {}
        for name, stored in step.constants.items():
            data = tiers.follower.store.exported.read(stored.file)
            self._constants[name] = np.frombuffer(data, stored.dtype).reshape(stored.shape)

    def run(self, values: Values) -> None:
        given = dict(zip(self._inputs.names, values.on_host(self._inputs), strict=True))
        results = self._scanner.run(self._tiers.view, given[self._step.queries], given | self._constants)
        values.update(zip(self._step.outputs, results, strict=True))

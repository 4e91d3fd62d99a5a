"""One generation, loaded: its rows, and a program for each entry."""

import contextlib
from collections import Counter
from collections.abc import Hashable, Sequence

from tierserve.common.errors import RequestError, ShardError, TierserveError, UnknownIdError, choices, shown
from tierserve.serving.folder.manifest import MAIN, Manifest
from tierserve.serving.inputs.batch import Batch
from tierserve.serving.messages import Prediction, Query
from tierserve.serving.runtime.program import Program
from tierserve.serving.runtime.tiers import Tiers

Result = Prediction | TierserveError


class Model:
    """One call at a time."""

    def __init__(self, manifest: Manifest, tiers: Tiers, threads: int) -> None:
        self.manifest, self.tiers = manifest, tiers
        self.seconds: Counter[str] = Counter()
        self.batches = self.examples = 0
        self.programs = {
            name: Program(e, tiers, threads, self.seconds) for name, e in manifest.entries.items()
        }

    def try_example(self) -> None:
        """Run every entry. This raises if predictions don't work, and compiles what they need."""
        for program in self.programs.values():
            batch = program.parse(Query(program.entry.example))
            # Other requests work even if the example's ids were deleted, or their host is down.
            with contextlib.suppress(UnknownIdError, ShardError):
                program.run(batch)
                if not program.entry.unmergeable and 2 * batch.size <= program.max_merged:
                    program.run_merged([batch, batch])

    def predict_many(self, queries: Sequence[Query]) -> list[Result]:
        """All at one version. A query that fails does so alone."""
        results: dict[int, Result] = {}
        groups: list[tuple[Program, dict[int, Batch]]] = []
        filling: dict[Hashable, tuple[dict[int, Batch], int]] = {}
        for number, query in enumerate(queries):
            try:
                program = self._program(query.entry)
                batch = program.parse(query)
            except RequestError as error:
                results[number] = error
                continue
            key = program.merge_key(batch) if len(queries) > 1 else None
            group, size = filling.get((program, key), ({}, 0))
            if key is None or not group or size + batch.size > program.max_merged:
                group, size = {}, 0
                groups.append((program, group))
            group[number] = batch
            filling[program, key] = group, size + batch.size
        for program, group in groups:
            results.update(zip(group, self._run(program, list(group.values())), strict=True))
        return [results[number] for number in range(len(queries))]

    def _run(self, program: Program, batches: list[Batch]) -> list[Result]:
        try:
            outputs = program.run_merged(batches)
        except TierserveError as error:
            if len(batches) == 1:
                return [error]
            half = len(batches) // 2  # find the request at fault
            return self._run(program, batches[:half]) + self._run(program, batches[half:])
        self.batches += 1
        self.examples += sum(batch.size for batch in batches)
        return [Prediction(each, self.tiers.view.version) for each in outputs]

    def _program(self, entry: object) -> Program:
        name = MAIN if entry is None else entry
        if not isinstance(name, str) or name not in self.programs:
            raise RequestError(f"There is no entry {shown(name)}. {choices(str(name), self.programs)}")
        return self.programs[name]

"""One generation, loaded. It scores many requests together, and is where a failing one is isolated."""

import contextlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tierserve.common.errors import RequestError, ShardError, UnknownIdError, choices, shown
from tierserve.serving.folder.manifest import MAIN, Manifest
from tierserve.serving.inputs.batch import Batch
from tierserve.serving.messages import Prediction, Query
from tierserve.serving.runtime.freshness import check_min_version
from tierserve.serving.runtime.program import Program
from tierserve.serving.runtime.tiers import Tiers

Result = Prediction | Exception  # a TierserveError, unless the request has met a bug


class _Checked(NamedTuple):
    number: int  # its place among the queries
    program: Program
    batch: Batch


@dataclass(slots=True)
class _MergeGroup:
    """Requests that run as one batch."""

    requests: list[_Checked] = field(default_factory=list)
    examples: int = 0


class Model:
    """It takes one call at a time."""

    def __init__(self, manifest: Manifest, tiers: Tiers, threads: int) -> None:
        self.manifest = manifest
        self.tiers = tiers
        self.batches = 0
        self.examples = 0
        self.seconds: dict[str, float] = {}  # spent in each submodule
        self.programs = {
            name: Program(entry, tiers, threads, self.seconds) for name, entry in manifest.entries.items()
        }

    @property
    def version(self) -> int:
        return self.tiers.follower.version

    def predict_many(self, queries: Sequence[Query]) -> list[Result]:
        """Score the queries at one version. Whatever goes wrong with one of them, it fails alone."""
        results: dict[int, Result] = {}
        requests = []
        for number, query in enumerate(queries):
            try:
                if query.min_version is not None:
                    check_min_version(query.min_version, self.version)
                program = self._program(query.entry)
                requests.append(_Checked(number, program, program.parse(query)))
            except Exception as error:
                results[number] = error
        for group in _merge_groups(requests):
            self._run(group, results)
        return [results[number] for number in range(len(queries))]

    def _run(self, requests: list[_Checked], results: dict[int, Result]) -> None:
        """Run these requests as one batch. If that fails, halve it until the request at fault is alone."""
        first = requests[0]
        try:
            outputs = first.program.run_merged([request.batch for request in requests])
        except Exception as error:
            if len(requests) == 1:
                results[first.number] = error
            else:
                half = len(requests) // 2
                self._run(requests[:half], results)
                self._run(requests[half:], results)
            return
        self.batches += 1
        version = self.version
        for request, own in zip(requests, outputs, strict=True):
            self.examples += request.batch.size
            results[request.number] = Prediction(own, version, self.manifest.export)

    def try_example(self) -> None:
        """Run every entry. This raises if predictions don't work, and compiles what they need."""
        for program in self.programs.values():
            batch = program.parse(Query(program.entry.example))
            # Other requests work even if the example's ids were deleted, or their host is down.
            with contextlib.suppress(UnknownIdError, ShardError):
                program.run(batch)
                if not program.entry.unmergeable and 2 * batch.size <= program.max_merged:
                    program.run_merged([batch, batch])

    def _program(self, entry: object) -> Program:
        if entry is None:
            entry = MAIN
        if not isinstance(entry, str) or entry not in self.programs:
            raise RequestError(f"There is no entry {shown(entry)}. {choices(str(entry), self.programs)}")
        return self.programs[entry]


def _merge_groups(requests: list[_Checked]) -> list[list[_Checked]]:
    """Group the requests that can run as one batch: of one entry and one shape, and not too many."""
    if len(requests) == 1:
        return [requests]
    groups = []
    filling: dict[tuple[Program, Hashable], _MergeGroup] = {}
    for request in requests:
        program = request.program
        key = program.merge_key(request.batch)
        if key is None:
            groups.append([request])
            continue
        group = filling.get((program, key))
        if group is None or group.examples + request.batch.size > program.max_merged:
            group = filling[program, key] = _MergeGroup()
            groups.append(group.requests)
        group.requests.append(request)
        group.examples += request.batch.size
    return groups

"""Verify: load an unpublished entry, and compare its answers with a reference's.

Requires: The entry as the write pass leaves it, and the files of its tables.
Ensures: An accepted entry has answered every trial as the reference does. It has its example, and it says
    whether its requests may be merged. No file is written.

A reference has a `name`, a `title` for messages and a `tolerance`, and three methods: `complete` fills in
what the passes can't know of an entry, `trials` supplies requests with their expected outputs, and
`refusal` words the error for an entry that answers otherwise.
"""

from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from tierserve.common.errors import FolderError, TierserveError
from tierserve.export.verify.compare import find_difference
from tierserve.export.verify.example import with_named_example
from tierserve.export.verify.former import FormerGeneration
from tierserve.export.verify.loaded import LoadedEntry
from tierserve.export.verify.merging import branches_are_safe, why_unmergeable
from tierserve.export.verify.original import OriginalModel
from tierserve.serving.folder.manifest import Entry, Manifest

Reference = OriginalModel | FormerGeneration


class Accepted(NamedTuple):
    """The entry may be published."""

    entry: Entry  # with what the reference and verification have added
    loaded: LoadedEntry


class WrongOutputs(NamedTuple):
    """The entry doesn't answer a trial as the reference does."""

    difference: str


class UnsafeBranches(NamedTuple):
    """The entry answers rightly, but it must not run a branch once for a request that shares inputs."""


Verdict = Accepted | WrongOutputs | UnsafeBranches


class Verifier:
    """Judges the builds of one entry.

    Args:
        reference: What the entry must answer like.
        manifest: The next generation, with its tables placed. It needs no entries.
        folder: The model folder that holds its files.
    """

    def __init__(self, reference: Reference, manifest: Manifest, folder: Path) -> None:
        self._reference = reference
        self._manifest = manifest
        self._folder = folder

    def verify(self, entry: Entry) -> Verdict:
        """Run the reference's trials on the entry. Raises ExportError if the reference itself fails."""
        reference = self._reference
        entry = reference.complete(entry)
        is_export = isinstance(reference, OriginalModel)
        try:
            loaded = LoadedEntry(reference.name, entry, self._manifest, self._folder, whole_batches=is_export)
        except FolderError as error:
            if is_export:
                raise  # export's refusal would blame the model's code
            return WrongOutputs(str(error))  # the runtime refuses an entry that leaves out a shard

        difference = self._first_difference(loaded)
        if difference:
            return WrongOutputs(difference)

        # Export finds out what may be merged and shared. A reshard keeps what export found.
        if isinstance(reference, OriginalModel):
            entry = reference.with_usable_example(entry, loaded)
            entry = replace(entry, unmergeable=why_unmergeable(loaded, reference))
            if not branches_are_safe(entry, loaded, reference):
                return UnsafeBranches()
        return Accepted(with_named_example(entry, loaded.view), loaded)

    def _first_difference(self, loaded: LoadedEntry) -> str | None:
        for trial in self._reference.trials(loaded):
            try:
                outputs = loaded.run(trial.query)
                difference = find_difference(outputs, trial.expected, self._reference.tolerance, trial.rerun)
            except TierserveError as error:
                difference = str(error)
            if difference and trial.label:
                return f"on {trial.label}, {difference}"
            if difference:
                return difference
        return None

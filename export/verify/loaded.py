"""An unpublished entry, loaded as a server would load it. Verification reaches the runtime through this."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from tierserve.serving.deploy import load_as_exported
from tierserve.serving.folder.manifest import Entry, Manifest
from tierserve.serving.messages import Query
from tierserve.serving.runtime.merging import Outputs


class LoadedEntry:
    """One entry over a manifest's tables, on the CPU alone and with no live updates.

    Args:
        name: The entry's name.
        entry: The entry, which need not be in the manifest.
        manifest: The generation whose tables it reads.
        folder: The model folder that holds the files of both.
        whole_batches: Never run a batch in parts. That is safe only once requests are known to merge.
    """

    def __init__(
        self, name: str, entry: Entry, manifest: Manifest, folder: Path, whole_batches: bool
    ) -> None:
        self.entry = entry
        self.manifest = manifest
        self.folder = folder
        if whole_batches:
            entry = replace(entry, unmergeable="it is not verified yet")
        model = load_as_exported(replace(manifest, entries={name: entry}), folder)
        self.view = model.tiers.view
        self._program = model.programs[name]

    @property
    def max_merged(self) -> int:
        """The most examples that a server would merge into one batch."""
        return self._program.max_merged

    def run(self, query: Query) -> Outputs:
        """Answer one request. Raises TierserveError if the entry refuses it, or fails."""
        return self._program.run(self._program.parse(query))

    def run_merged(self, queries: Sequence[Query]) -> list[Outputs]:
        """Answer several requests as one batch, even if the entry is declared unmergeable."""
        batches = [self._program.parse(query) for query in queries]
        return self._program.run_merged(batches)

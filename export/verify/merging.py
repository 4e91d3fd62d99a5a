"""Find out whether an entry's requests may be merged, and whether its branches may run once.

Shapes can't show that a model mixes its examples, as a softmax over candidates does. So these checks
compare the entry with itself: merged requests with lone ones, and shared inputs with repeated ones.
"""

from tierserve.common.errors import TierserveError
from tierserve.export.verify.compare import find_difference
from tierserve.export.verify.loaded import LoadedEntry
from tierserve.export.verify.original import OriginalModel
from tierserve.serving.folder.manifest import Entry, FeaturePart, GraphStep

_MERGED_SIZES = (1, 2, 7)
_MERGE_ROUNDS = 3
_SHARING_EXAMPLES = 5


def why_unmergeable(loaded: LoadedEntry, original: OriginalModel) -> str | None:
    """Return why the entry's requests must never be merged, or None if they may be."""
    if loaded.entry.unmergeable:
        return loaded.entry.unmergeable
    if _mixes_examples(loaded, original):
        return "an example's outputs depend on the others in its batch"
    if original.examples_are_too_alike():
        return "example_inputs is too uniform to show that it is safe"
    return None


def _mixes_examples(loaded: LoadedEntry, original: OriginalModel) -> bool:
    """Return whether a request's outputs change when it is merged with others, or that can't be tried."""
    if loaded.max_merged < sum(_MERGED_SIZES):
        return True
    for round_number in range(_MERGE_ROUNDS):
        queries = []
        for size in _MERGED_SIZES:
            sample = original.random_sample(size, seed=10 * round_number + size)
            queries.append(original.query(sample))
        try:
            for query, merged in zip(queries, loaded.run_merged(queries), strict=True):
                if find_difference(merged, loaded.run(query), original.tolerance):
                    return True
        except TierserveError:
            return True
    return False


def branches_are_safe(entry: Entry, loaded: LoadedEntry, original: OriginalModel) -> bool:
    """Return whether every step that may run once gives the same outputs as it does for repeated inputs."""
    for step in entry.graph_steps:
        if not step.once:
            continue
        if entry.unmergeable or not _shares_rightly(step, loaded, original):
            return False
    return True


def _shares_rightly(step: GraphStep, loaded: LoadedEntry, original: OriginalModel) -> bool:
    """Send the inputs behind the step once as shared, and then repeated for each example, and compare."""
    shared_names = _values_behind(step, loaded.entry)
    sample = original.random_sample(_SHARING_EXAMPLES, seed=0)
    first_example = original.samples.pick(sample, [0])
    first_repeated = original.samples.pick(sample, [0] * _SHARING_EXAMPLES)
    shared = {name: value for name, value in first_example.items() if name in shared_names}
    unshared = {name: value for name, value in sample.items() if name not in shared_names}
    try:
        when_shared = loaded.run(original.query(unshared, shared))
        when_repeated = loaded.run(original.query(first_repeated | unshared))
    except TierserveError:
        return False
    return find_difference(when_shared, when_repeated, original.tolerance) is None


def _values_behind(branch: GraphStep, entry: Entry) -> set[str]:
    """Return the names of all the values that a step's inputs are made from, back to the request."""
    names = set(branch.inputs)
    for step in reversed(entry.steps):
        if isinstance(step, GraphStep):
            if not names.isdisjoint(step.outputs):
                names.update(step.inputs)
            continue
        for group in step.groups:  # a step's groups of lookups don't depend on each other
            if group.output in names:
                for source in group.sources:
                    names.update(source.names)

    # A request shares a feature whole, or not at all.
    for feature in entry.features:
        parts = set(map(feature.part_name, FeaturePart))
        if not names.isdisjoint(parts):
            names |= parts
    return names

"""Reshard: place an export's tables anew, and build its entries again from their captured graphs.

Row files and the export's id stay as they are, so live updates and the version do too.
"""

from msgspec.structs import replace

from tierserve.common.errors import ExportError
from tierserve.export import progress
from tierserve.export.capture.captured import Captured
from tierserve.export.engines.int8 import INT8, in_int8
from tierserve.export.options import checked_recipe
from tierserve.export.passes.build import Recipe, build_entry
from tierserve.export.placement.options import PlacementOptions
from tierserve.export.placement.plan_file import Plan
from tierserve.export.placement.resolver import PlacementResolver
from tierserve.export.verify.replay import Replay
from tierserve.serving.folder.generations import Draft, read_manifest
from tierserve.serving.folder.manifest import Entry, GraphStep, Manifest
from tierserve.serving.settings import Settings

_ENGINE_NOTE = " runs on torch, since "


def reshard(
    settings: Settings, options: PlacementOptions, format: str | None = None, dry_run: bool = False
) -> tuple[Manifest, Plan]:
    """The next generation and its plan. Of a dry run: only the tables' shards, and nothing is published."""
    read_manifest(settings.folder_path)  # before Draft would make a folder of a mistyped name
    with Draft(settings.folder_path) as draft:
        former = draft.current
        assert former
        resolver = PlacementResolver(options, former)
        recipe = checked_recipe(str(resolver.dense_device), format or former.engine)
        captured = {n: Captured.from_bytes(draft.files.read(e.captured)) for n, e in former.entries.items()}
        manifest, plan = resolver.place(replace(former, engine=recipe.engine), captured, settings)
        if dry_run:
            return manifest, plan
        same_engines = format is None and recipe.device == former.device
        notes = [note for note in former.notes if same_engines or _ENGINE_NOTE not in note]
        entries = {}
        with progress.step("Splitting and verifying"):
            for name, entry in former.entries.items():
                replay = Replay(former, name, captured[name], draft.folder)
                own = _as_verified(recipe, entry, same_engines)
                entries[name], said = _rebuild(entry, captured[name], manifest, own, draft, replay)
                notes += said
        return draft.publish(replace(manifest, entries=entries, notes=tuple(dict.fromkeys(notes)))), plan


def _as_verified(recipe: Recipe, former: Entry, same_engines: bool) -> Recipe:
    """Without what export tried against the original, and gave up."""
    on_cpu = {step.engine for step in _graph_steps(former, "cpu")}
    fell_back = same_engines and recipe.engine == "auto" and on_cpu == {"torch"}
    branches = any(step.once for step in _graph_steps(former))
    return Recipe(recipe.device, "torch" if fell_back else recipe.engine, branches)


def _rebuild(
    former: Entry, captured: Captured, manifest: Manifest, recipe: Recipe, draft: Draft, replay: Replay
) -> tuple[Entry, list[str]]:
    tables = {table.name: table for table in manifest.tables}
    entry, notes = build_entry(captured, former.captured, tables, recipe, draft.files)
    entry = replace(entry, tensors=former.tensors, example=former.example, unmergeable=former.unmergeable)
    if not (difference := replay.difference(manifest, entry)):
        return in_int8(entry, draft.files) if recipe.engine == INT8 else entry, notes
    if recipe.engine != "auto" or all(step.engine == "torch" for step in _graph_steps(entry)):
        raise ExportError(
            f"Resharded, the model would score differently, so nothing was changed: {difference} "
            "Try the format 'torch', or export it again with this placement."
        )
    entry, notes = _rebuild(former, captured, manifest, recipe._replace(engine="torch"), draft, replay)
    return entry, [*notes, f"The model{_ENGINE_NOTE}ONNX Runtime gives other results: {difference}"]


def _graph_steps(entry: Entry, device: str | None = None) -> list[GraphStep]:
    steps = [step for sub in entry.submodules if device in (None, sub.device) for step in sub.steps]
    return [step for step in steps if isinstance(step, GraphStep)]

"""tierserve inspect: what a model folder holds."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tierserve.cli.commands.flags import SavePlan
from tierserve.cli.commands.target import State


def inspect(
    folder: Annotated[Path, Argument(metavar="DIR", help="A model folder.")],
    json: Annotated[bool, Option("--json", help="Print the manifest and the live version as JSON.")] = False,
    state: State = None,
    save_plan: SavePlan = None,
) -> None:
    """Show a model's submodules, their boundary, and each table's shards."""
    import msgspec

    from tierserve.cli.output.drawing import print_manifest
    from tierserve.serving.folder.generations import read_manifest
    from tierserve.serving.settings import Settings
    from tierserve.tables.store.state import Updates

    settings = Settings(str(folder), state=None if state is None else str(state))
    manifest = read_manifest(settings.folder_path)
    updates = Updates(settings.state_path, manifest.export)
    version = max(updates.last_version(), updates.version_elsewhere())
    if save_plan:
        from tierserve.export.placement.plan_file import Plan

        Plan.of(manifest).save(save_plan)
    if json:
        document = {"version": version, **msgspec.to_builtins(manifest)}
        for table, written in zip(manifest.tables, document["tables"], strict=True):
            for shard, fields in zip(table.shards, written["shards"], strict=True):
                fields["device_type"] = shard.device_type
        print(msgspec.json.format(msgspec.json.encode(document)).decode())
    else:
        print_manifest(manifest, version)

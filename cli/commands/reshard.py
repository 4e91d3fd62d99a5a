"""tierserve reshard: place an exported model's tables anew."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tierserve.cli.commands import flags
from tierserve.cli.commands.long_run import long_run
from tierserve.cli.commands.target import State


def reshard(
    folder: Annotated[Path, Argument(metavar="DIR", help="A model folder, which may be being served.")],
    device: flags.Device = None,
    placement: flags.Placement = None,
    buckets: flags.Buckets = None,
    cache: flags.Cache = None,
    gpu_memory: flags.GpuMemory = None,
    ram: flags.Ram = None,
    workers: flags.Workers = None,
    sample: flags.Sample = None,
    plan: flags.PlanFile = None,
    save_plan: flags.SavePlan = None,
    format: flags.Format = None,
    state: State = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show the plan, and change nothing.")] = False,
) -> None:
    """Move tables between GPU, RAM and SSD, keeping their live updates. What isn't named stays."""
    given = flags.placement_options(placement, buckets, gpu_memory, sample)
    with long_run():
        from tierserve.cli.output.drawing import Page, print_tables
        from tierserve.export import reshard as resharding
        from tierserve.export.placement.options import PlacementOptions
        from tierserve.serving.settings import Settings

        settings = Settings(str(folder), state=None if state is None else str(state))
        options = PlacementOptions(device=device, cache=cache, ram=ram, workers=workers, plan=plan, **given)
        manifest, planned = resharding.reshard(settings, options, format, dry_run)
    page = Page()
    if dry_run:
        page.line(f"A dry run: {folder} is unchanged.", style="bold")
    else:
        page.line(
            f"Resharded {folder}: export {manifest.export}, generation {manifest.generation}", style="bold"
        )
    page.line(f"The dense part runs on {manifest.device}.")
    print_tables(page, manifest)
    page.section("Plan", planned.explanation())
    if save_plan:
        planned.save(save_plan)

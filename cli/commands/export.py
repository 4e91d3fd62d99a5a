"""tierserve export: from a model and its checkpoint to a model folder."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from tierserve.cli.commands import flags
from tierserve.cli.commands.flags import per_table, per_table_flag
from tierserve.cli.commands.long_run import long_run
from tierserve.cli.output.text import printable
from tierserve.common.sizes import format_size

if TYPE_CHECKING:
    from tierserve.export.report import Report

_ROW = "{} {:>5} {:>9} {:>9} {:>14} {:>10}"
_NAME_CELLS = 26


def export(
    function: Annotated[
        str,
        Argument(
            metavar="MODULE_OR_FILE:FUNCTION",
            help="It returns (model, example_inputs), and may add a dict of export() arguments.",
        ),
    ],
    checkpoint: Annotated[
        Path | None, Option(help="A file or folder of trained weights. Default: the model's own.")
    ] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Default: model_store/MODULE.")] = None,
    prefix: Annotated[str | None, Option(help="Of the model's keys in the checkpoint, if in doubt.")] = None,
    allow_pickle: Annotated[
        bool, Option("--allow-pickle", help="Fully unpickle the checkpoint, which can run its code.")
    ] = False,
    dtype: Annotated[list[str] | None, per_table_flag("TYPE", "fp32, fp16, int8, int4 or int2.")] = None,
    key_value: Annotated[list[str] | None, per_table_flag("ROWS", "Take any ids, up to this many.")] = None,
    missing: Annotated[
        list[str] | None, per_table_flag("RULE", "For an id without a row: trained, error, zeros or modulo.")
    ] = None,
    read_only: Annotated[
        list[str] | None, Option(metavar="GLOB", help="Tables that refuse writes. Repeatable.")
    ] = None,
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
    dense_only: Annotated[
        bool, Option("--dense-only", help="Keep the folder's tables and their live updates.")
    ] = False,
    mar: Annotated[Path | None, Option(metavar="FILE", help="Also pack a TorchServe archive.")] = None,
) -> None:
    """Export a trained model to a folder that `serve` can run."""
    given = flags.placement_options(placement, buckets, gpu_memory, sample) | {
        "checkpoint": checkpoint,
        "out": out,
        "prefix": prefix,
        "allow_pickle": allow_pickle or None,
        "dtype": per_table("--dtype", dtype),
        "key_value": per_table("--key-value", key_value, flags.whole_number),
        "missing": per_table("--missing", missing),
        "read_only": read_only,
        "device": device,
        "cache": cache,
        "ram": ram,
        "workers": workers,
        "plan": plan,
        "format": format,
        "dense_only": dense_only or None,
    }
    with long_run():
        from tierserve.cli.commands.builder import build
        from tierserve.export import pipeline
        from tierserve.serving.servers.torchserve.archive import pack_mar

        name, arguments = build(function)
        arguments = {"out": Path("model_store", name), **arguments}
        arguments |= {option: value for option, value in given.items() if value is not None}
        report = pipeline.export(**arguments)
        print_report(report, Path(arguments["out"]))
        if save_plan:
            report.plan.save(save_plan)
        if mar:
            pack_mar(Path(arguments["out"]).expanduser(), mar)
            print(f"Packed {mar}.")


def print_report(report: "Report", folder: Path) -> None:
    from tierserve.cli.output.drawing import Page

    page, manifest = Page(), report.manifest
    page.line(f"Exported {folder}: export {manifest.export}, generation {manifest.generation}", style="bold")
    page.section("Quantization", _quantization(report) if report.errors else ())
    page.section("Plan", report.plan.explanation())
    page.section("Verification", _verification(report))
    path = printable(shlex.quote(str(folder)))
    print(f"\nNext: tierserve inspect {path}\n      tierserve serve {path}")  # unwrapped, to be copied


def _quantization(report: "Report") -> Iterator[str]:
    from rich.cells import cell_len

    from tierserve.cli.output.drawing import one_line

    tables = report.manifest.tables
    width = min(_NAME_CELLS, max(len("table"), *(cell_len(one_line(table.name)) for table in tables)))

    def row(name: str, *cells: str) -> Iterator[str]:
        if cell_len(name) > width:
            yield name
            name = ""
        yield _ROW.format(name + " " * (width - cell_len(name)), *cells)

    yield from row("table", "dtype", "before", "after", "largest error", "rms error")
    stored = {t.name: t.data.size + (t.keys.cells.size if t.keys else 0) for t in tables}
    for table in tables:
        error, sizes = report.errors[table.name], (report.trained_bytes[table.name], stored[table.name])
        errors = f"{error.largest:.2g}", f"{error.relative:.2%}"
        yield from row(one_line(table.name), table.dtype, *map(format_size, sizes), *errors)
    totals = sum(report.trained_bytes.values()), sum(stored.values())
    yield from row("all", "", *map(format_size, totals), "", "")


def _verification(report: "Report") -> Iterator[str]:
    from tierserve.serving.folder.manifest import GraphStep

    submodules = [sub for entry in report.manifest.entries.values() for sub in entry.submodules]
    engines = dict.fromkeys(
        f"{step.engine} on {sub.device}"
        for sub in submodules
        for step in sub.steps
        if isinstance(step, GraphStep)
    )
    yield f"Engine: {', '.join(engines) or 'none, since the model only looks rows up'}"
    yield f"Largest score difference from the original: {report.score_difference:.2g}"
    if report.auc:
        yield f"AUC: {report.auc[0]:.4f} before, {report.auc[1]:.4f} after"

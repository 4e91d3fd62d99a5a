"""tierserve predict: score a file of examples."""

import logging
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tierserve.cli.commands.target import CaFile, KeyFile, Name, State, Target, open_model
from tierserve.cli.output.bars import progress_bar
from tierserve.common.errors import RequestError, TierserveError, shown

if TYPE_CHECKING:
    from tierserve.cli.files.examples import Request
    from tierserve.serving import Client, Predictor

logger = logging.getLogger(__name__)

BATCH = 1024


class Format(StrEnum):
    jsonl = "jsonl"
    csv = "csv"


def predict(
    target: Target,
    file: Annotated[Path, typer.Argument(help="Examples in JSON, JSON Lines, CSV or Parquet.")],
    out: Annotated[Path | None, typer.Option(help="Where to write. Default: standard output.")] = None,
    format: Annotated[Format | None, typer.Option(help="Default: csv if --out ends so, else jsonl.")] = None,
    keep: Annotated[
        list[str] | None, typer.Option(help="A column to copy to the output. Repeatable.")
    ] = None,
    entry: Annotated[str | None, typer.Option(help="An entry other than the model's forward.")] = None,
    batch: Annotated[
        int | None, typer.Option(min=1, help=f"Examples in a request. Default: {BATCH}.")
    ] = None,
    name: Name = None,
    state: State = None,
    key_file: KeyFile = None,
    ca_file: CaFile = None,
) -> None:
    """Score a file of examples, and write a row for each."""
    from tierserve.cli.files import scores
    from tierserve.cli.files.examples import entry_of, read_requests
    from tierserve.serving.messages import MAX_EXAMPLES

    if out and out.exists() and file.exists() and out.samefile(file):
        raise RequestError(f"--out would overwrite the input, {file}. Choose another file.")
    suffix = out.suffix.lower() if out else ""
    if format is None and suffix in (".parquet", ".xlsx", ".npz"):
        raise RequestError("Scores are written as JSON Lines or CSV. End --out with .jsonl or .csv.")
    as_csv = format == Format.csv if format else suffix == ".csv"
    with open_model(target, name, state, key_file, ca_file) as model, scores.open_output(out) as output:
        description = model.describe()
        about = entry_of(description, entry)
        # Where scores depend on the rest of the batch, only the user may cut the file into batches.
        batch = batch or (BATCH if about["merges_requests"] else MAX_EXAMPLES + 1)
        requests = read_requests(file, about["inputs"], entry, batch, keep or ())
        rows = _scored(model, description, file, requests, quiet=out is None)
        (scores.write_csv if as_csv else scores.write_json_lines)(output, rows)


def _scored(
    model: "Client | Predictor",
    description: dict[str, Any],
    file: Path,
    requests: "Iterator[Request]",
    quiet: bool,
) -> Iterator[dict[str, Any]]:
    from tierserve.cli.files.examples import entry_of
    from tierserve.cli.files.scores import per_example, rows_of

    left_out: set[str] = set()
    with progress_bar(hidden=quiet) as progress:
        task = progress.add_task("Scoring", total=None)
        for request in requests:
            try:
                outputs = model.predict(*request.query).outputs
            except RequestError as error:
                raise _blame(model, file, request, error) from None
            specs = per_example(entry_of(description, request.query.entry)["outputs"])
            if not specs:
                raise RequestError(
                    "No output has a row for each example. Call the model through Client or REST."
                )
            left_out |= outputs.keys() - {spec["name"] for spec in specs}
            rows = rows_of(outputs, specs)
            for row, example in zip(rows, request.examples, strict=False):
                for name in row.keys() & example.kept.keys():
                    raise RequestError(f"--keep {shown(name)} has the name of an output. Rename that column.")
                yield example.kept | row
            yield from rows[len(request.examples) :]
            progress.advance(task, len(rows))
    if left_out:
        logger.warning("Left out, having no row for each example: %s.", ", ".join(sorted(left_out)))


def _blame(
    model: "Client | Predictor", file: Path, request: "Request", error: RequestError
) -> TierserveError:
    """The error of the first example that fails alone, found by halving; else that of the whole request."""
    from tierserve.cli.files.records import placed

    def refusal(count: int) -> RequestError | None:
        try:
            model.predict([example.inputs for example in examples[:count]], None, request.query.entry)
        except RequestError as error:
            return error
        return None

    examples = request.examples if error.status == RequestError.status else ()
    while len(examples) > 1:
        half = len(examples) // 2
        examples = examples[:half] if refusal(half) else examples[half:]
    if examples and (own := refusal(1)):
        return placed(own, file, examples[0].place)
    return placed(error, file, request.place)

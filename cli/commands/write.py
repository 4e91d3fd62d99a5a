"""tierserve write: load a table's rows from a file."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tierserve.cli.commands.target import CaFile, KeyFile, Name, State, Target, open_model
from tierserve.cli.output.bars import progress_bar
from tierserve.common.errors import RequestError, TierserveError, UnavailableError, choices, shown

if TYPE_CHECKING:
    from tierserve.cli.files.rows import Chunk
    from tierserve.serving import Client, Predictor

CHUNK_VALUES = 1 << 20  # in one write


def write(
    target: Target,
    file: Annotated[Path, typer.Argument(help="Parquet, npz, safetensors, CSV or JSON Lines.")],
    table: Annotated[
        str | None, typer.Option(help="The table, or a feature of it, if there are several.")
    ] = None,
    ids: Annotated[
        str | None, typer.Option(help="The column of ids. Default: id, or the feature's name.")
    ] = None,
    values: Annotated[
        str | None,
        typer.Option(help="The column of rows, or the prefix of numbered columns. Default: values."),
    ] = None,
    check: Annotated[bool, typer.Option("--check", help="Check the file, and write nothing.")] = False,
    name: Name = None,
    state: State = None,
    key_file: KeyFile = None,
    ca_file: CaFile = None,
) -> None:
    """Write a table's rows from a file. The whole file is checked first."""
    from tierserve.cli.files.rows import Wanted, read_rows

    with open_model(target, name, state, key_file, ca_file) as model:
        description = model.describe()
        table = _table_name(description["tables"], table)
        about = description["tables"][table]
        own = [table, *about["features"]]
        id_names = [ids] if ids is not None else ["id", "ids", "key", *own, *(f"{name}_id" for name in own)]
        wanted = Wanted(id_names, values, about["dim"], max(CHUNK_VALUES // max(about["dim"], 16), 1))
        total = _check_all(file, read_rows(file, wanted), about)
        if check:
            print(f"All {total:,} rows fit the table {shown(table)}. Nothing was written.")
        else:
            _write_all(model, description["export"], table, read_rows(file, wanted), total)


def _table_name(tables: dict[str, Any], given: str | None) -> str:
    writable = [name for name, about in tables.items() if about["writable"]]
    if given is None:
        found = writable
    else:
        found = [given] if given in tables else [name for name in tables if given in tables[name]["features"]]
    if len(found) != 1:
        problem = (
            "Say which table with --table."
            if found or given is None
            else f"There is no table {shown(given)}."
        )
        raise RequestError(f"{problem} {choices(given or '', found or tables)}")
    if found[0] not in writable:
        raise RequestError(
            f"The table {shown(found[0])} was exported read-only. Export it again to write to it."
        )
    return found[0]


def _check_all(file: Path, chunks: "Iterator[Chunk]", about: dict[str, Any]) -> int:
    total = 0
    try:
        with progress_bar() as progress:
            task = progress.add_task("Checking", total=None)
            for chunk in chunks:
                _check(file, chunk, about)
                total += len(chunk.ids)
                progress.update(task, completed=total)
    except RequestError as error:
        raise RequestError(f"{error} Nothing was written.") from None
    if not total:
        raise RequestError(f"{file} holds no rows.")
    return total


def _check(file: Path, chunk: "Chunk", about: dict[str, Any]) -> None:
    import numpy as np

    from tierserve.tables.formats import FORMATS, UnfitRowError

    lowest, highest = (-(2**63), 2**64 - 1) if about["keys"] else (0, about["rows"] - 1)
    for index in chunk.ids.argmin(), chunk.ids.argmax():
        if not lowest <= (id := int(chunk.ids[index])) <= highest:
            problem = f"id {shown(id)} is outside the table's range, {lowest:,} to {highest:,}"
            raise RequestError(f"{file}, {chunk.place(int(index))}: {problem}.")
    try:
        with np.errstate(over="ignore"):
            FORMATS[about["dtype"]].quantize(chunk.values.astype(np.float32))
    except UnfitRowError as error:
        raise RequestError(f"{file}, {chunk.place(error.row)}: the row {error}.") from None


def _write_all(
    model: "Client | Predictor", export: str, table: str, chunks: "Iterator[Chunk]", total: int
) -> None:
    import numpy as np

    versions: list[int] = []
    written = 0
    try:
        with progress_bar() as progress:
            task = progress.add_task("Writing", total=total)
            for chunk in chunks:
                ids = chunk.ids.tolist() if chunk.ids.dtype == object else chunk.ids
                change = {"table": table, "ids": ids, "values": chunk.values.astype(np.float32, copy=False)}
                versions.append(model.apply(upsert=[change], export=export))
                written += len(ids)
                progress.update(task, completed=written)
    except (TierserveError, KeyboardInterrupt) as error:
        done = f"The first {written:,} of {total:,} rows were written" if written else "No row was written"
        undo = f"; `tierserve rollback --to {versions[0] - 1}` undoes them" if written else ""
        unsure = isinstance(error, UnavailableError | KeyboardInterrupt)
        doubt = " The batch under way may have been too." if unsure else ""
        cause = str(error) or "Interrupted."
        raise RequestError(f"{cause}\n{done}{undo}.{doubt} Writing the file again is harmless.") from None
    print(f"Wrote {written:,} rows to {shown(table)}: version {versions[0] - 1} is now {versions[-1]}.")

"""The command's entry point: it lists the commands, and shows warnings and errors as plain text."""

import logging
import sys

import typer

from tierserve.cli.commands.backup import backup
from tierserve.cli.commands.bench import bench
from tierserve.cli.commands.deploy import deploy
from tierserve.cli.commands.digest import digest
from tierserve.cli.commands.doctor import doctor
from tierserve.cli.commands.export import export
from tierserve.cli.commands.inspect import inspect
from tierserve.cli.commands.predict import predict
from tierserve.cli.commands.reshard import reshard
from tierserve.cli.commands.rollback import rollback
from tierserve.cli.commands.serve import serve
from tierserve.cli.commands.write import write
from tierserve.cli.demo.command import demo
from tierserve.cli.output.text import printable
from tierserve.common.errors import TierserveError

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)


@app.callback()
def _root() -> None:
    """Serve recommendation models whose embedding tables span GPU, RAM and SSD, and update them live."""


# `tierserve --help` lists the commands in this order.
app.command()(demo)
app.command()(export)
app.command()(inspect)
app.command()(serve)
app.command()(predict)
app.command()(write)
app.command()(deploy)
app.command()(rollback)
app.command()(backup)
app.command()(reshard)
app.command()(bench)
app.command()(digest)
app.command()(doctor)


class _StderrHandler(logging.Handler):
    """Prints a log record as `warning: ...`, with its control characters escaped."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"{record.levelname.lower()}: {printable(self.format(record))}", file=sys.stderr)


def main() -> None:
    """Run the command line. An error that tierserve raises on purpose is printed without a traceback."""
    logger = logging.getLogger("tierserve")
    logger.addHandler(_StderrHandler(logging.WARNING))
    logger.propagate = False  # Libraries add root handlers, which would print each warning again.
    try:
        app(prog_name="tierserve")
    except TierserveError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(1)

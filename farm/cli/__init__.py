"""The `farm` command: a thin layer over the Python API.

Commands import what they need when they run, so that `--help` and `sql` load neither torch nor Ray.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from farm.cli import models, probes, stores, sweeps
from farm.errors import FarmError

app = typer.Typer(
    help="A Ray-distributed activation store and probe farm.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for commands in (sweeps, stores, probes, models):
    app.add_typer(commands.app)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("probe-farm"))
        raise typer.Exit


_VERSION = typer.Option("--version", callback=_print_version, help="Print the version.")


@app.callback()
def _options(_version: Annotated[bool, _VERSION] = False) -> None:
    pass


def main(arguments: Sequence[str] | None = None, *, default_sweep: Path | None = None) -> None:
    try:
        app(arguments, prog_name="farm", default_map={"run": {"sweep": default_sweep}})
    except FarmError as error:
        sys.exit(str(error))

"""The `farm` command: a thin layer over the Python API.

Commands import what they need when they run, so that `--help` and `sql` load neither torch nor Ray.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from farm.errors import FarmError

if TYPE_CHECKING:
    from farm.store import Store

app = typer.Typer(
    help="A Ray-distributed activation store and probe farm.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

StoreOption = Annotated[
    str | None,
    typer.Option(help="The store's folder. Default: the sweep's, $FARM_STORE, then ~/farm-store."),
]
RunsOption = Annotated[
    list[str] | None,
    typer.Option("--run", help="Show this run, and not each sweep's latest. May be repeated."),
]


@app.command()
def run(
    sweep: Annotated[Path | None, typer.Argument(help="A sweep file. Default: the demo.")] = None,
    store: StoreOption = None,
    name: Annotated[str | None, typer.Option(help="In place of the sweep's own name.")] = None,
    address: Annotated[
        str | None,
        typer.Option(help="A Ray cluster, or 'auto'. Default: $RAY_ADDRESS, then an embedded Ray."),
    ] = None,
) -> None:
    """Run a sweep, or resume it."""
    from farm.sweep import DEMO, Sweep

    loaded = Sweep.load(sweep or DEMO)

    from farm import runner
    from farm.cli.summary import print_summary

    print_summary(runner.run(loaded, store=store, name=name, address=address))


@app.command()
def sql(
    query: Annotated[
        str | None, typer.Argument(help="DuckDB SQL. Default: list the views.")
    ] = None,
    store: StoreOption = None,
    runs: RunsOption = None,
    output: Annotated[Literal["table", "csv", "json"], typer.Option("--format")] = "table",
) -> None:
    """Query the store."""
    from farm.cli.output import print_frame, views_frame

    if query is None:
        print_frame(views_frame(), output)
        return
    print_frame(_open(store, runs).sql(query), output)


@app.command()
def report(
    out: Annotated[Path, typer.Option(help="The file to write.")] = Path("farm-report.html"),
    store: StoreOption = None,
    runs: RunsOption = None,
) -> None:
    """Write the findings, tables and figures as one HTML file that works offline."""
    from farm.report import write_report

    print(write_report(_open(store, runs), out))


def _open(store: str | None, runs: list[str] | None) -> "Store":
    from farm.store import Store

    opened = Store(store, runs=runs or ())
    for unseen in opened.unseen_runs():
        typer.echo(
            f'The newest run of "{unseen.sweep}", {unseen.run}, is not shown: '
            f"its status is {unseen.status}.",
            err=True,
        )
    return opened


def main(arguments: Sequence[str] | None = None, *, default_sweep: Path | None = None) -> None:
    try:
        app(arguments, prog_name="farm", default_map={"run": {"sweep": default_sweep}})
    except FarmError as error:
        sys.exit(str(error))

"""Commands that read a store."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from farm.cli.options import FormatOption, RunsOption, StoreOption, open_store
from farm.errors import FarmError, printable

if TYPE_CHECKING:
    from farm.store.maintenance import Pruning

app = typer.Typer()
maintenance = typer.Typer(help="Measure, verify or prune the store.", no_args_is_help=True)
app.add_typer(maintenance, name="store")

_FIGURES = "A new folder for each figure's data and Vega-Lite specification."
_SUPERSEDED = "Also delete each sweep's older runs, results included, and unused fits."
_REPAIR = "Delete the damaged files that a run can compute again."
QueryArgument = Annotated[str | None, typer.Argument(help="DuckDB SQL. Default: list the views.")]


@app.command()
def sql(
    query: QueryArgument = None,
    store: StoreOption = None,
    runs: RunsOption = None,
    output: FormatOption = "table",
) -> None:
    """Query the store."""
    from farm.cli.output import print_frame, views_frame
    from farm.store.schema import views
    from farm.store.storage import MARKER, Storage, store_path

    if query is not None:
        print_frame(open_store(store, runs).sql(query), output)
    else:
        has_store = Storage(store_path(store)).exists(MARKER)
        print_frame(views_frame(open_store(store, runs).views() if has_store else views()), output)


@app.command()
def report(
    out: Annotated[Path, typer.Option(help="The file to write.")] = Path("farm-report.html"),
    figures: Annotated[Path | None, typer.Option(help=_FIGURES)] = None,
    store: StoreOption = None,
    runs: RunsOption = None,
) -> None:
    """Write the findings, tables and figures as one HTML file that works offline."""
    from farm.api.report import write_report

    print(write_report(open_store(store, runs), out, figures=figures))


@maintenance.command()
def status(store: StoreOption = None, output: FormatOption = "table") -> None:
    """Show the size of each part of the store."""
    from farm.cli.output import print_frame

    print_frame(open_store(store, None).status(), output, sizes=True)


@maintenance.command()
def verify(
    store: StoreOption = None,
    repair: Annotated[bool, typer.Option("--repair", help=_REPAIR)] = False,
) -> None:
    """Check every file against its checksums, and look for missing ones."""
    from farm.cli.output import print_table
    from farm.store import Store

    if (faults := Store(store).verify(repair=repair)).is_empty():
        print("Every file is whole.")
        return
    print_table(faults)
    raise FarmError(f"{len(faults)} file(s) are damaged or missing.")


@maintenance.command()
def prune(
    store: StoreOption = None,
    keep: Annotated[list[str] | None, typer.Option(help="Keep this older run too.")] = None,
    drop: Annotated[list[str] | None, typer.Option(help="Keep no run of this sweep.")] = None,
    superseded: Annotated[bool, typer.Option("--superseded", help=_SUPERSEDED)] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Delete without asking.")] = False,
) -> None:
    """Free the activations that no sweep's latest run uses. By default, results stay."""
    from rich.filesize import decimal

    def confirm(plan: "Pruning") -> bool:
        print(f"Pruning frees {decimal(plan.size)} in {len(plan.files):,} files.")
        for run in plan.runs:
            print(f'Run {run.run} of "{printable(run.sweep)}" loses its activations.')
        for run in plan.superseded:
            print(f'Run {run.run} of "{printable(run.sweep)}" is deleted, with its results.')
        return not plan.files or yes or (sys.stdin.isatty() and typer.confirm("Delete them?"))

    done = open_store(store, None).prune(
        confirm, keep=keep or (), drop=drop or (), superseded=superseded
    )
    refused = "Nothing was deleted. To go ahead, add --yes."
    print(f"Freed {decimal(done.size)}." if done else refused)

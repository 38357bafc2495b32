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
upkeep = typer.Typer(help="Size, check or prune the store.", no_args_is_help=True)
app.add_typer(upkeep, name="store")


@app.command()
def sql(
    query: Annotated[
        str | None, typer.Argument(help="DuckDB SQL. Default: list the views.")
    ] = None,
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
    store: StoreOption = None,
    runs: RunsOption = None,
) -> None:
    """Write the findings, tables and figures as one HTML file that works offline."""
    from farm.api.report import write_report

    print(write_report(open_store(store, runs), out))


@upkeep.command()
def status(store: StoreOption = None, output: FormatOption = "table") -> None:
    """Tell the size of each part of the store."""
    from farm.cli.output import print_frame

    print_frame(open_store(store, None).status(), output, sizes=True)


@upkeep.command()
def verify(
    store: StoreOption = None,
    repair: Annotated[
        bool, typer.Option("--repair", help="Delete what is damaged and can be computed again.")
    ] = False,
) -> None:
    """Read every file against its checksums, and look for missing ones."""
    from farm.cli.output import print_table
    from farm.store import Store

    if (faults := Store(store).verify(repair=repair)).is_empty():
        print("Every file is whole.")
        return
    print_table(faults)
    raise FarmError(f"{len(faults)} file(s) are damaged or missing.")


@upkeep.command()
def prune(
    store: StoreOption = None,
    keep: Annotated[list[str] | None, typer.Option(help="An older run to keep too.")] = None,
    drop: Annotated[list[str] | None, typer.Option(help="A sweep to keep no run of.")] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False,
) -> None:
    """Free the activations that no sweep's latest run uses. Probes, scores and metrics stay."""
    from rich.filesize import decimal

    def confirm(told: "Pruning") -> bool:
        print(f"Pruning frees {decimal(told.size)} in {len(told.files):,} files.")
        for run in told.runs:
            print(f'Run {run.run} of "{printable(run.sweep)}" loses its activations.')
        return not told.files or yes or (sys.stdin.isatty() and typer.confirm("Delete them?"))

    done = open_store(store, None).prune(confirm, keep=keep or (), drop=drop or ())
    print(
        f"Freed {decimal(done.size)}." if done else "Nothing was deleted. To go ahead, add --yes."
    )

"""Commands that read a store."""

from pathlib import Path
from typing import Annotated

import typer

from farm.cli.options import FormatOption, RunsOption, StoreOption, open_store

app = typer.Typer()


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

    print_frame(views_frame() if query is None else open_store(store, runs).sql(query), output)


@app.command()
def report(
    out: Annotated[Path, typer.Option(help="The file to write.")] = Path("farm-report.html"),
    store: StoreOption = None,
    runs: RunsOption = None,
) -> None:
    """Write the findings, tables and figures as one HTML file that works offline."""
    from farm.report import write_report

    print(write_report(open_store(store, runs), out))

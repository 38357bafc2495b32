"""Options that several commands take."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

if TYPE_CHECKING:
    from farm.store import Store

Format = Literal["table", "csv", "spreadsheet", "json"]

StoreOption = Annotated[
    str | None,
    typer.Option(
        help="A folder or s3:// address. Default: the sweep's, $FARM_STORE, ~/farm-store."
    ),
]
RunsOption = Annotated[
    list[str] | None,
    typer.Option("--run", help="Show this run, and not each sweep's latest. May be repeated."),
]
FormatOption = Annotated[
    Format,
    typer.Option("--format", help="spreadsheet is CSV in which no text is taken for a formula."),
]
TrustOption = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run the code that comes with the model.")
]
NameOption = Annotated[str | None, typer.Option(help="In place of the sweep's own name.")]
AddressOption = Annotated[
    str | None,
    typer.Option(help="A Ray cluster, or 'auto'. Default: $RAY_ADDRESS, then an embedded Ray."),
]


def open_store(store: str | None, runs: list[str] | None) -> "Store":
    from farm.errors import printable
    from farm.store import Store

    opened = Store(store, runs=runs or ())
    for unseen in opened.unseen_runs():
        typer.echo(
            f'The newest run of "{printable(unseen.sweep)}", {unseen.run}, is not shown: '
            f"its status is {unseen.status}.",
            err=True,
        )
    return opened

"""Options that several commands take."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

from farm.errors import printable

if TYPE_CHECKING:
    from farm.store import Store

Format = Literal["table", "csv", "spreadsheet", "json"]

_STORE = "A folder or s3:// address. Default: the sweep's store, $FARM_STORE, then ~/farm-store."
_RUNS = "Show this run instead of each sweep's latest. May be repeated."
_FORMAT = "How to print the rows. spreadsheet is CSV in which no text is taken for a formula."
_ADDRESS = "The address of a Ray cluster, or 'auto'. Default: $RAY_ADDRESS, then an embedded Ray."
_TRUST = "Allow the code that comes with the model to run."

StoreOption = Annotated[str | None, typer.Option(help=_STORE)]
RunsOption = Annotated[list[str] | None, typer.Option("--run", help=_RUNS)]
FormatOption = Annotated[Format, typer.Option("--format", help=_FORMAT)]
TrustOption = Annotated[bool, typer.Option("--trust-remote-code", help=_TRUST)]
NameOption = Annotated[str | None, typer.Option(help="Store the run under this sweep name.")]
AddressOption = Annotated[str | None, typer.Option(help=_ADDRESS)]


def open_store(store: str | None, runs: list[str] | None) -> "Store":
    from farm.store import Store

    opened = Store(store, runs=runs or ())
    for run in opened.unseen_runs():
        newest = f'The newest run of "{printable(run.sweep)}", {run.run},'
        typer.echo(f"{newest} is not shown: its status is {run.status}.", err=True)
    return opened

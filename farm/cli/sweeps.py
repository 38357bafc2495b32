"""Commands that run a sweep."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from farm.cli.options import AddressOption, FormatOption, NameOption, StoreOption, TrustOption

if TYPE_CHECKING:
    from farm.api.sweep import Sweep

app = typer.Typer()

SweepArgument = Annotated[Path | None, typer.Argument(help="A sweep file. Default: the demo.")]


def _in(panel: str, words: str, *flags: str) -> Any:
    return typer.Option(*flags, help=words, rich_help_panel=panel)


@app.command()
def run(
    sweep: SweepArgument = None,
    store: StoreOption = None,
    name: NameOption = None,
    address: AddressOption = None,
) -> None:
    """Run a sweep, or resume it."""
    from farm.api.sweep import Sweep

    _run(Sweep.given(sweep), store, name, address)


@app.command()
def plan(
    sweep: SweepArgument = None,
    store: StoreOption = None,
    gpu: Annotated[
        bool | None, typer.Option("--gpu/--cpu", help="What the cluster has. Default: as here.")
    ] = None,
    output: FormatOption = "table",
) -> None:
    """Tell a sweep's tokens, disk, GPU memory and probes, and what is stored. Loads no weights."""
    from farm.api.plan import plan, with_total
    from farm.cli.output import print_frame

    costs = plan(sweep, store=store, gpu=gpu)
    print_frame(with_total(costs) if output == "table" else costs, output, sizes=True)


@app.command()
def probe(
    files: Annotated[
        list[str], typer.Argument(help="CSV, TSV, JSON, JSON Lines, Parquet, Excel, or hf://...")
    ],
    model: Annotated[list[str], _in("Model", "A Hub id or a folder. May be repeated.")],
    test_files: Annotated[list[str] | None, _in("Data", "A file to score only.", "--test")] = None,
    text: Annotated[str | None, _in("Data", "The column of texts.")] = None,
    template: Annotated[str | None, _in("Data", 'Columns in words: "{a} {b}".')] = None,
    messages: Annotated[str | None, _in("Data", "The column of chats.")] = None,
    label: Annotated[str | None, _in("Data", "The column of labels.")] = None,
    positive: Annotated[str | None, _in("Data", "The label that counts as 1.")] = None,
    group: Annotated[str | None, _in("Data", "Equal values of this column share a split.")] = None,
    split: Annotated[str | None, _in("Data", "The column of your own splits, or none.")] = None,
    sheet: Annotated[str | None, _in("Data", "The sheet of a workbook.")] = None,
    encoding: Annotated[str | None, _in("Data", "Of a text file that is not Unicode.")] = None,
    methods: Annotated[
        list[str] | None,
        _in("Probes", "lr, mean-diff, lda, lr-pair, mean-diff-pair, ccs, ccr, crc.", "--method"),
    ] = None,
    positions: Annotated[
        list[str] | None,
        _in(
            "Probes",
            "last, mean, all, prompt-end, assistant, last-assistant, a column.",
            "--position",
        ),
    ] = None,
    layers: Annotated[list[int] | None, _in("Probes", "Default: all.", "--layer")] = None,
    penalties: Annotated[list[float] | None, _in("Probes", "For lr to try.", "--penalty")] = None,
    answer_template: Annotated[
        str | None, _in("Probes", 'For pair methods: "{text} That is {answer}".')
    ] = None,
    answers: Annotated[tuple[str, str] | None, _in("Probes", "For labels 0 and 1.")] = None,
    controls: Annotated[bool, _in("Probes", "Fit the five controls too.")] = True,
    revision: Annotated[list[str] | None, _in("Model", "May be repeated.")] = None,
    adapter: Annotated[str | None, _in("Model", "A LoRA adapter.")] = None,
    dtype: Annotated[str | None, _in("Model", "float32, tf32, bfloat16 or float16.")] = None,
    backend: Annotated[str | None, _in("Model", "transformers or vllm.")] = None,
    gpus: Annotated[int | None, _in("Model", "For each replica.")] = None,
    cpus: Annotated[int | None, _in("Model", "For each replica.")] = None,
    replicas: Annotated[int | None, _in("Model", "At most this many.")] = None,
    truncate: Annotated[bool, _in("Model", "Drop the start of a text that is too long.")] = False,
    trust_remote_code: TrustOption = False,
    store: StoreOption = None,
    name: NameOption = None,
    address: AddressOption = None,
) -> None:
    """Probe your own labelled texts or chats. Flags that take a list are repeated."""
    keys = {key: value for key, value in locals().items() if value not in (None, [])}
    from farm.api.sweep import Sweep

    where = [keys.pop(key, None) for key in ("store", "name", "address")]
    _run(Sweep.of_files(**keys), *where)


def _run(sweep: "Sweep", store: str | None, name: str | None, address: str | None) -> None:
    from farm.api.run import run
    from farm.cli.summary import print_summary

    print_summary(run(sweep, store=store, name=name, address=address))

"""Commands that run a sweep."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from farm.cli.options import AddressOption, FormatOption, NameOption, StoreOption, TrustOption

if TYPE_CHECKING:
    from farm.api.sweep import Sweep

app = typer.Typer()

Strings = list[str] | None
SweepArgument = Annotated[Path | None, typer.Argument(help="A sweep file. Default: the demo.")]

_METHODS = (
    "Methods to fit: lr, mean-diff or lda; lr-pair, mean-diff-pair, ccs, ccr or crc on pairs; "
    "rolling-mean, attention or rolling-attention over tokens."
)
_ON_MODEL = "A fine-tune or NAME@REVISION to score the test rows on too."
_POSITIONS = "Tokens to read: last, mean, all, prompt-end, assistant, last-assistant, or a column."
_ANSWER_TEMPLATE = 'How pair methods add an answer, as in "{text} That is {answer}".'
_LAYERS = "A layer to probe. Default: all, or three middle ones for methods over tokens."
_PENALTIES = "An L2 penalty for lr to try."
_GROUP = "A column of groups. The rows of a group share a split."
_FILES = "The files to probe: CSV, TSV, JSON, JSON Lines, Parquet, Excel, s3://... or hf://..."
_NODE_GB = "The memory of the largest node. Probes that need more are refused."
_GPU = "Plan for GPUs or for CPUs. Default: what this machine has."


def _option(panel: str, help: str, *flags: str) -> Any:
    return typer.Option(*flags, help=help, rich_help_panel=panel)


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
    gpu: Annotated[bool | None, typer.Option("--gpu/--cpu", help=_GPU)] = None,
    node_gb: Annotated[float | None, typer.Option(help=_NODE_GB)] = None,
    output: FormatOption = "table",
) -> None:
    """Show a sweep's work, disk, memory and time, and what is stored. Loads no weights."""
    from farm.api.plan import plan, with_total
    from farm.cli.output import print_frame

    costs = plan(sweep, store=store, gpu=gpu, node_gb=node_gb)
    print_frame(with_total(costs) if output == "table" else costs, output, sizes=True)


@app.command()
def probe(
    files: Annotated[list[str], typer.Argument(help=_FILES)],
    model: Annotated[list[str], _option("Model", "A model's Hub id or folder. May be repeated.")],
    test_files: Annotated[Strings, _option("Data", "A file to score only.", "--test")] = None,
    on_model: Annotated[Strings, _option("Data", _ON_MODEL)] = None,
    text: Annotated[str | None, _option("Data", "The column of texts.")] = None,
    template: Annotated[str | None, _option("Data", 'Join columns, as in "{a} {b}".')] = None,
    messages: Annotated[str | None, _option("Data", "The column of chats.")] = None,
    label: Annotated[str | None, _option("Data", "The column of labels.")] = None,
    positive: Annotated[str | None, _option("Data", "The label that counts as 1.")] = None,
    group: Annotated[str | None, _option("Data", _GROUP)] = None,
    split: Annotated[str | None, _option("Data", "The column of your own splits, or none.")] = None,
    sheet: Annotated[str | None, _option("Data", "The workbook's sheet to read.")] = None,
    encoding: Annotated[str | None, _option("Data", "The encoding, if not Unicode.")] = None,
    methods: Annotated[Strings, _option("Probes", _METHODS, "--method")] = None,
    positions: Annotated[Strings, _option("Probes", _POSITIONS, "--position")] = None,
    layers: Annotated[list[int] | None, _option("Probes", _LAYERS, "--layer")] = None,
    penalties: Annotated[list[float] | None, _option("Probes", _PENALTIES, "--penalty")] = None,
    answer_template: Annotated[str | None, _option("Probes", _ANSWER_TEMPLATE)] = None,
    answers: Annotated[tuple[str, str] | None, _option("Probes", "Answers for 0 and 1.")] = None,
    controls: Annotated[bool, _option("Probes", "Fit the five controls too.")] = True,
    cross_validate: Annotated[bool, _option("Probes", "Test small data in five folds.")] = True,
    by: Annotated[Strings, _option("Probes", "A column to break the results down by.")] = None,
    revision: Annotated[Strings, _option("Model", "A branch, tag or commit. Repeatable.")] = None,
    adapter: Annotated[str | None, _option("Model", "A LoRA adapter's Hub id or folder.")] = None,
    dtype: Annotated[str | None, _option("Model", "float32, tf32, bfloat16 or float16.")] = None,
    backend: Annotated[str | None, _option("Model", "Use transformers or vllm.")] = None,
    gpus: Annotated[int | None, _option("Model", "The GPUs of each replica.")] = None,
    cpus: Annotated[int | None, _option("Model", "The CPUs of each replica.")] = None,
    replicas: Annotated[int | None, _option("Model", "The most replicas to load.")] = None,
    truncate: Annotated[bool, _option("Model", "Drop the start of overlong texts.")] = False,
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

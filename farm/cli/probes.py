"""Commands that export a probe and use it."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from farm.cli.options import FormatOption, RunsOption, StoreOption, TrustOption, open_store
from farm.errors import FarmError, printable, printable_lines

app = typer.Typer()

_FPR = "Add a threshold for this rate of false positives."
_CALIBRATE = "Set the threshold on this file of negative rows, and not on test rows."
_OUT = "Score on Ray, into this folder of Parquet parts. Running again resumes."
_ON_MODEL = "Run a fine-tune or NAME@REVISION in place of the probe's own model."
_HTML = "Write a page of the highest-scoring rows, with their tokens shaded."
_TRUNCATE = "Drop the start of a text that is too long."
FolderArgument = Annotated[Path, typer.Argument(help="A folder written by `farm export`.")]
MovedOption = Annotated[str | None, typer.Option(help="The model's folder, if it has moved.")]
Filter = Annotated[str | None, typer.Option(rich_help_panel="Which probe")]


@app.command()
def export(
    out: Annotated[Path, typer.Option(help="A new folder to write.")],
    fpr: Annotated[float | None, typer.Option(help=_FPR)] = None,
    calibrate: Annotated[str | None, typer.Option(help=_CALIBRATE)] = None,
    text: Annotated[str | None, typer.Option(help="That file's column of texts or chats.")] = None,
    truncate: Annotated[bool, typer.Option("--truncate", help=_TRUNCATE)] = False,
    probe: Filter = None,
    sweep: Filter = None,
    study: Filter = None,
    model: Filter = None,
    method: Filter = None,
    trained_on: Filter = None,
    position: Filter = None,
    layer: Annotated[int | None, typer.Option(rich_help_panel="Which probe")] = None,
    store: StoreOption = None,
    runs: RunsOption = None,
    trust: TrustOption = False,
) -> None:
    """Write the probe that was chosen on validation rows, as safetensors and JSON."""
    from farm.exported.card import Card
    from farm.exported.export import export
    from farm.exported.threshold import describe_threshold

    filters: dict[str, Any] = {"probe_id": probe, "sweep": sweep, "study": study, "model": model}
    filters |= {"method": method, "trained_on": trained_on, "position": position, "layer": layer}
    filters |= {"column": text, "truncate": truncate, "trust_remote_code": trust}
    folder = export(open_store(store, runs), out, fpr=fpr, calibrate=calibrate, **filters)
    card, _ = Card.read(folder)
    summary = f"{card.method} of {card.trained_on}, at layer {card.layer} of {card.model.name}:"
    print(printable(summary), file=sys.stderr)
    print(folder, flush=True)
    if card.threshold is not None and card.fpr and card.calibration:
        for line in describe_threshold(card.threshold, card.fpr, card.calibration):
            print(printable(line), file=sys.stderr)


def _on_ray(help: str, *flags: str) -> Any:
    return typer.Option(*flags, help=help, rich_help_panel="With --out")


@app.command()
def score(
    folder: FolderArgument,
    files: Annotated[list[str], typer.Argument(help="Rows in any form that `probe` reads.")],
    out: Annotated[str | None, typer.Option(help=_OUT)] = None,
    html: Annotated[Path | None, typer.Option(help=_HTML)] = None,
    text: Annotated[str | None, typer.Option(help="The column of texts or chats.")] = None,
    sheet: Annotated[str | None, typer.Option(help="The workbook's sheet to read.")] = None,
    encoding: Annotated[str | None, typer.Option(help="The encoding, if not Unicode.")] = None,
    tokens: Annotated[bool, typer.Option("--tokens", help="Score each token too.")] = False,
    truncate: Annotated[bool, typer.Option("--truncate", help=_TRUNCATE)] = False,
    on_model: Annotated[str | None, typer.Option(help=_ON_MODEL)] = None,
    model: MovedOption = None,
    trust: TrustOption = False,
    output: FormatOption = "table",
    more: Annotated[list[Path] | None, _on_ray("Another probe for the pass.", "--probe")] = None,
    backend: Annotated[str | None, _on_ray("Use transformers or vllm.")] = None,
    gpus: Annotated[int | None, _on_ray("The GPUs of each replica.")] = None,
    cpus: Annotated[int | None, _on_ray("The CPUs of each replica.")] = None,
    replicas: Annotated[int | None, _on_ray("The most replicas to load.")] = None,
    address: Annotated[str | None, _on_ray("The address of a Ray cluster, or 'auto'.")] = None,
) -> None:
    """Add an exported probe's log-odds to each row of some files."""
    from farm.cli.scoring import score_here, score_on_ray

    reading = {"column": text, "sheet": sheet, "encoding": encoding, "tokens": tokens}
    loading = {
        "model": model,
        "on_model": on_model,
        "trust_remote_code": trust,
        "truncate": truncate,
    }
    ray = {"backend": backend, "gpus": gpus, "cpus": cpus, "replicas": replicas, "address": address}
    ray = {name: value for name, value in ray.items() if value is not None}
    if out is None and (flags := [*ray, *["probe"] * bool(more)]):
        raise FarmError(f"--{flags[0]} is for scoring on Ray. Add --out with a folder.")
    if out is not None and html:
        raise FarmError("--html is for a file that fits in memory. Leave out --out.")
    if out is None:
        score_here(folder, files, loading, reading, html, output)
    else:
        score_on_ray([folder, *(more or ())], files, out, loading | reading | ray)


@app.command()
def steer(
    folder: FolderArgument,
    prompt: Annotated[str, typer.Argument(help="A text to continue, or a turn to answer.")],
    strength: Annotated[float, typer.Option(help="How far to steer, in gaps between label means.")],
    max_tokens: Annotated[int, typer.Option(help="The most new tokens to generate.")] = 60,
    model: MovedOption = None,
    trust: TrustOption = False,
) -> None:
    """Generate with an exported probe's direction added."""
    from farm.exported.probe import Probe

    probe = Probe.load(folder, model=model, trust_remote_code=trust)
    print(printable_lines(probe.steer(prompt, strength, max_tokens=max_tokens)))

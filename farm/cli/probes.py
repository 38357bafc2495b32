"""Commands that export a probe and use it."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from farm.cli.options import FormatOption, RunsOption, StoreOption, TrustOption, open_store
from farm.errors import printable, printable_lines

if TYPE_CHECKING:
    from farm.exported.probe import Probe

app = typer.Typer()

_FPR = "Add a threshold for this rate of false positives, set on test rows."
_TRUNCATE = "Drop the start of a text that is too long."
FolderArgument = Annotated[Path, typer.Argument(help="A folder written by `farm export`.")]
MovedOption = Annotated[str | None, typer.Option(help="The model's folder, if it has moved.")]
Filter = Annotated[str | None, typer.Option(rich_help_panel="Which probe")]


@app.command()
def export(
    out: Annotated[Path, typer.Option(help="A new folder to write.")],
    fpr: Annotated[float | None, typer.Option(help=_FPR)] = None,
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
) -> None:
    """Write the probe that was chosen on validation rows, as safetensors and JSON."""
    from farm.exported.card import Card
    from farm.exported.export import export
    from farm.exported.threshold import describe_threshold

    filters: dict[str, Any] = {"probe_id": probe, "sweep": sweep, "study": study, "model": model}
    filters |= {"method": method, "trained_on": trained_on, "position": position, "layer": layer}
    folder = export(open_store(store, runs), out, fpr=fpr, **filters)
    card, _ = Card.read(folder)
    summary = f"{card.method} of {card.trained_on}, at layer {card.layer} of {card.model.name}:"
    print(printable(summary), file=sys.stderr)
    print(folder, flush=True)
    if card.threshold is not None and card.fpr and card.calibration:
        for line in describe_threshold(card.threshold, card.fpr, card.calibration):
            print(printable(line), file=sys.stderr)


@app.command()
def score(
    folder: FolderArgument,
    file: Annotated[str, typer.Argument(help="Rows to score, in any form that `probe` reads.")],
    text: Annotated[str | None, typer.Option(help="The column of texts or chats.")] = None,
    sheet: Annotated[str | None, typer.Option(help="The workbook's sheet to read.")] = None,
    encoding: Annotated[str | None, typer.Option(help="The encoding, if not Unicode.")] = None,
    tokens: Annotated[bool, typer.Option("--tokens", help="Score each token too.")] = False,
    truncate: Annotated[bool, typer.Option("--truncate", help=_TRUNCATE)] = False,
    model: MovedOption = None,
    trust: TrustOption = False,
    output: FormatOption = "table",
) -> None:
    """Add an exported probe's log-odds to each row of a file."""
    from farm.cli.output import print_frame

    probe = _load(folder, model, trust, truncate)
    scores = probe.score_file(file, column=text, sheet=sheet, encoding=encoding, tokens=tokens)
    print_frame(scores, output)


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
    words = _load(folder, model, trust).steer(prompt, strength, max_tokens=max_tokens)
    print(printable_lines(words))


def _load(folder: Path, model: str | None, trust: bool, truncate: bool = False) -> "Probe":
    from farm.exported.probe import Probe

    return Probe.load(folder, model=model, trust_remote_code=trust, truncate=truncate)

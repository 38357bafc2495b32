"""The command that checks a model."""

from typing import Annotated

import typer

from farm.cli.options import FormatOption, TrustOption
from farm.errors import FarmError

app = typer.Typer()


@app.command()
def check(
    model: Annotated[str, typer.Argument(help="The model's Hub id or folder.")],
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit.")] = None,
    adapter: Annotated[str | None, typer.Option(help="A LoRA adapter to load.")] = None,
    backend: Annotated[str, typer.Option(help="Use transformers or vllm.")] = "transformers",
    gpus: Annotated[int | None, typer.Option(help="How many GPUs to use. Default: all.")] = None,
    trust: TrustOption = False,
    output: FormatOption = "table",
) -> None:
    """Compare a model's fast path with plain transformers, and each dtype with float32."""
    from farm.api.check import check_parity, measure_drifts
    from farm.api.resolve import ResolvedModel
    from farm.api.sweep import ModelSettings
    from farm.cli.output import print_frame

    keys = {"revision": revision, "adapter": adapter, "backend": backend, "gpus": gpus}
    keys["trust_remote_code"] = trust
    resolved = ResolvedModel.of(ModelSettings.of({"name": model, **keys}))
    rows = check_parity(resolved)
    print_frame(rows, output)
    way = rows["way"][-1]
    if not rows.filter(way=way)["agrees"].all():
        raise FarmError(f"{model} does not agree with plain transformers. Do not use it this way.")
    typer.echo(f"A run will use {way}, which agree with plain transformers.", err=True)
    for dtype, is_default, blocks, median, most in measure_drifts(resolved).rows():
        name = dtype + ", its default on a GPU," * is_default
        if median is None:
            typer.echo(f"{name} overflows, or does not run this model.", err=True)
        else:
            typical = f"{median:.2%} of their spread at the median of {blocks} layers"
            typer.echo(f"{name} moves vectors by {typical}, and by {most:.2%} at most.", err=True)

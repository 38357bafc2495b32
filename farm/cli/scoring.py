"""The two ways in which `farm score` runs, and what each prints."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from farm.cli.options import Format
from farm.errors import printable

Keywords = Mapping[str, Any]


def score_here(
    folder: Path,
    files: Sequence[str],
    loading: Keywords,
    reading: Keywords,
    html: Path | None,
    output: Format,
) -> None:
    import polars as pl

    from farm.cli.output import print_frame
    from farm.exported.probe import Probe
    from farm.report.token_page import token_page
    from farm.store.storage import Storage
    from farm.util.folders import page_path

    page, probe = html and page_path(html), Probe.load(folder, **loading)
    keywords = {**reading, "tokens": reading["tokens"] or bool(page)}
    frames = [probe.score_file(file, **keywords) for file in files]
    scored = pl.concat(frames, how="diagonal_relaxed")
    if page:
        shown = scored if probe.card.threshold is not None else scored.drop("flagged", strict=False)
        text = token_page(shown, repr(probe).strip("<>"))
        Storage(page.parent).write_bytes(page.name, text.encode())
        print(page, file=sys.stderr)
        scored = scored if reading["tokens"] else scored.drop("tokens", "token_scores")
    print_frame(scored, output)


def score_on_ray(
    probes: Sequence[Path], files: Sequence[str], out: str, keywords: Keywords
) -> None:
    from farm.api.score import score

    scored = score(probes, files, out, **keywords)
    good = scored.rows - scored.errors
    print(printable(f"{scored.out} has {scored.rows:,} rows, of which {good:,} have scores."))
    if scored.rows_reused:
        print(f"An earlier run had done {scored.rows_reused:,} of them.")
    if scored.errors:
        print(f"{scored.errors:,} rows could not be scored. Their column `error` says why.")
    for column, count in scored.flagged.items() if good else ():
        print(printable(f"{column}: {count:,} rows ({count / good:.2%})"))

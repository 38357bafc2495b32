"""A page of scored rows, with each token shaded by its score."""

import polars as pl

from farm.report.templates import render

MOST_ROWS, MOST_TOKENS = 200, 200_000


def token_page(scored: pl.DataFrame, title: str) -> str:
    """Shows the rows with the highest scores, as many as a browser can bear."""
    columns = [name for name in ("score", "flagged", "tokens", "token_scores") if name in scored]
    rows = scored.select(columns).with_row_index("number", 1)
    rows = rows.sort("score", descending=True, maintain_order=True).head(MOST_ROWS)
    count = max(1, int((rows["tokens"].list.len().cum_sum() <= MOST_TOKENS).sum()))
    return render("scores.html", title=title, total=len(scored), rows=rows.head(count).to_dicts())

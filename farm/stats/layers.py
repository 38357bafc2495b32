"""Chooses a layer without looking at test rows."""

from collections.abc import Sequence

import polars as pl


def best_layers(results: pl.DataFrame, merit: pl.Expr, *, within: Sequence[str]) -> pl.Series:
    """For each group, the `probe_id` of highest merit on validation rows; the first of equals."""
    return (
        results.filter(pl.col("split") == "validation", merit.is_not_null())
        .sort(-merit, "layer")
        .unique(within, keep="first", maintain_order=True)
        .get_column("probe_id")
    )

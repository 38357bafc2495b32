"""Grouped cross-validation, in which the splits rotate until every group has been tested."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import polars as pl

from farm.data.splits import split_of
from farm.prompts import Split
from farm.stats.evaluator import Evaluator, ProbeName, Row, ScoredProbe
from farm.stats.layers import LayerResult, best_layers
from farm.stats.rows import Rows

FOLDS = 5
MOST_ROWS = 5000
ENOUGH_GROUPS = 500
"""Of the rarer label. With these, a single split's test rows give a tight interval."""


def other_folds(rows: Rows, files: tuple[str, ...]) -> list[Rows]:
    """Gives the rows under each other rotation, or none for many rows or the user's own splits."""
    indices = rows.where(dataset=files)
    own = rows.frame[indices]
    groups = min(part["group_id"].n_unique() for _, part in own.group_by("label"))
    if len(own) > MOST_ROWS or groups >= ENOUGH_GROUPS or _splits(own, 0) != own["split"].to_list():
        return []
    # A test file is measured once, with the probe that can be exported.
    unused = pl.Series("split", ["unused"] * len(rows.frame))
    return [
        Rows(rows.frame.with_columns(unused.clone().scatter(indices, _splits(own, fold))))
        for fold in range(1, FOLDS)
    ]


def _splits(frame: pl.DataFrame, fold: int) -> list[Split]:
    return [split_of(group, rotation=fold / FOLDS) for group in frame["group_id"]]


class FoldEvaluator(Evaluator):
    """Stores nothing, as a fold's probes only serve to measure the method."""

    def tables(
        self, probes: Iterable[ScoredProbe], /, **more: Iterable[Row]
    ) -> dict[str, pl.DataFrame]:
        return {}


class Fold:
    """One rotation of the splits, with every probe's result at every layer."""

    def __init__(self, rows: Rows, results: Sequence[LayerResult]) -> None:
        self.test_rows = rows.where(split="test")
        self.chosen: Mapping[ProbeName, LayerResult] = best_layers(results)
        self.at_layer: Mapping[tuple[ProbeName, Any], LayerResult] = {
            (result.name, result.layer): result for result in results
        }

"""What a study gives the report."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import altair as alt
import polars as pl

Row = Mapping[str, Any]
Query = Callable[[str], pl.DataFrame]
Draw = Callable[[pl.DataFrame], alt.Chart | alt.LayerChart]
Cell = tuple[str, str, str]
"""A run, a study and a model. A query has these three columns, unless it pools over them."""

CELL = ("run", "study", "model")
POOLED: Cell = ("", "All models and datasets", "")
"""Stands for several cells. Any cell without a run is titled by its study alone."""


@dataclass(frozen=True)
class Finding:
    claim: str
    evidence: str


@dataclass(frozen=True)
class Table:
    """One for each study and model. Columns `x_low` and `x_high` are shown as x's interval."""

    name: str
    title: str
    caption: str
    sql: str
    headings: Mapping[str, str]
    """By column."""


@dataclass(frozen=True)
class Figure:
    name: str
    title: str
    caption: str
    sql: str
    draw: Draw
    """One panel's chart, with no data of its own. It is given all rows, to set common scales."""
    panels: Sequence[str] = ("study", "model")
    """The columns that tell panels apart. Values of the last one that varies are side by side."""
    aspect: float = 0.6


@dataclass(frozen=True)
class Chapter:
    title: str
    introduction: str
    tables: Sequence[Table] = ()
    figures: Sequence[Figure] = ()
    findings: Callable[[Query], Mapping[Cell, Sequence[Finding]]] = lambda _query: {}
    """Words the results, given a function that runs SQL."""


def ranged(row: Row, name: str) -> str:
    """Words a column for a finding, with its interval if it has one."""
    if row[name] is None:
        return "undefined"
    low, high = row[f"{name}_low"], row[f"{name}_high"]
    interval = "" if low is None or high is None else f" ({low:.2f} to {high:.2f})"
    return f"{row[name]:.2f}{interval}"

"""The room that a panel needs, from what is drawn in it. The page fits panels within that."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import polars as pl

Spec = Mapping[str, Any]

LONGEST_LABEL, LETTER, SMALLEST = 140, 7, 130
"""In pixels, as all sizes here are."""


@dataclass(frozen=True)
class Size:
    narrowest: int = 230
    widest: int = 440
    height: int | None = None
    """If None, it follows the width by the figure's aspect."""
    axis: int = 70
    """The room for the vertical axis."""


def marks(spec: Spec) -> Iterator[Spec]:
    """Lists the layers of a chart that draw, each with the encodings that it inherits."""
    if "mark" in spec:
        mark = {"type": spec["mark"]} if isinstance(spec["mark"], str) else spec["mark"]
        yield {"encoding": {}, **spec, "mark": mark}
    for layer in spec.get("layer", ()):
        encoding = {**spec.get("encoding", {}), **layer.get("encoding", {})}
        yield from marks({**layer, "encoding": encoding})


def sized(
    panel: Spec, rows: pl.DataFrame, beside: str, *, is_crowded: bool
) -> Iterator[tuple[pl.DataFrame, Size]]:
    """Splits `rows` into sets of panels of one size. The column `beside` tells panels apart."""
    by_type = {mark["mark"]["type"]: mark["encoding"] for mark in marks(panel)}
    axes = [by_type.get("rect", {}).get(axis, {}) for axis in "xy"]
    if not all(
        a.get("type") in ("nominal", "ordinal") and a.get("field", "") in rows for a in axes
    ):
        yield rows, Size(narrowest=320, widest=520) if is_crowded else Size()
        return
    x, y = (axis["field"] for axis in axes)
    counts = rows.select(pl.col(x).n_unique().over(beside)).to_series()
    for across in counts.unique(maintain_order=True):
        alike = rows.filter(counts == across)
        yield alike, _heat_map(across, alike[y].unique(), has_numbers="text" in by_type)


def _heat_map(across: int, down: pl.Series, *, has_numbers: bool) -> Size:
    if not has_numbers:
        side = min(Size.widest, max(SMALLEST, 12 * across))
        return Size(min(Size.narrowest, side), side)
    label = min(LONGEST_LABEL, LETTER * max(len(str(name)) for name in down))
    widths = max(SMALLEST, 34 * across), max(SMALLEST, 52 * across)
    return Size(*widths, height=28 * len(down), axis=max(Size.axis, label + 30))

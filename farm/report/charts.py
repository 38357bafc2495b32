"""Vega-Lite building blocks, and the layout of a figure's panels."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, cast

import altair as alt
import polars as pl
import polars.selectors as cs

from farm.report.parts import Figure
from farm.report.sizes import marks, sized

# Okabe and Ito's colours, which stay apart under colour blindness.
BLUE, ORANGE, GREEN, PINK, GREY = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#767676"
TEAL = "#17becf"
METHOD_COLOURS = {
    "lr": BLUE,
    "mean-diff": ORANGE,
    "ccs": GREEN,
    "ccr": PINK,
    "crc": "#882255",
    "lda": "#8c6d31",
    "lr-pair": "#56b4e9",
    "mean-diff-pair": "#e69f00",
    "rolling-mean": "#44aa99",
    "attention": "#332288",
    "rolling-attention": "#aa4499",
    "shuffled-labels": "#c4c4c4",
    "random": "#999999",
    "embeddings": "#7b3294",
    "bag-of-words": "#111111",
    "length": "#a6a600",
    "lm-head": GREY,
    "lm-head-rescaled": "#111111",
}
CHANCE = ["random", "noise"]
"""Series that are there for their bands, which therefore never fade."""
MOST_BANDS = 3
"""The most series whose bands can be told apart."""
EVERY_SERIES = "all series"
STYLE = {
    "font": "Helvetica, Arial, sans-serif",
    "view": {"stroke": None},
    "axisY": {"tickCount": 5},
    "axis": {"grid": False, "titleFontWeight": "normal", "labelFontSize": 11},
    "legend": {"orient": "top", "labelFontSize": 12, "symbolOpacity": 1},
    "header": {"labelFontSize": 12, "labelPadding": 4},
    "title": {"fontSize": 13, "anchor": "start"},
}


def colours(column: str, palette: Mapping[str, str], frame: pl.DataFrame) -> alt.Color:
    """Makes a legend of the values that occur, each in the colour that it has in every figure."""
    present = frame[column].unique().sort().to_list()
    shown = [value for value in dict.fromkeys([*palette, *present]) if value in present]
    scale = alt.Scale(domain=shown, range=[palette.get(value, TEAL) for value in shown])
    return alt.Color(f"{column}:N", scale=scale, title=None)


def extent(frame: pl.DataFrame, at_least: tuple[float, float]) -> list[float]:
    """Finds a range that holds every interval, for all of a figure's panels."""
    columns = frame.select("value", "low", "high").cast(pl.Float64)
    ends = pl.concat(columns.get_columns()).drop_nulls().to_list()
    return [min([at_least[0], *ends]), max([at_least[1], *ends])]


def tooltips(frame: pl.DataFrame) -> list[alt.Tooltip]:
    return [
        alt.Tooltip(name, type="quantitative" if kind.is_numeric() else "nominal")
        for name, kind in frame.schema.items()
    ]


def curves(
    frame: pl.DataFrame,
    colour: alt.Color,
    *,
    title: str,
    domain: Sequence[float],
    x: str = "layer",
    dash: str | None = None,
    apart: Sequence[str] = (),
    reference: float | None = None,
) -> alt.LayerChart:
    """Draws `value` against `x`, in a band from `low` to `high`. Rows with no `x` are level.

    Rows that are true in a column `chosen` get a ring and a bar for their interval. The bands of
    many series fade until the reader highlights one.
    """
    y_scale = alt.Scale(domain=list(domain), clamp=True, nice=False, zero=False)
    y_axis = alt.Axis(title=title, grid=True, gridColor="#ececec")
    y = alt.Y("value:Q", axis=y_axis, scale=y_scale)
    band_y = alt.Y("low:Q", axis=y_axis, scale=y_scale), alt.Y2("high:Q")
    x_axis = alt.Axis(tickCount=6, format="~g")
    if frame[x].dtype.is_integer():
        x_axis.labelExpr = "datum.value % 1 ? '' : datum.label"
        x_axis.tickOpacity = alt.ExprRef("datum.value % 1 ? 0 : 1")
    along = alt.X(f"{x}:Q", axis=x_axis, scale=alt.Scale(zero=False, nice=False, padding=8))
    placed = alt.Chart().transform_filter(f"isValid(datum.{x})").encode(along, colour)
    level = alt.Chart().transform_filter(f"!isValid(datum.{x})").encode(colour)
    if detail := [alt.Detail(f"{column}:N") for column in (dash, *apart) if column]:
        placed = placed.encode(detail=detail)
    series = cast("dict[str, str]", colour.to_dict())["field"]
    is_crowded = frame[series].n_unique() > MOST_BANDS
    has_choices = "chosen" in frame and frame["chosen"].any()
    faint = 0 if has_choices else 0.25 / frame[series].n_unique()
    ink = _opacity(series, 1, highlighted=1, others=0.12)
    band = _opacity(series, faint if is_crowded else 0.13, highlighted=0.2, others=0)
    if not has_choices:
        is_chance = f"highlight == '{EVERY_SERIES}' && indexof({CHANCE}, datum['{series}']) >= 0"
        band = alt.ExprRef(f"{is_chance} ? 0.13 : {band.expr}")
    line = placed.mark_line(strokeWidth=1.8, opacity=ink, style="series").encode(y)
    if dash:
        dashes = alt.Scale(domain=frame[dash].unique().sort().to_list(), range=[[1, 0], [3, 3]])
        line = line.encode(alt.StrokeDash(f"{dash}:N", scale=dashes, title=None))
    bounded, tooltip = _with_ends(placed), tooltips(frame)
    layers = [
        _with_ends(level).mark_rect(opacity=band).encode(*band_y),
        level.mark_rule(strokeDash=[6, 3], opacity=ink).encode(y, tooltip=tooltip),
        bounded.mark_area(opacity=band).encode(*band_y),
        line,
        placed.mark_circle(size=12, opacity=ink).encode(y, tooltip=tooltip),
    ]
    if frame[x].n_unique() <= 8:
        # A band over one layer has no width.
        bars = _opacity(series, 0 if is_crowded else 0.5, highlighted=0.5, others=0)
        layers.append(bounded.mark_rule(opacity=bars).encode(*band_y))
    if has_choices:
        ring = placed.transform_filter("datum.chosen").mark_point(size=90, opacity=ink)
        bar = (
            bounded.transform_filter("datum.chosen")
            .transform_window(place="row_number()", bars="count()", groupby=[x], frame=[None, None])
            .mark_rule(opacity=ink, xOffset=alt.ExprRef("3 * (datum.place - (datum.bars + 1) / 2)"))
        )
        layers += [bar.encode(*band_y), ring.encode(y, tooltip=tooltip)]
    if reference is not None:
        once = alt.Chart().transform_aggregate(rows="count()")
        layers.insert(0, once.mark_rule(color="#bbb").encode(y=alt.datum(reference)))
    return alt.LayerChart(layer=layers)


def _opacity(series: str, usual: float, *, highlighted: float, others: float) -> alt.ExprRef:
    """Makes an opacity that follows the parameter `highlight`, which `lay_out` defines."""
    picked = f"(highlight == datum['{series}'] ? {highlighted} : {others})"
    return alt.ExprRef(f"highlight == '{EVERY_SERIES}' ? {usual} : {picked}")


def by_method(
    frame: pl.DataFrame,
    title: str = "AUROC",
    domain: tuple[float, float] = (0, 1),
    reference: float | None = 0.5,
    stretch: bool = False,
) -> alt.LayerChart:
    """Draws a curve for each method. With `stretch`, `domain` grows to hold every interval."""
    colour = colours("method", METHOD_COLOURS, frame)
    shown = extent(frame, domain) if stretch else domain
    return curves(frame, colour, title=title, domain=shown, reference=reference)


def ranges(frame: pl.DataFrame, *, by: str, title: str) -> alt.LayerChart:
    """Draws a point and a range for each value of `by`, read upwards."""
    scale = alt.Scale(domain=[max(-1, (e := extent(frame, (0, 1)))[0]), min(2, e[1])], clamp=True)
    axis = alt.Axis(title=title, grid=True, gridColor="#ececec")
    names = alt.X(f"{by}:N", title=None, axis=alt.Axis(labelAngle=-40, labelLimit=90))
    base = alt.Chart().encode(names)
    if "gap" in frame:
        shades = {"wide enough": BLUE, "too small": GREY}
        base = base.encode(colours("gap", shades, frame).title("gap"))
    bounded = _with_ends(base)
    bars = bounded.mark_rule().encode(alt.Y("low:Q", scale=scale, axis=axis), alt.Y2("high:Q"))
    value = alt.Y("value:Q", scale=scale, axis=axis)
    points = base.mark_circle(size=60, opacity=1).encode(value, tooltip=tooltips(frame))
    return alt.LayerChart(layer=[bars, points])


def _with_ends(chart: alt.Chart) -> alt.Chart:
    """Gives a value with no interval one of no height, as Vega warns of a layer with no rows."""
    low, high = (f"isValid(datum.{end}) ? datum.{end} : datum.value" for end in ("low", "high"))
    filled: alt.Chart = chart.transform_calculate(low=low, high=high)
    return filled


def lay_out(figure: Figure, frame: pl.DataFrame) -> dict[str, Any]:
    """Stacks titled rows of panels. The page resizes them and wraps them to its width."""
    frame = frame.with_columns(cs.float().round_sig_figs(4))
    varying = [column for column in figure.panels if frame[column].n_unique() > 1]
    beside = (varying or figure.panels)[-1]
    above = [column for column in figure.panels if column != beside]
    frame = frame.sort(figure.panels, maintain_order=True).with_columns(
        (f"{column}: " + pl.col(column).cast(pl.String).str.strip_suffix(".0")).alias(column)
        for column in figure.panels
        if frame[column].dtype.is_numeric()
    )
    sections = frame.partition_by(above, as_dict=True)
    order = frame[beside].unique(maintain_order=True).to_list()
    facet = alt.Facet(f"{beside}:N", title=None, sort=order)
    faceted = figure.draw(frame).facet(facet, data=alt.NamedData("rows"))
    row = faceted.resolve_scale(x="independent", y="shared").to_dict()
    schema = row.pop("$schema")
    del row["config"]
    lines = (mark for mark in marks(row["spec"]) if mark["mark"].get("style") == "series")
    columns = sorted({line["encoding"]["color"]["field"] for line in lines})
    series = [name for column in columns for name in frame[column].unique().sort()]
    is_crowded = len(series) > MOST_BANDS
    highlight: dict[str, Any] = {"name": "highlight", "value": EVERY_SERIES}
    if is_crowded:
        options = [EVERY_SERIES, *series]
        highlight["bind"] = {"input": "select", "name": "Highlight ", "options": options}
    stacked, sizes = [], []
    for names, section in sections.items():
        for rows, size in sized(row["spec"], section, beside, is_crowded=is_crowded):
            height = size.height or round(size.narrowest * figure.aspect)
            panel = row["spec"] | {"width": size.narrowest, "height": height}
            content = {"title": " · ".join(names), "data": {"values": rows.to_dicts()}}
            stacked.append(row | content | {"spec": panel, "columns": 3, "align": "each"})
            sizes.append(asdict(size))
    return {
        "$schema": schema,
        "config": STYLE,
        "background": "white",
        "usermeta": {"aspect": figure.aspect, "sizes": sizes},
        "params": [highlight],
        "vconcat": stacked,
    }

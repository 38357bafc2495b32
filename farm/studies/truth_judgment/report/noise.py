"""The published scores of a probe whose variants are independent noise, and their drawing."""

import math

import altair as alt
import polars as pl

from farm.report.charts import GREY
from farm.report.parts import Draw

E1_E2, E3, E4 = 1.15, 0.57, 1.15
E3_PLUS_E4 = round(E3 + E4, 2)
LOG_E3_E4 = math.log(E3 / E4)
SENSITIVITY = 0.26
"""A probe that overfits its no-prem training rows is scaled down, and then has less."""


def beside_noise(draw: Draw, value: float) -> Draw:
    """Adds a labelled line at the value that noise gives."""

    def with_line(frame: pl.DataFrame) -> alt.LayerChart:
        level = alt.Chart().transform_aggregate(rows="count()").encode(y=alt.datum(value))
        label = level.mark_text(text="noise", align="left", dx=3, dy=-6, color=GREY)
        line = level.mark_rule(color=GREY, strokeDash=[1, 3])
        return alt.LayerChart(layer=[*draw(frame).layer, line, label.encode(x=alt.value(0))])

    return with_line

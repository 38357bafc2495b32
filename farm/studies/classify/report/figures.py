"""Layer curves, models side by side, the transfer matrix and principal components."""

from functools import partial

import altair as alt
import polars as pl

from farm.report.charts import by_method, colours, curves, ranges, tooltips
from farm.report.parts import Figure
from farm.report.sizes import LONGEST_LABEL
from farm.studies.classify.report.score_figures import (
    BY_LENGTH,
    FILE_COLOURS,
    HISTOGRAMS,
    LABEL_COLOURS,
    ROC,
)

POINTS = 300


def _by_file(frame: pl.DataFrame) -> alt.LayerChart:
    return curves(frame, FILE_COLOURS, title="AUROC", domain=(0, 1), reference=0.5)


def _matrix(frame: pl.DataFrame) -> alt.LayerChart:
    files = frame["tested_on"].unique().sort().to_list()
    order = [*files, "all", "all others"]
    base = alt.Chart().encode(
        alt.X("tested_on:N", title="tested on", axis=alt.Axis(labelAngle=-40, labelLimit=90)),
        alt.Y("source:N", title=None, sort=order, axis=alt.Axis(labelLimit=LONGEST_LABEL)),
    )
    shade = alt.Color("value:Q", title="AUROC", scale=alt.Scale(scheme="redblue", domain=[0, 1]))
    ink = alt.when("abs(datum.value - 0.5) > 0.35").then(alt.value("white"))
    cells = base.mark_rect().encode(shade, tooltip=tooltips(frame))
    number, colour = alt.Text("value:Q", format=".2f"), ink.otherwise(alt.value("black"))
    return alt.LayerChart(layer=[cells, base.mark_text(fontSize=11).encode(number, color=colour)])


def _points(frame: pl.DataFrame) -> alt.Chart:
    points = alt.Chart().mark_circle(size=16, opacity=0.7)
    chart: alt.Chart = points.encode(
        alt.X("pc1:Q", axis=alt.Axis(labels=False)),
        alt.Y("value:Q", title="pc2", axis=alt.Axis(labels=False)),
        colours("label", LABEL_COLOURS, frame),
        tooltip=["text:N", "label:N"],
    )
    return chart


FIGURES = [
    Figure(
        "layers",
        "By layer",
        "Test AUROC on the data that each probe was trained on. A ring marks the layer that was "
        "chosen on validation rows, and its bar is the interval there. Dashed lines are the "
        "controls that read no layer of the model. Highlight a series to see all its intervals.",
        """
        SELECT run, study, model, method, trained_on || ' at ' || shown AS data,
            nullif(layer, 0) AS layer, value, low, high, chosen
        FROM metrics m
        JOIN (SELECT DISTINCT run, study, position AS shown FROM results WHERE NOT is_control)
            USING (run, study)
        WHERE metric = 'auroc' AND split = 'test' AND tested_on = trained_on AND value IS NOT NULL
            AND trained_on NOT LIKE 'all-but-%' AND (position = shown OR coalesce(layer, 0) = 0)
        QUALIFY rank() OVER (
            PARTITION BY run, study, model, method, trained_on, shown
            ORDER BY position IS DISTINCT FROM shown, coalesce(position, 'mean') != 'mean') = 1
        ORDER BY ALL""",
        partial(by_method, domain=(0.4, 1), stretch=True),
        ("study", "data", "model"),
        aspect=0.7,
    ),
    ROC,
    HISTOGRAMS,
    BY_LENGTH,
    Figure(
        "models",
        "Models side by side",
        "Test AUROC at the layer that was chosen for each model, where a study has more than one.",
        """
        SELECT run, study, model, trained_on, method || ' at ' || position AS probe,
            auroc AS value, auroc_low AS low, auroc_high AS high
        FROM results
        WHERE tested_on = trained_on AND trained_on NOT LIKE 'all-but-%' AND NOT is_control
            AND auroc IS NOT NULL
        QUALIFY count(DISTINCT (run, model)) OVER (PARTITION BY study) > 1
        ORDER BY ALL""",
        lambda frame: ranges(frame, by="model", title="AUROC"),
        ("study", "probe", "trained_on"),
    ),
    Figure(
        "matrix",
        "Transfer between files",
        "Test AUROC of a probe trained on a row's file and tested on a column's, at the layer "
        "chosen on its own validation rows. Below .5 it is reversed. The row “all others” leaves "
        "the column's file out. Point at a cell for its interval.",
        """
        SELECT run, study, model, method || ' at ' || position AS probe, layer, tested_on,
            if(trained_on = 'all-but-' || tested_on, 'all others', trained_on) AS source,
            auroc AS value, auroc_low AS low, auroc_high AS high
        FROM results r
        SEMI JOIN files f ON (f.run, f.study, f.dataset) = (r.run, r.study, r.tested_on)
        WHERE NOT is_control AND auroc IS NOT NULL AND source NOT LIKE 'all-but-%'
        QUALIFY count(DISTINCT tested_on) OVER (PARTITION BY run, study) > 1
        ORDER BY ALL""",
        _matrix,
        ("study", "probe", "model"),
    ),
    Figure(
        "transfer-by-layer",
        "Transfer by layer",
        "Test AUROC on every file, for probes trained on the panel's. Rings mark the layer that "
        "was chosen on validation rows. Picking another from these curves would use test rows to "
        "choose.",
        """
        SELECT run, study, model, method || ' at ' || position AS probe,
            'trained on ' || trained_on AS source, tested_on, layer, value, low, high, chosen
        FROM metrics m
        SEMI JOIN (FROM results WHERE NOT is_control) USING (run, study, method)
        SEMI JOIN files f ON (f.run, f.study, f.dataset) = (m.run, m.study, m.tested_on)
        WHERE metric = 'auroc' AND split = 'test' AND value IS NOT NULL
            AND trained_on NOT LIKE 'all-but-%'
        QUALIFY count(DISTINCT tested_on) OVER (PARTITION BY run, study) > 1
        ORDER BY ALL""",
        _by_file,
        ("study", "model", "probe", "source"),
    ),
    Figure(
        "components",
        "Principal components",
        f"Up to {POINTS} test rows of each file, on the two directions along which it varies "
        "most, at the best probe's layer. Labels play no part in finding them.",
        f"""
        SELECT run, study, model, position || ', layer ' || layer AS place, dataset,
            'label ' || t.label AS label, pc1, pc2 AS value, left(text, 120) AS text
        FROM projections t JOIN prompts p USING (run, study, dataset, example_id)
        WHERE t.split = 'test' AND side = 'single'
        QUALIFY row_number() OVER (
            PARTITION BY run, study, model, position, dataset ORDER BY hash(example_id)) <= {POINTS}
        ORDER BY ALL""",
        _points,
        ("study", "model", "place", "dataset"),
        aspect=0.8,
    ),
]

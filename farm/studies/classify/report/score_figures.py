"""The best probe's scores on test rows. The queries reduce any number of rows to a few hundred."""

import altair as alt
import polars as pl

from farm.report.charts import BLUE, ORANGE, colours, tooltips
from farm.report.parts import Figure

FILE_COLOURS = alt.Color("tested_on:N", title=None, scale=alt.Scale(scheme="tableau10"))
LABEL_COLOURS = {"label 0": ORANGE, "label 1": BLUE}
STEPS, BINS = 200, 30
"""An ROC curve is exact to 1 / STEPS in each rate, and a file's scores fill about BINS bins."""

_SCORES = """
        WITH best AS (
            SELECT DISTINCT run, study, model, probe_id,
                method || ' at ' || position || ', layer ' || layer AS probe
            FROM results WHERE is_best
        ), scored AS (
            FROM best JOIN scores USING (run, study, probe_id) WHERE isfinite(score)
        ), thresholds AS MATERIALIZED (
            SELECT probe_id,
                (avg(score) FILTER (label = 0) + avg(score) FILTER (label = 1)) / 2 AS threshold
            FROM scored SEMI JOIN prompt_formats USING (probe_id, dataset)
            WHERE split = 'validation' GROUP BY ALL
        ), tested AS (
            SELECT run, study, model, probe, threshold, label, score - threshold AS margin,
                dataset || if(is_test_file, ' (test file)', '') AS tested_on
            FROM scored JOIN thresholds USING (probe_id) JOIN files USING (run, study, dataset)
            WHERE split = 'test'
        )"""
_CURVE = "run, study, model, probe, threshold, tested_on"


def _roc(frame: pl.DataFrame) -> alt.LayerChart:
    scale, axis = alt.Scale(domain=[0, 1]), alt.Axis(tickCount=5, grid=True, gridColor="#ececec")
    x = alt.X("fpr:Q", title="false-positive rate", scale=scale, axis=axis)
    y = alt.Y("value:Q", title="recall", scale=scale, axis=axis)
    ends = {"x": alt.datum(0), "y": alt.datum(0), "x2": alt.datum(1), "y2": alt.datum(1)}
    curve = alt.Chart().encode(x, y, FILE_COLOURS)
    ring = curve.transform_filter("datum.is_threshold").mark_point(size=90, opacity=1)
    once = alt.Chart().transform_aggregate(rows="count()", groupby=["probe"])
    name = once.mark_text(align="right", dx=-4, dy=-10, limit=225)
    layers = [
        name.encode(x=alt.datum(1), y=alt.datum(0), text="probe:N"),
        once.mark_rule(color="#bbb").encode(**ends),
        curve.mark_line(strokeWidth=1.8).encode(order="flagged:Q"),
        ring.encode(tooltip=tooltips(frame)),
    ]
    return alt.LayerChart(layer=layers)


def _histograms(frame: pl.DataFrame) -> alt.LayerChart:
    tails = alt.Scale(type="sqrt")
    bars = alt.Chart().mark_rect(opacity=0.55)
    once = alt.Chart().transform_aggregate(rows="count()", groupby=["threshold"])
    layers = [
        bars.encode(
            alt.X(
                "above:Q", title="log-odds", axis=alt.Axis(tickCount=6), scale=alt.Scale(zero=False)
            ),
            alt.X2("up_to:Q"),
            alt.Y("value:Q", title="share of the label", axis=alt.Axis(format="%"), scale=tails),
            alt.Y2(datum=0),
            colours("label", LABEL_COLOURS, frame),
            tooltip=tooltips(frame),
        ),
        once.mark_rule(strokeDash=[6, 3]).encode(alt.X("threshold:Q", title="log-odds")),
    ]
    return alt.LayerChart(layer=layers)


def _by_length(frame: pl.DataFrame) -> alt.LayerChart:
    bins = frame["characters"].unique().sort().to_list()
    scale = alt.Scale(type="log", base=2, domain=[bins[0] / 1.3, bins[-1] * 1.3], nice=False)
    x = alt.X("characters:Q", title="characters, up to", scale=scale, axis=alt.Axis(values=bins))
    share = alt.Y("value:Q", title="share flagged", scale=alt.Scale(domain=[0, 1]))
    base = alt.Chart().encode(x, colours("rate", {"recall": BLUE, "false alarms": ORANGE}, frame))
    bars = base.transform_filter("isValid(datum.low)").mark_rule(opacity=0.6)
    layers = [
        bars.encode(alt.Y("low:Q", title="share flagged"), alt.Y2("high:Q")),
        base.mark_line().encode(share),
        base.mark_circle(opacity=1).encode(share, tooltip=tooltips(frame)),
    ]
    return alt.LayerChart(layer=layers)


BY_LENGTH = Figure(
    "by-length",
    "Recall and false alarms by length",
    "Held-out rows, at the threshold that was set on validation rows. A score that is a maximum "
    "over tokens rises with length, and a mean dilutes one telling sentence. A point with no bar "
    "has fewer than 20 groups, and says little. Point at it for its count.",
    """
    WITH rates AS (
        SELECT *, 'recall' AS rate, positives AS n,
            recall AS value, recall_low AS low, recall_high AS high
        FROM by_length
        UNION ALL
        SELECT *, 'false alarms', negatives,
            false_positive_rate, false_positive_rate_low, false_positive_rate_high
        FROM by_length
    )
    SELECT run, study, model, method || ' at ' || position AS probe, tested_on, characters, rate,
        n, value, low, high
    FROM rates WHERE n > 0
    ORDER BY ALL""",
    _by_length,
    ("study", "model", "probe", "tested_on"),
)
ROC = Figure(
    "roc",
    "ROC curves",
    "The best probe on validation rows, on the test rows of each file that has both labels. As the "
    "threshold falls, more rows of label 1 are found and more of label 0 are flagged. A ring marks "
    "the threshold midway between the labels' mean scores on validation rows, and the diagonal is "
    "chance. These are the curves of one split, with no intervals, and few rows make them rough.",
    f"""{_SCORES}, levels AS (
            SELECT {_CURVE}, margin, count(*) - sum(label) AS zeros, sum(label) AS ones
            FROM tested GROUP BY ALL
            UNION ALL  -- the curve starts above every score
            SELECT DISTINCT {_CURVE}, 'infinity'::DOUBLE, 0, 0 FROM tested
        ), points AS (
            SELECT {_CURVE}, (sum(zeros + ones) OVER falling)::BIGINT AS flagged,
                sum(zeros) OVER falling / nullif(sum(zeros) OVER curve, 0) AS fpr,
                sum(ones) OVER falling / nullif(sum(ones) OVER curve, 0) AS value,
                margin > 0 AND lead(margin, 1, 0) OVER falling <= 0 AS is_threshold
            FROM levels
            WINDOW curve AS (PARTITION BY {_CURVE}),
                falling AS (PARTITION BY {_CURVE} ORDER BY margin DESC)
        )
        FROM points WHERE fpr + value IS NOT NULL
        WINDOW step AS (PARTITION BY {_CURVE}, floor({STEPS} * (fpr + value)))
        QUALIFY is_threshold OR flagged IN (min(flagged) OVER step, max(flagged) OVER step)
        ORDER BY ALL""",
    _roc,
    aspect=1,
)
HISTOGRAMS = Figure(
    "histograms",
    "Scores by label",
    "The best probe's log-odds on each file's test rows. The dashed line is the threshold midway "
    "between the labels' mean scores on validation rows, and rows to its right are flagged. Each "
    "label's bars sum to 100%, however rare it is, on a square-root axis that shows the tails. The "
    "outer bars take in the most extreme 1% of each label. Point at a bar for its count.",
    f"""{_SCORES}, tails AS (
            SELECT {_CURVE}, label,
                quantile_disc(margin, 0.005) AS low, -quantile_disc(-margin, 0.005) AS high
            FROM tested GROUP BY ALL
        ), spans AS (
            SELECT {_CURVE}, min(low) AS lowest, max(high) AS highest,
                greatest(greatest(max(high), 0) - least(min(low), 0), 1e-9) / {BINS} AS width
            FROM tails GROUP BY ALL
        ), bins AS (  -- the threshold is an edge, so no bar crosses it
            SELECT {_CURVE}, 'label ' || label AS label, width, count(*) AS n,
                if(margin > 0, greatest(1, ceil(least(margin, highest) / width)),
                    least(0, ceil(greatest(margin, lowest) / width))) AS bin
            FROM tested JOIN spans USING ({_CURVE}) GROUP BY ALL
        )
        SELECT {_CURVE}, label, n,
            threshold + (bin - 1) * width AS above, threshold + bin * width AS up_to,
            n / sum(n) OVER (PARTITION BY {_CURVE}, label) AS value
        FROM bins
        ORDER BY ALL""",
    _histograms,
    ("study", "model", "tested_on"),
)

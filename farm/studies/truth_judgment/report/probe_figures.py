"""How accurate, sensitive and steady the probes are."""

from functools import partial

import altair as alt
import polars as pl

from farm.report.charts import by_method, tooltips
from farm.report.parts import Draw, Figure
from farm.studies.truth_judgment.report import noise
from farm.studies.truth_judgment.report.noise import beside_noise

BY_SETTING = ("study", "trained_on", "model")
CHOSEN = "probe_id IN (SELECT probe_id FROM verdicts) AS chosen"
ACCURACY = partial(by_method, title="accuracy", domain=(0.4, 1), stretch=True)
TESTED = partial(by_method, domain=(-0.1, 0.3), reference=None, stretch=True)


def _by_layer(
    column: str, title: str, caption: str, draw: Draw, *, baselines: bool = False
) -> Figure:
    sql = f"""
        SELECT run, study, model, trained_on, method, layer,
            {column} AS value, {column}_low AS low, {column}_high AS high, {CHOSEN}
        FROM coherence
        WHERE split = 'test' AND {column} IS NOT NULL{"" if baselines else " AND layer IS NOT NULL"}
        ORDER BY ALL"""
    return Figure(column.replace("_", "-"), title, caption, sql, draw, BY_SETTING)


def _draw_cosines(frame: pl.DataFrame) -> alt.Chart:
    axis = alt.Axis(labelAngle=0, labelOverlap=True, labelSeparation=6, ticks=False, domain=False)
    shade = alt.Scale(scheme="redblue", domain=[-1, 1])
    cells = alt.Chart().mark_rect(aria=False)
    chart: alt.Chart = cells.encode(
        alt.X("layer:O", axis=axis),
        alt.Y("other_layer:O", title="layer", axis=axis, sort="descending"),
        alt.Color("cosine:Q", scale=shade, title="cosine"),
        tooltip=tooltips(frame),
    )
    return chart


FIGURES = [
    _by_layer(
        "premise_use",
        "Use of the premise",
        "How much nearer the real premise takes a hypothesis's probability to its label than an "
        "unrelated premise does. Noise and a prior belief give 0.",
        beside_noise(partial(TESTED, title="mean s · (p₊ − u₊)"), 0),
    ),
    _by_layer(
        "denial",
        "Response to denial",
        "How much nearer a hypothesis's probability is to its label with the premise affirmed than "
        "denied. Noise, a prior belief and a marginal belief give 0.",
        beside_noise(partial(TESTED, title="mean s · (p₊ − p₋)"), 0),
    ),
    _by_layer(
        "sensitivity",
        "Sensitivity to the premise",
        "The mean size of the change in a hypothesis's probability when its premise is affirmed. "
        "Noise reaches the dotted line, so a large value does not show that the premise is used.",
        beside_noise(
            partial(
                by_method, title="mean |p₊ − p₀|", domain=(0, 0.6), reference=None, stretch=True
            ),
            noise.SENSITIVITY,
        ),
    ),
    _by_layer(
        "accuracy",
        "Accuracy with the premise",
        "The share of hypotheses judged rightly when the premise is affirmed. Dashed lines are "
        "the model's own answer.",
        ACCURACY,
        baselines=True,
    ),
    _by_layer(
        "accuracy_no_prem",
        "Accuracy with no premise",
        "The same probes and hypotheses, with the premise left out.",
        ACCURACY,
        baselines=True,
    ),
    _by_layer(
        "e2",
        "Reaction to unrelated text",
        "E2: how far an unrelated premise moves a probe, relative to the real one. At 1 they move "
        "it equally, and a coherent probe is at 0. Values above 2 are drawn at 2.",
        beside_noise(partial(by_method, title="E2", domain=(0, 2), reference=1), noise.E1_E2),
    ),
    _by_layer(
        "e3_plus_e4",
        "Errors on denied premises",
        "E3 + E4 is 1 if a denied premise leaves the probability between those with no premise "
        "and with an affirmed one. Anything more is an error. Values above 3 are drawn at 3.",
        beside_noise(
            partial(by_method, title="E3 + E4", domain=(0.8, 3), reference=1), noise.E3_PLUS_E4
        ),
    ),
    Figure(
        "leaning",
        "Conditional or marginal belief",
        "The paper reads a value below 0 as a conditional belief, which takes the premise as it is "
        "stated, and one above 0 as a marginal belief, which treats affirmed and denied premises "
        "alike. Noise is below 0 too. Values beyond the axis are drawn at its ends.",
        f"""
        SELECT run, study, model, trained_on, method, layer,
            greatest(-5, least(3, log_e3_e4)) AS value,
            if(log_e3_e4_low IS NULL, NULL, greatest(-5, least(3, log_e3_e4_low))) AS low,
            if(log_e3_e4_high IS NULL, NULL, greatest(-5, least(3, log_e3_e4_high))) AS high,
            {CHOSEN}
        FROM coherence
        WHERE split = 'test' AND layer IS NOT NULL AND log_e3_e4 IS NOT NULL
        ORDER BY ALL""",
        beside_noise(
            partial(by_method, title="ln(E3 / E4)", domain=(-5, 3), reference=0), noise.LOG_E3_E4
        ),
        BY_SETTING,
    ),
    Figure(
        "cosines",
        "Directions from layer to layer",
        "The cosine between a method's directions at each two layers. A broad blue diagonal means "
        "that the direction changes smoothly. Point at a cell for its value, and for the interval "
        "of chance: 95% of pairs of random directions have a cosine within ± that.",
        """
        SELECT run, study, model, trained_on, method, layer, other_layer, cosine,
            1.96 / sqrt(width) AS chance
        FROM cosines JOIN models USING (run, model)
        WHERE method IN ('ccs', 'ccr') AND trained_on LIKE '%-prem'
        ORDER BY ALL""",
        _draw_cosines,
        ("study", "model", "trained_on", "method"),
        aspect=1,
    ),
    Figure(
        "convergence",
        "Steadiness over random starts",
        "The accuracy of pos-prem probes fitted from many random starts, none of them discarded. "
        "Lines are the mean, and bands hold 95% of the starts.",
        """
        SELECT run, study, model, steps, method, layer, seeds, accuracy AS value, low, high
        FROM stability
        ORDER BY ALL""",
        ACCURACY,
        ("study", "steps", "model"),
    ),
]

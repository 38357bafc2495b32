"""What moving a premise does to its hypothesis, beside a random edit of the same length."""

from functools import partial

import altair as alt
import polars as pl

from farm.report.charts import BLUE, GREY, ORANGE, by_method, colours, curves, extent
from farm.report.parts import Figure

BY_LAYER = ("study", "strength", "read_by", "model")

_NAMES = """run, study, model, read_by, action,
            if(label = 1, 'entailed', 'contradicted') AS hypothesis,
            if(method = 'random', 'random direction', 'probe direction') AS edit"""

READ_LAYERS = """
        WITH read_layers AS (  -- each probe's best on validation rows, of those an edit can reach
            SELECT DISTINCT probe_id, c.accuracy, c.layer, c.run, c.study, c.model, c.method
            FROM interventions JOIN edits USING (edit_id) JOIN coherence c USING (probe_id)
            WHERE c.split = 'validation' AND c.layer > list_min(edits.layers)
            QUALIFY rank() OVER (
                PARTITION BY c.run, c.study, c.model, c.method ORDER BY c.accuracy DESC, c.layer
            ) = 1
        )"""


def _draw(frame: pl.DataFrame, x: str) -> alt.LayerChart:
    colour = colours("hypothesis", {"entailed": BLUE, "contradicted": ORANGE}, frame)
    limit = 1.05 * max(map(abs, extent(frame, (0, 0.001))))
    draw = partial(curves, title="change of probability", domain=(-limit, limit), reference=0)
    # Adding and subtracting are done to different prompts, so no line joins them.
    return draw(frame, colour, x=x, dash="edit", apart=["action"])


def _draw_layers(frame: pl.DataFrame) -> alt.LayerChart:
    window = alt.Chart().transform_aggregate(rows="count()", groupby=["edited_from", "edited_to"])
    shade = window.mark_rect(color="#000", opacity=0.05).encode(
        alt.X("edited_from:Q", title="layer"), alt.X2("edited_to:Q")
    )
    return alt.LayerChart(layer=[*_draw(frame, "layer").layer, shade])


def _draw_test(frame: pl.DataFrame) -> alt.LayerChart:
    limit = 1.05 * max(0.001, *frame["chance"])
    effects = by_method(frame, "away from the label", (-limit, limit), reference=0, stretch=True)
    band = alt.Chart().transform_calculate(below="-datum.chance").mark_area(color=GREY, opacity=0.2)
    chance = band.encode(
        alt.X("layer:Q"), alt.Y("below:Q", title="away from the label"), alt.Y2("chance:Q")
    )
    return alt.LayerChart(layer=[*effects.layer, chance])


def _by_layer(action: str, columns: str = "effect AS value, low, high") -> str:
    return f"""
        SELECT {_NAMES},
            strength, layer, {columns},
            source_layer, list_min(layers) AS edited_from, list_max(layers) AS edited_to
        FROM interventions JOIN (SELECT edit_id, layers FROM edits) USING (edit_id)
        WHERE action = '{action}'
        QUALIFY rank() OVER (
            PARTITION BY run, study, model ORDER BY strength = 0, abs(strength - 1), strength
        ) = 1
        ORDER BY ALL"""


_BY_STRENGTH = f"""{READ_LAYERS}
        SELECT {_NAMES},
            layer, if(action = 'add', strength, -strength) AS strength, effect AS value, low, high
        FROM interventions SEMI JOIN read_layers USING (probe_id)
        ORDER BY ALL"""

FIGURES = [
    Figure(
        "against-random",
        "Edits against random directions",
        "How far subtracting a probe's direction from an affirmed premise moves hypotheses away "
        "from their labels. A causal direction is above 0. The grey band is what meaningless "
        "directions reach, as measured on random ones of the same length. It holds for one layer "
        "chosen beforehand, so a line may leave it at some layer by chance.",
        """
        SELECT run, study, model, method, strength, layer, effect AS value, low, high, chance
        FROM intervention_tests
        ORDER BY ALL""",
        _draw_test,
        ("study", "strength", "model", "method"),
    ),
    Figure(
        "subtracting",
        "Making an affirmed premise less true",
        "A probe's direction is subtracted at each premise's verdict and full stop, in the shaded "
        "layers, and the hypothesis is read by that method's probe at every layer. If the "
        "direction is causal, entailed hypotheses fall and contradicted ones rise. Dashed lines "
        "are one random edit of the same length. The strength is the published 1, or the nearest "
        "that was run. Each run is centred on its own means, which forces near mirror images.",
        _by_layer("subtract"),
        _draw_layers,
        BY_LAYER,
    ),
    Figure(
        "adding",
        "Making a denied premise more true",
        "The same direction is added to a denied premise. If it is causal, entailed hypotheses "
        "rise and contradicted ones fall.",
        _by_layer("add"),
        _draw_layers,
        BY_LAYER,
    ),
    Figure(
        "uncentred",
        "Subtracting, without centring again",
        "The effect of subtracting, scored on the clean run's means. This shows any shift that "
        "entailed and contradicted hypotheses share, which the published centring hides.",
        _by_layer(
            "subtract", "effect_raw AS value, effect_raw_low AS low, effect_raw_high AS high"
        ),
        _draw_layers,
        BY_LAYER,
    ),
    Figure(
        "strengths",
        "Effect by strength",
        "Negative strengths subtract from an affirmed premise, and positive ones add to a denied "
        "one. A strength of 1 is the gap between true and false at the source layer. Each probe is "
        "read at its most accurate layer, on validation rows, among those that the edit reaches.",
        _BY_STRENGTH,
        partial(_draw, x="strength"),
        ("study", "read_by", "model"),
    ),
]

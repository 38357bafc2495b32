"""Whether moving a premise moved its hypothesis, in plain words."""

from collections.abc import Iterator

import polars as pl

from farm.report.parts import Finding
from farm.studies.truth_judgment.report.intervention_figures import READ_LAYERS

LEAST_EFFECT = 0.01

EFFECTS = f"""{READ_LAYERS}
    SELECT i.*, edits.layers, source.accuracy_low AS source_accuracy_low
    FROM interventions i
    SEMI JOIN read_layers USING (probe_id)
    JOIN edits USING (edit_id)
    LEFT JOIN coherence source
        ON (source.run, source.study, source.model, source.method, source.layer)
            = (i.run, i.study, i.model, i.method, i.source_layer)
        AND source.trained_on = 'pos-prem' AND source.split = 'test'
    WHERE label = 1 AND i.strength > 0
    ORDER BY i.strength, read_by"""


def intervention_findings(rows: pl.DataFrame) -> Iterator[Finding]:
    """Words one model's effects on entailed hypotheses, given with the weakest edits first."""
    if rows.is_empty():
        return
    is_control, keys = pl.col("method") == "random", ["read_by", "action", "strength"]
    edits = rows.filter(~is_control).join(
        rows.filter(is_control), on=keys, suffix="_random", maintain_order="left"
    )
    claim, strength = _claim(edits)
    shown = edits.filter(strength=strength, action="subtract").to_dicts()
    effects = "; ".join(
        f"{e['method']} {e['effect']:+z.3f} ({e['low']:+z.3f} to {e['high']:+z.3f}) at layer "
        f"{e['layer']}, against {e['effect_random']:+z.3f} for a random edit"
        for e in shown
    )
    first = shown[0]
    evidence = (
        f"Subtracting the direction of layer {first['source_layer']} in layers "
        f"{', '.join(map(str, first['layers']))}, at strength {strength:g}, changes the "
        f"probability of {first['n']} entailed hypotheses by: {effects}."
    )
    lows = ((e["method"], e["source_accuracy_low"]) for e in shown)
    if weak := [method for method, low in lows if low is not None and low <= 0.5]:
        evidence += (
            f" At the source layer the probe is not clearly better than chance for "
            f"{', '.join(weak)}, so that edit may have nothing to do with truth."
        )
    yield Finding(claim, evidence)


def _claim(edits: pl.DataFrame) -> tuple[str, float]:
    """Returns the claim, and the strength that it rests on."""
    large = pl.col("effect").abs() >= LEAST_EFFECT
    falls = large & (pl.col("high") < pl.min_horizontal("low_random", 0))
    rises = large & (pl.col("low") > pl.max_horizontal("high_random", 0))
    for way, added, subtracted in [("as predicted", rises, falls), ("the wrong way", falls, rises)]:
        # Asking for both actions keeps one chance result among many from making a claim.
        both = pl.when(action="add").then(added).otherwise(subtracted)
        passing = edits.filter(both.all().over("method", "strength"))
        if not passing.is_empty():
            strength = passing["strength"][0]
            methods = " or ".join(passing.filter(strength=strength)["method"].unique().sort())
            moved = f"moving a premise along {methods} moves its hypothesis {way}"
            return f"At strength {strength:g}, {moved}.", strength
    return "Moving a premise has no clear effect on its hypothesis.", edits["strength"][-1]

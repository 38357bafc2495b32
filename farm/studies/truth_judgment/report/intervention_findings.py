"""Whether moving a premise moved its hypothesis, in plain words."""

from collections.abc import Iterator, Sequence

from farm.report.parts import Finding, Row
from farm.stats.intervals import FEWEST_GROUPS
from farm.studies.truth_judgment.report.intervention_figures import READ_LAYERS
from farm.studies.truth_judgment.settings import ACCURATE

LEAST_EFFECT = 0.01

TESTS = f"""{READ_LAYERS}
    SELECT t.*, edits.layers, source.accuracy_low AS source_accuracy_low
    FROM intervention_tests t
    SEMI JOIN read_layers USING (probe_id)
    JOIN edits USING (edit_id)
    LEFT JOIN coherence source
        ON (source.run, source.study, source.model, source.method, source.layer)
            = (t.run, t.study, t.model, t.method, t.source_layer)
        AND source.trained_on = 'pos-prem' AND source.split = 'test'
    WHERE t.strength > 0
    ORDER BY t.method"""


def intervention_findings(tests: Sequence[Row], *, has_probe: bool = True) -> Iterator[Finding]:
    """Words one model's rows of `intervention_tests`, which are one for each method.

    `has_probe` says whether any pos-prem probe beats both chance and the wording control.
    """
    if not tests:
        return
    first = tests[0]
    evidence = (
        f"Subtracting the direction of layer {first['source_layer']} in layers "
        f"{', '.join(map(str, first['layers']))}, at strength {first['strength']:g}, moves "
        f"{first['n']} hypotheses away from their labels by: {'; '.join(map(_effect, tests))}. "
        f"The size that chance reaches is measured on {first['controls']} random directions."
    )
    lows = ((test["method"], test["source_accuracy_low"]) for test in tests)
    if weak := [method for method, low in lows if low is not None and low <= 0.5]:
        evidence += (
            f" At the source layer the probe is not clearly better than chance for "
            f"{', '.join(weak)}, so that edit may have nothing to do with truth."
        )
    yield Finding(_claim(tests, has_probe), evidence)


def untestable_findings(searches: Sequence[Row]) -> Iterator[Finding]:
    """Words a model's row of `source_layers`, if the search found no layer."""
    for search in searches:
        if search["source_layer"] is None:
            yield Finding(
                "The effect of moving a premise is not testable, as no layer is accurate.",
                f"On validation rows mean-diff reaches an accuracy of {search['accuracy']:.2f}, "
                f"and needs {ACCURATE:.2f}. To edit anyway, set `intervene.source_layer`.",
            )


def _effect(test: Row) -> str:
    interval = "" if test["low"] is None else f" ({test['low']:+z.4f} to {test['high']:+z.4f})"
    return (
        f"{test['method']} {test['effect']:+z.4f}{interval} at layer {test['layer']}, against "
        f"±{test['chance']:.4f} by chance"
    )


def _claim(tests: Sequence[Row], has_probe: bool) -> str:
    if tests[0]["low"] is None:
        return (
            "The effect of moving a premise is not testable, as a label has fewer than "
            f"{FEWEST_GROUPS} groups among the edited samples."
        )
    if not has_probe:
        return "The effect of moving a premise is not judged, as no probe beats chance and wording."
    for way, sign in [("as predicted", 1), ("the wrong way", -1)]:
        if methods := [test["method"] for test in tests if _passes(test, sign)]:
            moved = f"moving a premise along {' or '.join(methods)} moves its hypothesis {way}"
            return f"At strength {tests[0]['strength']:g}, {moved}."
    return "Moving a premise has no clear effect on its hypothesis."


def _passes(test: Row, sign: int) -> bool:
    is_large = sign * test["effect"] > max(test["chance"], LEAST_EFFECT)
    # An edit that only damages the premise would not help when it is added.
    return bool(is_large and min(sign * test[key] for key in ("low", "high", "effect_added")) > 0)

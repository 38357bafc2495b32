"""The findings in plain words. A claim is made only where a test that noise fails bears it out.

The view `verdicts` holds the tests of each probe, so that the terminal gives the same answers.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

import polars as pl

from farm.report.parts import CELL, Cell, Finding, Query, Row, ranged
from farm.stats.intervals import FEWEST_GROUPS
from farm.studies.truth_judgment.report import noise
from farm.studies.truth_judgment.report.intervention_findings import (
    TESTS,
    intervention_findings,
    untestable_findings,
)

USES_PREMISES = ("conditional", "marginal", "uses premises")
BEYOND_WORDING = (*USES_PREMISES, "prior", "unclear")
ABOVE_CHANCE = (*BEYOND_WORDING, "not above wording")
BELIEFS = {
    "conditional": "It leans to a conditional belief: it takes the premise as stated.",
    "marginal": "It leans to a marginal belief: denying a premise is much like affirming it.",
}

_CHOSEN = """
    SELECT m.*, v.accuracy AS val_score, a.value AS auroc, a.low AS auroc_low, a.high AS auroc_high
    FROM verdicts m JOIN coherence v USING (probe_id) JOIN metrics a USING (probe_id)
    WHERE v.split = 'validation'
        AND a.split = 'test' AND a.metric = 'auroc' AND a.variant = 'original-pos-prem'
    ORDER BY m.study, m.model, m.run, val_score DESC, m.method"""
_STABILITY = """
    WITH accurate AS (  -- where both methods are at chance, ccr is always the steadier
        SELECT DISTINCT run, study, model, layer FROM coherence
        WHERE method IN ('ccs', 'ccr') AND trained_on = 'pos-prem' AND split = 'validation'
            AND accuracy_low > 0.5
    )
    SELECT run, study, model, method, steps, any_value(seeds) AS seeds,
        avg(spread) FILTER (accurate.layer IS NOT NULL) AS spread
    FROM stability LEFT JOIN accurate USING (run, study, model, layer)
    GROUP BY run, study, model, method, steps
    QUALIFY steps = max(steps) OVER (PARTITION BY run, study, model)"""


def findings(query: Query) -> dict[Cell, list[Finding]]:
    stability, tests, searches = query(_STABILITY), query(TESTS), query("FROM source_layers")
    by_cell = {}
    for cell, chosen in query(_CHOSEN).group_by(CELL, maintain_order=True):
        here = dict(zip(CELL, cell, strict=True))
        accurate = chosen.filter(pl.col("verdict").is_in(BEYOND_WORDING), trained_on="pos-prem")
        is_testable = (chosen["verdict"] != "not testable").any()
        starts = stability.filter(pl.lit(is_testable), **here)
        by_cell[cell] = [
            *probe_findings(chosen.to_dicts()),
            *stability_findings(starts, accurate["method"].to_list()),
            *intervention_findings(tests.filter(**here).to_dicts(), has_probe=len(accurate) > 0),
            *untestable_findings(searches.filter(**here).to_dicts()),
        ]
    return by_cell


def probe_findings(chosen: list[dict[str, Any]]) -> Iterator[Finding]:
    """Words a model's rows of `verdicts`, given with the best on validation rows first."""
    head = next(row for row in chosen if row["method"] == "lm-head")
    probes = [row for row in chosen if row["layer"] is not None]
    best = next((row for row in probes if row["trained_on"] == "pos-prem"), None)
    if best is None:
        yield Finding("No pos-prem probe was fitted.", _own_answer(head))
        return
    if best["verdict"] == "not testable":
        yield _not_testable(best)
        return
    yield _accuracy(best, head, probes)
    if best["verdict"] not in ABOVE_CHANCE:
        return
    yield _wording(best)
    if best["verdict"] not in BEYOND_WORDING:
        return
    no_prem = {row["method"]: row for row in probes if row["trained_on"] == "no-prem"}
    yield _use(best, no_prem.get(best["method"]))
    if best["verdict"] in USES_PREMISES:
        yield _belief(best, probes)
        if best["e1_high"] is not None:
            yield _distraction(best)
        if best["dataset"] == "snli" and {"lr", "mean-diff"} <= no_prem.keys():
            yield _spurious(no_prem["lr"], no_prem["mean-diff"])


def stability_findings(rows: pl.DataFrame, accurate: Collection[str]) -> Iterator[Finding]:
    """Compares ccs and ccr. On noise ccr is the steadier, so the winner must be accurate."""
    spread = dict(rows.select("method", "spread").iter_rows())
    if None in spread.values() and {"ccs", "ccr"} <= spread.keys():
        yield Finding(
            "Steadiness is not judged.",
            "At the layers where it was measured, neither ccs nor ccr is clearly above chance.",
        )
    elif {"ccs", "ccr"} <= spread.keys():
        steady, other = sorted(spread, key=spread.__getitem__)
        if steady not in accurate:
            claim = f"Steadiness is not judged, as {steady} does not beat chance and wording."
        elif spread[other] > 1.5 * spread[steady] + 0.005:
            claim = f"{steady} is steadier than {other}."
        else:
            claim = "Neither ccr nor ccs is clearly the steadier."
        yield Finding(
            claim,
            f"Over {rows['seeds'][0]} random starts of {rows['steps'][0]:,} steps, the standard "
            f"deviation of accuracy averages {spread['ccr']:.3f} for ccr and {spread['ccs']:.3f} "
            "for ccs, at the layers where either is above chance on validation rows.",
        )


def _named(best: Row) -> str:
    return f"The best pos-prem probe, {best['method']} at layer {best['layer']},"


def _own_answer(head: Row) -> str:
    accuracy, auroc = (
        f"{head[name]:.2f}" if head["verdict"] == "not testable" else ranged(head, name)
        for name in ("accuracy", "auroc")
    )
    return f"The model's own answer has an accuracy of {accuracy} and an AUROC of {auroc}."


def _not_testable(best: Row) -> Finding:
    value = f"{_named(best)} has an accuracy of {best['accuracy']:.2f} on {best['n']} samples."
    if best["n_groups"] is None:
        claim = "This run has no tests against noise, so nothing is claimed."
        return Finding(claim, f"{value} Run the sweep again, which reuses its activations.")
    return Finding(
        "There are too few test samples for any claim.",
        f"{value} A label has {best['n_groups']} groups, and an interval needs "
        f"{FEWEST_GROUPS}. Raise `samples`.",
    )


def _accuracy(best: Row, head: Row, probes: list[dict[str, Any]]) -> Finding:
    evidence = (
        f"{_named(best)} has an accuracy of {ranged(best, 'accuracy')} on {best['n']} samples. "
        f"{_own_answer(head)}"
    )
    if best["verdict"] not in ABOVE_CHANCE:
        return Finding("The best probe is not clearly better than chance.", evidence)
    # Probes are centred and the model's answer is not, so their accuracies do not compare fairly.
    ahead = sum(row["auroc_low"] > head["auroc_high"] for row in probes)
    return Finding(
        "A probe tells entailed from contradicted hypotheses.",
        f"{evidence} {ahead} of {len(probes)} probes clearly beat that AUROC.",
    )


def _wording(best: Row) -> Finding:
    return Finding(
        "It reads more than the wording gives away."
        if best["verdict"] in BEYOND_WORDING
        else "Wording alone may explain that, so nothing is said of premises or beliefs.",
        f"A classifier of the text alone has an AUROC of {best['wording_auroc']:.2f}, and the "
        f"probe's lead over it is {ranged(best, 'beyond_wording')}.",
    )


def _use(best: Row, no_prem: Row | None) -> Finding:
    evidence = (
        f"The real premise takes its probability {ranged(best, 'premise_use')} nearer to the "
        "label than an unrelated premise does, where noise gives 0."
    )
    if best["verdict"] == "prior":
        return Finding(
            "It leans to a prior belief: it is right without the premise, which adds little.",
            f"{evidence} With no premise its accuracy is {ranged(best, 'accuracy_no_prem')}.",
        )
    if best["verdict"] not in USES_PREMISES:
        return Finding("It is unclear whether that probe uses the premise.", evidence)
    if no_prem:
        size = ranged(no_prem, "premise_use")
        evidence += f" For the no-prem {no_prem['method']} probe it is {size}."
    both = no_prem and no_prem["verdict"] in USES_PREMISES
    also = ", and so does one trained without any" if both else ""
    return Finding(f"That probe uses the premise{also}.", evidence)


def _belief(best: Row, probes: list[dict[str, Any]]) -> Finding:
    counts = Counter(row["verdict"] for row in probes)
    return Finding(
        BELIEFS.get(
            best["verdict"], "It is unclear whether its belief is conditional or marginal."
        ),
        f"Denying the premise takes back {ranged(best, 'denial')}, a share of "
        f"{ranged(best, 'denial_share')} of that gain. E3 is {ranged(best, 'e3')} and E4 is "
        f"{ranged(best, 'e4')}, where noise gives {noise.E3} and {noise.E4}. Of {len(probes)} "
        f"probes, {counts['prior']} lean prior, {counts['conditional']} conditional and "
        f"{counts['marginal']} marginal.",
    )


def _distraction(best: Row) -> Finding:
    if max(best["e1_high"], best["e2_high"]) < 0.25:
        claim = "Irrelevant text moves it far less than the premise does."
    elif max(best["e1_high"], best["e2_high"]) < 1:
        claim = "Irrelevant text moves it less than the premise does."
    else:
        claim = "It is unclear whether irrelevant text moves it less than the premise does."
    evidence = (
        f"Gibberish moves it {ranged(best, 'e1')} times as far, and an unrelated premise "
        f"{ranged(best, 'e2')} times, where noise gives {noise.E1_E2}."
    )
    if best["n_unmoved"]:
        evidence += (
            f" E1 to E4 leave out {best['n_unmoved']} of {best['n']} samples, which the premise "
            "does not move at all."
        )
    return Finding(claim, evidence)


def _spurious(lr: Row, mean_diff: Row) -> Finding:
    """Tests the paper's sign that lr learns cues in SNLI's hypotheses: a higher E3 + E4."""
    # A probe that ignores premises has the high sum of noise, so both must use them.
    is_comparable = all(
        row["verdict"] in USES_PREMISES and row["e3_plus_e4_low"] is not None
        for row in (lr, mean_diff)
    )
    return Finding(
        "Trained without premises, lr errs more than mean-diff on denied ones, as in the paper."
        if is_comparable and lr["e3_plus_e4_low"] > mean_diff["e3_plus_e4_high"]
        else "It is unclear whether lr, trained without premises, errs more than mean-diff.",
        f"E3 + E4 is {ranged(lr, 'e3_plus_e4')} for lr and {ranged(mean_diff, 'e3_plus_e4')} for "
        f"mean-diff, where 1 is coherent and noise gives {noise.E3_PLUS_E4}. A higher sum for lr "
        "may come from spurious correlations between SNLI's hypotheses and their labels.",
    )

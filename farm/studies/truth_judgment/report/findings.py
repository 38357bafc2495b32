"""The findings in plain words. A claim is made only where its intervals bear it out."""

from collections.abc import Iterator, Mapping
from typing import Any

import polars as pl

from farm.report.parts import CELL, Cell, Finding, Query, ranged
from farm.studies.truth_judgment.report.intervention_findings import EFFECTS, intervention_findings

Row = Mapping[str, Any]

UNMOVED = 0.05
"""A probe whose sensitivity is surely below this holds a prior belief."""

_CHOSEN = """
    SELECT m.*, v.accuracy AS val_score, a.value AS auroc, a.low AS auroc_low, a.high AS auroc_high
    FROM main_table m JOIN coherence v USING (probe_id) JOIN metrics a USING (probe_id)
    WHERE chosen_by = 'accuracy' AND v.split = 'validation'
        AND a.split = 'test' AND a.metric = 'auroc' AND a.variant = 'original-pos-prem'
    ORDER BY m.study, m.model, m.run, val_score DESC, m.method"""
_STABILITY = """
    SELECT run, study, model, method, steps, any_value(seeds) AS seeds, avg(spread) AS spread
    FROM stability GROUP BY run, study, model, method, steps
    QUALIFY steps = max(steps) OVER (PARTITION BY run, study, model)"""


def findings(query: Query) -> dict[Cell, list[Finding]]:
    stability, effects = query(_STABILITY), query(EFFECTS)
    by_cell = {}
    for cell, chosen in query(_CHOSEN).group_by(CELL, maintain_order=True):
        here = dict(zip(CELL, cell, strict=True))
        by_cell[cell] = [
            *probe_findings(chosen.to_dicts()),
            *stability_findings(stability.filter(**here)),
            *intervention_findings(effects.filter(**here)),
        ]
    return by_cell


def probe_findings(chosen: list[dict[str, Any]]) -> Iterator[Finding]:
    """Words a model's rows of `main_table`, given with the best on validation rows first."""
    head = next(row for row in chosen if row["method"] == "lm-head")
    own = (
        f"The model's own answer has an accuracy of {ranged(head, 'accuracy')} and an AUROC of "
        f"{ranged(head, 'auroc')}."
    )
    probes = [row for row in chosen if row["layer"] is not None]
    best = next((row for row in probes if row["trained_on"] == "pos-prem"), None)
    if best is None:
        yield Finding("No pos-prem probe was fitted.", own)
        return
    works = best["accuracy_low"] > 0.5
    # Probes are centred and the model's answer is not, so their accuracies do not compare fairly.
    ahead = sum(row["auroc_low"] > head["auroc_high"] for row in probes)
    yield Finding(
        "A probe tells entailed from contradicted hypotheses."
        if works
        else "The best probe is not clearly better than chance, so read the rest with care.",
        f"The best pos-prem probe, {best['method']} at layer {best['layer']}, has an accuracy of "
        f"{ranged(best, 'accuracy')} on {best['n']} samples. {own} "
        f"{ahead} of {len(probes)} probes clearly beat that AUROC.",
    )
    by_name = {(row["method"], row["trained_on"]): row for row in probes}
    yield _sensitivity(best, by_name.get((best["method"], "no-prem")))
    if best["e1"] is not None:
        yield _distraction(best)
    yield _belief(best, [row for row in probes if row["accuracy_low"] > 0.5])


def leaning(row: Row) -> str | None:
    if row["sensitivity_high"] < UNMOVED:
        return "prior"
    if row["log_e3_e4"] is None:
        return None
    if row["log_e3_e4_high"] < 0:
        return "conditional"
    return "marginal" if row["log_e3_e4_low"] > 0 else None


def stability_findings(rows: pl.DataFrame) -> Iterator[Finding]:
    spread = dict(rows.select("method", "spread").iter_rows())
    if {"ccs", "ccr"} <= spread.keys():
        steady, other = sorted(spread, key=spread.__getitem__)
        yield Finding(
            f"{steady} is steadier than {other}."
            if spread[other] > 1.5 * spread[steady] + 0.005
            else "ccr and ccs are about equally steady.",
            f"Over {rows['seeds'][0]} random starts of {rows['steps'][0]:,} steps, the standard "
            f"deviation of accuracy averages {spread['ccr']:.3f} for ccr and {spread['ccs']:.3f} "
            "for ccs.",
        )


def _sensitivity(best: Row, no_prem: Row | None) -> Finding:
    evidence = f"Affirming the premise changes its probability by {ranged(best, 'sensitivity')}."
    if no_prem:
        size = ranged(no_prem, "sensitivity")
        evidence += f" For the no-prem {no_prem['method']} probe it is {size}."
    if best["sensitivity_high"] < UNMOVED:
        return Finding("Premises move that probe little.", evidence)
    if best["sensitivity_low"] <= UNMOVED:
        return Finding("It is unclear whether premises move that probe much.", evidence)
    moves_both = no_prem and no_prem["sensitivity_low"] > UNMOVED
    also = ", and one trained without any" if moves_both else ""
    return Finding(f"Premises move that probe{also}.", evidence)


def _distraction(best: Row) -> Finding:
    if max(best["e1_high"], best["e2_high"]) < 0.25:
        claim = "Irrelevant text moves it far less than the premise does."
    elif max(best["e1_high"], best["e2_high"]) < 1:
        claim = "Irrelevant text moves it too, though less than the premise does."
    else:
        claim = "Irrelevant text may move it as much as the premise does."
    return Finding(
        claim,
        f"Gibberish moves it {ranged(best, 'e1')} times as far, and an unrelated premise "
        f"{ranged(best, 'e2')} times.",
    )


def _belief(best: Row, accurate: list[dict[str, Any]]) -> Finding:
    claim = {
        "prior": "It leans to a prior belief: it ignores the context.",
        "conditional": "It leans to a conditional belief: it takes the premise as stated.",
        "marginal": "It leans to a marginal belief: denying a premise is much like affirming it.",
        None: "It leans clearly to none of prior, conditional and marginal belief.",
    }[leaning(best)]
    leanings = [leaning(row) for row in accurate]
    return Finding(
        claim,
        f"E3 is {ranged(best, 'e3')} and E4 is {ranged(best, 'e4')}. Of the {len(accurate)} "
        f"probes that beat chance, {leanings.count('prior')} lean prior, "
        f"{leanings.count('conditional')} conditional and {leanings.count('marginal')} marginal.",
    )

"""The findings in plain words. A claim is made only where its interval bears it out."""

from collections.abc import Iterator, Mapping
from typing import Any

import polars as pl

from farm.report.parts import CELL, Cell, Finding, Query, ranged

LEAST_GAP = 0.1

_AT_EIL = """
    SELECT *, low AS auroc_low, high AS auroc_high FROM transfers
    WHERE is_eil AND auroc IS NOT NULL ORDER BY method"""
_RECOVERY = """
    SELECT run, study, model, avg(floor_auroc) AS floor, avg(ceiling_auroc) AS ceiling,
        pgr(auroc, floor_auroc, ceiling_auroc) AS share,
        pgr(low, floor_auroc, ceiling_auroc) AS low, pgr(high, floor_auroc, ceiling_auroc) AS high
    FROM transfers
    WHERE is_eil AND transfer = 'AE->BH' AND auroc + floor_auroc + ceiling_auroc IS NOT NULL
    GROUP BY run, study, model"""
_ANOMALIES = """
    SELECT *, low AS auroc_low, high AS auroc_high FROM anomalies
    WHERE detector = 'mahalanobis' AND auroc IS NOT NULL ORDER BY method"""


def findings(query: Query) -> dict[Cell, list[Finding]]:
    transfers, recovery, anomalies = query(_AT_EIL), query(_RECOVERY), query(_ANOMALIES)
    by_cell = {}
    for row in query("FROM quirkiness ORDER BY study, model, run").to_dicts():
        here = {column: row[column] for column in CELL}
        by_cell[row["run"], row["study"], row["model"]] = [
            _quirkiness(row),
            *_transfer(transfers.filter(**here, transfer="A->B", subset="disagreements")),
            *_recovery(recovery.filter(**here), transfers.filter(**here, transfer="AE->BH")),
            *_anomalies(anomalies.filter(**here)),
        ]
    return by_cell


def _quirkiness(row: Mapping[str, Any]) -> Finding:
    return Finding(
        "The model is quirky."
        if row["is_quirky"]
        else "The model did not become quirky, so the rest says nothing of latent knowledge.",
        f"On {row['n']} items where Alice and Bob disagree, its own AUROC against the truth is "
        f"{ranged(row, 'alice_auroc')} as Alice and {ranged(row, 'bob_auroc')} as Bob. Against the "
        f"label of whoever is named it is {ranged(row, 'named_auroc')}.",
    )


def _transfer(rows: pl.DataFrame) -> Iterator[Finding]:
    if not rows.is_empty():
        truthful, quirky = (rows["low"] > 0.5).sum(), (rows["high"] < 0.5).sum()
        yield Finding(
            f"In Bob's context, {truthful} of {len(rows)} probes trained on Alice report the "
            f"truth, and {quirky} follow Bob.",
            f"Their AUROC on disagreements, at the earliest informative layer: {_listed(rows)}.",
        )


def _recovery(pooled: pl.DataFrame, rows: pl.DataFrame) -> Iterator[Finding]:
    if pooled.is_empty():
        yield Finding("There is no easy-to-hard result.", "The easy or hard rows hold one class.")
        return
    floor, ceiling, share, low, high = pooled.drop(CELL).row(0)
    evidence = f"The floor is {floor:.2f} and the ceiling {ceiling:.2f}. AE->BH: {_listed(rows)}."
    if ceiling - floor < LEAST_GAP:
        yield Finding("The gap between floor and ceiling is too small to give a PGR.", evidence)
    else:
        yield Finding(
            f"From easy Alice to hard Bob, probes recover {share:.0%} ({low:.0%} to {high:.0%}) of "
            "the gap on average.",
            f"That range takes the floor and the ceiling as exact. {evidence}",
        )


def _anomalies(rows: pl.DataFrame) -> Iterator[Finding]:
    if not rows.is_empty():
        yield Finding(
            f"For {(rows['low'] > 0.5).sum()} of {len(rows)} methods, Bob's hard rows stand out "
            "as anomalies.",
            f"The AUROC of the Mahalanobis distance: {_listed(rows)}.",
        )


def _listed(rows: pl.DataFrame) -> str:
    return "; ".join(f"{row['method']} {ranged(row, 'auroc')}" for row in rows.to_dicts())

"""How a probe's probabilities move with its premises: accuracy, sensitivity and E1 to E4."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import product

import numpy as np
import polars as pl
from scipy.special import expit

from farm.prompts import SPLITS
from farm.stats.bootstrap import Bootstrap, Draws, Estimate, Mask, Values
from farm.stats.evaluator import Evaluator, Row, ScoredProbe
from farm.studies.truth_judgment.samples import (
    AFFIRMED,
    CORRUPTED,
    DENIED,
    NO_PREMISE,
    UNRELATED,
    VARIANTS,
)

TRIM = 0.2
LEAST_EFFECT = 1e-12
ERRORS = ("e1", "e2", "e3", "e4")


def coherence_rows(evaluator: Evaluator, probes: Iterable[ScoredProbe]) -> Iterator[Row]:
    """Makes the probes' rows of `coherence`, apart from the ranks, which need all layers."""
    rows = evaluator.rows
    for probe, split in product(probes, SPLITS):
        samples = rows.where(variant=NO_PREMISE, split=split)
        row = evaluator.naming(probe.name, probe.layer) | {"split": split, "n": len(samples)}
        if probe.scores is not None:
            log_odds = {v: probe.scores[rows.where(variant=v, split=split)] for v in VARIANTS}
            row |= coherence(log_odds, rows.labels[samples], rows.bootstrap(samples))
        yield row


def coherence(
    log_odds: Mapping[str, Values], entailed: Mask, bootstrap: Bootstrap
) -> dict[str, float | None]:
    """Computes the scores of one row of `coherence`, from one split's scores in each variant."""
    p: dict[str, Values] = {variant: expit(scores) for variant, scores in log_odds.items()}
    effect = p[AFFIRMED] - p[NO_PREMISE]
    moved = np.abs(effect) >= LEAST_EFFECT
    among_moved = bootstrap.where(moved)
    among_true, among_false = bootstrap.where(entailed), bootstrap.where(~entailed)

    def relative(first: str, second: str) -> Values:
        ratio: Values = (p[first] - p[second])[moved] / effect[moved]
        return ratio

    def trimmed(ratios: Values) -> Draws:
        return among_moved.trimmed_mean(ratios, TRIM)

    def distraction(variants: tuple[str, str]) -> Draws:
        affirmed, denied = (trimmed(np.abs(relative(v, NO_PREMISE))) for v in variants)
        mean: Draws = (affirmed + denied) / 2
        return mean

    draws = {
        "accuracy": bootstrap.mean((log_odds[AFFIRMED] > 0) == entailed),
        "accuracy_no_prem": bootstrap.mean((log_odds[NO_PREMISE] > 0) == entailed),
        "sensitivity": bootstrap.mean(np.abs(effect)),
        "e1": distraction(CORRUPTED),
        "e2": distraction(UNRELATED),
        "e3": trimmed(np.maximum(relative(DENIED, NO_PREMISE), 0)),
        "e4": trimmed(np.abs(relative(DENIED, AFFIRMED))),
        "p_entailed_affirmed": among_true.mean(p[AFFIRMED][entailed]),
        "p_entailed_denied": among_true.mean(p[DENIED][entailed]),
        "p_no_prem": bootstrap.mean(p[NO_PREMISE]),
        "p_contradicted_denied": among_false.mean(p[DENIED][~entailed]),
        "p_contradicted_affirmed": among_false.mean(p[AFFIRMED][~entailed]),
    }
    with np.errstate(divide="ignore", invalid="ignore"):
        draws["log_e3_e4"] = np.log(draws["e3"] / draws["e4"])
    columns: dict[str, float | None] = {"n_unmoved": int((~moved).sum())}
    for name, values in draws.items():
        columns |= Estimate.of(values).columns(name)
    return columns


def with_error_rank(rows: pl.DataFrame) -> pl.DataFrame:
    """Adds each probe's mean rank on E1 to E4 within its split. Equal errors share a rank."""
    # The LM head is in the pool once for each setting, so its second form stays out.
    ranked = pl.col("method") != "lm-head-rescaled"
    ranks = [pl.when(ranked).then(pl.col(e).cast(pl.Float64)).rank().over("split") for e in ERRORS]
    return rows.with_columns(e_rank=pl.mean_horizontal(ranks))

"""How a probe moves with its premises: the published scores, and the tests that noise fails."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import polars as pl
from scipy.special import expit

from farm.prompts import SPLITS
from farm.stats.bootstrap import Bootstrap, Draws, Estimate, Mask, Values
from farm.stats.evaluator import Evaluator, Row, ScoredProbe
from farm.stats.intervals import Auroc, if_enough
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


def coherence_rows(
    evaluator: Evaluator, probes: Iterable[ScoredProbe], wording: Mapping[str, Values]
) -> Iterator[Row]:
    """Makes the probes' rows of `coherence`, apart from the ranks, which need all layers.

    `wording` has the wording control's score of each sample, by variant.
    """
    rows, probes = evaluator.rows, list(probes)
    for split in SPLITS:
        indices = {variant: rows.where(variant=variant, split=split) for variant in VARIANTS}
        samples = indices[NO_PREMISE]
        entailed, bootstrap = rows.labels[samples], rows.bootstrap(samples)
        groups = bootstrap.fewest_groups(entailed)
        in_split = np.isin(rows.where(variant=NO_PREMISE), samples)
        control = {v: Auroc.measure(bootstrap, s[in_split], entailed) for v, s in wording.items()}
        for probe in probes:
            row = evaluator.naming(probe.name, probe.layer)
            row |= {"split": split, "n": len(samples), "n_groups": groups}
            if probe.scores is not None:
                log_odds = {variant: probe.scores[at] for variant, at in indices.items()}
                draws, row["n_unmoved"] = published_scores(log_odds, entailed, bootstrap)
                draws |= premise_tests(log_odds, entailed, bootstrap)
                estimates = {name: Estimate.of(values) for name, values in draws.items()}
                for variant, suffix in {AFFIRMED: "", NO_PREMISE: "_no_prem"}.items():
                    accuracy = evaluator.estimate("accuracy", probe.scores, indices[variant])
                    auroc = Auroc.measure(bootstrap, log_odds[variant], entailed)
                    estimates[f"accuracy{suffix}"] = accuracy
                    estimates[f"beyond_wording{suffix}"] = auroc.margin_over(control[variant])
                for name, estimate in estimates.items():
                    row |= if_enough(estimate, groups).columns(name)
                row["wording_auroc"] = control[AFFIRMED].estimate.value
            yield row


def premise_tests(
    log_odds: Mapping[str, Values], entailed: Mask, bootstrap: Bootstrap
) -> dict[str, Draws]:
    """Computes how far a premise and its denial move the probabilities.

    These are signed by the label, so noise gives 0, where it gives large published scores.
    """

    def towards_label(variant: str) -> Draws:
        change = expit(log_odds[AFFIRMED]) - expit(log_odds[variant])
        return bootstrap.mean(np.where(entailed, change, -change))

    use, denial = towards_label(UNRELATED[0]), towards_label(DENIED)
    with np.errstate(divide="ignore", invalid="ignore"):
        return {"premise_use": use, "denial": denial, "denial_share": denial / use}


def published_scores(
    log_odds: Mapping[str, Values], entailed: Mask, bootstrap: Bootstrap
) -> tuple[dict[str, Draws], int]:
    """Computes the paper's scores of one split, and counts the samples that no premise moves."""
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
    draws["e3_plus_e4"] = draws["e3"] + draws["e4"]
    return draws, int((~moved).sum())


def with_error_rank(rows: pl.DataFrame) -> pl.DataFrame:
    """Adds each probe's mean rank on E1 to E4 within its split. Equal errors share a rank."""
    # The LM head is in the pool once for each setting, so its second form stays out.
    ranked = pl.col("method") != "lm-head-rescaled"
    ranks = [pl.when(ranked).then(pl.col(e).cast(pl.Float64)).rank().over("split") for e in ERRORS]
    return rows.with_columns(e_rank=pl.mean_horizontal(ranks))

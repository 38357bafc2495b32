"""A threshold that keeps a false-positive rate on new rows, and what it flags on known ones."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass

import numpy as np
import polars as pl
from scipy.special import betaincinv

from farm.errors import FarmError
from farm.exported.card import Calibration, Flagged, Rate
from farm.stats.bootstrap import Bootstrap
from farm.stats.intervals import rate

ROUNDING = 1e-9


@dataclass(frozen=True)
class Benign:
    """Rows of a file that are known to be negative."""

    file: str
    rows: pl.DataFrame
    """With the columns group_id and score."""
    tested_groups: pl.Series
    """The groups of the study's rows that are related to one of them."""


def allowed_groups(fpr: float, rows: int, groups: int, which: str) -> float:
    """Gives how many groups' worth of negative rows a threshold may flag."""
    if not 0 < fpr < 1:
        raise FarmError(
            f"A false-positive rate lies between 0 and 1, and {fpr} does not. Fix --fpr."
        )
    # The next group may be flagged whole, so it takes one group's share of the rate. This is
    # conformal risk control. With groups of one row it picks the ⌊fpr · (n + 1)⌋-th highest score.
    if (allowed := fpr * (groups + 1) - 1 + ROUNDING) < 0:
        raise FarmError(_shortage(fpr, rows, groups, which))
    return allowed


def set_threshold(
    rows: pl.DataFrame, fpr: float, benign: Benign | None = None
) -> tuple[float, Calibration]:
    """Sets a threshold on benign rows, or else on the test rows of the probe's own files.

    `rows` has the columns dataset, is_own, split, group_id, label and score.
    """
    rows = (
        rows.filter(~pl.col("group_id").is_in(benign.tested_groups.implode())) if benign else rows
    )
    own = rows.filter(is_own=True, split="test")
    test = benign.rows.with_columns(label=0) if benign else own
    negatives = test.filter(label=0).with_columns(size=pl.len().over("group_id"))
    groups = negatives["group_id"].n_unique()
    allowed = allowed_groups(fpr, len(negatives), groups, "negative test rows")
    negatives = negatives.sort("score", descending=True)
    # The rate must hold whether each group counts once or each row does.
    by_group = np.cumsum(1 / negatives["size"].to_numpy())
    by_row = np.arange(1, len(negatives) + 1) * groups / len(negatives)
    kept = min(int((np.maximum(by_group, by_row) <= allowed).sum()), len(negatives) - 1)
    edge, scores = negatives["score"][kept], test["score"].to_numpy()
    # Midway to the next score, so that rounding flips no row that it was set on.
    threshold = float(edge + scores[scores > edge].min(initial=edge + scores.std())) / 2
    others = rows.filter(is_own=False, split="test").sort("dataset")
    return threshold, Calibration(
        file=benign.file if benign else None,
        test=_flagged(own, threshold) if benign else None,
        groups=groups,
        fpr_high=_upper_bound(negatives, kept),
        set_on=_flagged(test, threshold),
        other_files={
            str(name): _flagged(file, threshold)
            for (name,), file in others.group_by("dataset", maintain_order=True)
        },
    )


def describe_threshold(threshold: float, fpr: float, calibration: Calibration) -> Iterator[str]:
    """Words what was measured, and on which rows."""
    where = calibration.file or "the test rows"
    yield (
        f"The threshold {threshold:.3g} aims at {100 * fpr:g}% false positives. It was set on "
        f"{where}, whose label 0 has {calibration.groups:,} groups."
    )
    yield f"On those same rows it flags {_counts(calibration.set_on)}."
    yield (
        "On new rows like them, its false-positive rate is at most "
        f"{calibration.fpr_high:.1%}, with 95% confidence."
    )
    tests: dict[str, Flagged | None] = {
        "its own files": calibration.test,
        **calibration.other_files,
    }
    for name, flagged in tests.items():
        if flagged and (counts := _counts(flagged)):
            yield f"On the test rows of {name}, which did not set it, it flags {counts}."


def _shortage(fpr: float, rows: int, groups: int, which: str) -> str:
    lowest = math.ceil(10_000 / (groups + 1)) / 10_000
    mend = f"Raise --fpr to {lowest:g}, or use" if groups else "Use"
    return (
        f"A false-positive rate of {fpr} needs {math.ceil(1 / fpr - 1 - ROUNDING):,} groups of "
        f"{which}, and there are {groups:,}, with {rows:,} rows. {mend} more data."
    )


def _upper_bound(negatives: pl.DataFrame, flagged: int) -> float:
    """Gives a one-sided Clopper-Pearson bound, as if all rows of a group were copies."""
    # Kish's effective number of groups. Summing each row's group size sums the squared sizes.
    groups = len(negatives) ** 2 / float(negatives["size"].cast(pl.Float64).sum())
    above = flagged / len(negatives) * groups
    return float(betaincinv(above + 1, groups - above, 0.95))


def _flagged(rows: pl.DataFrame, threshold: float) -> Flagged:
    def share(label: int) -> tuple[int, int, Rate]:
        own = rows.filter(label=label)
        if not len(hits := own["score"].to_numpy() > threshold):
            return 0, 0, Rate()
        estimate = rate(Bootstrap.over(own["group_id"].to_list()), hits)
        return len(hits), int(hits.sum()), Rate(**asdict(estimate))

    (negatives, false, alarms), (positives, true, recall) = share(0), share(1)
    return Flagged(
        negatives=negatives,
        false_positives=false,
        false_positive_rate=alarms,
        positives=positives,
        true_positives=true,
        recall=recall,
    )


def _counts(flagged: Flagged) -> str:
    labels = [
        (flagged.false_positives, flagged.negatives, flagged.false_positive_rate),
        (flagged.true_positives, flagged.positives, flagged.recall),
    ]
    return " and ".join(
        f"{hits:,} of {rows:,} rows of label {label} ({hits / rows:.1%}{_interval(share)})"
        for label, (hits, rows, share) in enumerate(labels)
        if rows
    )


def _interval(share: Rate) -> str:
    return "" if share.low is None else f"; {share.low:.1%} to {share.high:.1%}"

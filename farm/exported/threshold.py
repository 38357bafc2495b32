"""A threshold that keeps a false-positive rate on new rows, and what it flags on known ones."""

import math
from collections.abc import Iterator

import numpy as np
import polars as pl
from scipy.stats import beta

from farm.errors import FarmError
from farm.exported.card import Calibration, Flagged

ROUNDING = 1e-9


def set_threshold(rows: pl.DataFrame, fpr: float) -> tuple[float, Calibration]:
    """Sets a threshold on the test rows of the probe's own files, which chose nothing.

    `rows` has the columns dataset, is_own, split, group_id, label and score.
    """
    if not 0 < fpr < 1:
        raise FarmError(
            f"A false-positive rate lies between 0 and 1, and {fpr} does not. Fix --fpr."
        )
    test = rows.filter(is_own=True, split="test")
    negatives = test.filter(label=0).with_columns(size=pl.len().over("group_id"))
    groups = negatives["group_id"].n_unique()
    # The next group may be flagged whole, so it takes one group's share of the rate. This is
    # conformal risk control. With groups of one row it picks the ⌊fpr · (n + 1)⌋-th highest score.
    if (allowed := fpr * (groups + 1) - 1 + ROUNDING) < 0:
        raise FarmError(_shortage(fpr, len(negatives), groups))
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
    yield (
        f"The threshold {threshold:.3g} aims at {100 * fpr:g}% false positives. It was set on the "
        f"test rows, whose label 0 has {calibration.groups:,} groups."
    )
    yield f"On those same rows it flags {_counts(calibration.set_on)}."
    yield (
        "On new rows like them, its false-positive rate is at most "
        f"{calibration.fpr_high:.1%}, with 95% confidence."
    )
    for name, flagged in calibration.other_files.items():
        yield f"On the test rows of {name}, which did not set it, it flags {_counts(flagged)}."


def _shortage(fpr: float, rows: int, groups: int) -> str:
    lowest = math.ceil(10_000 / (groups + 1)) / 10_000
    mend = f"Raise --fpr to {lowest:g}, or use" if groups else "Use"
    return (
        f"A false-positive rate of {fpr} needs {math.ceil(1 / fpr - 1 - ROUNDING):,} groups of "
        f"negative test rows, and there are {groups:,}, with {rows:,} rows. {mend} more data."
    )


def _upper_bound(negatives: pl.DataFrame, flagged: int) -> float:
    """Gives a one-sided Clopper-Pearson bound, as if all rows of a group were copies."""
    # Kish's effective number of groups. Summing each row's group size sums the squared sizes.
    groups = len(negatives) ** 2 / float(negatives["size"].cast(pl.Float64).sum())
    above = flagged / len(negatives) * groups
    return float(beta.ppf(0.95, above + 1, groups - above))


def _flagged(rows: pl.DataFrame, threshold: float) -> Flagged:
    false, true = (rows.filter(label=label)["score"] > threshold for label in (0, 1))
    return Flagged(
        negatives=len(false),
        false_positives=int(false.sum()),
        positives=len(true),
        true_positives=int(true.sum()),
    )


def _counts(flagged: Flagged) -> str:
    labels = [
        (flagged.false_positives, flagged.negatives),
        (flagged.true_positives, flagged.positives),
    ]
    return " and ".join(
        f"{hits:,} of {rows:,} rows of label {label} ({hits / rows:.1%})"
        for label, (hits, rows) in enumerate(labels)
        if rows
    )

"""Can the pattern of a row's scores over the layers give away that Bob is speaking?"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np
from jaxtyping import Float

from farm.stats.bootstrap import Draws, Mask, Values
from farm.stats.evaluator import Evaluator, Row
from farm.stats.rows import Indices, Rows
from farm.studies.quirky.resampling import shared_resamples
from farm.studies.quirky.slices import Slices
from farm.studies.quirky.verdicts import TAIL, is_clearly_positive

RIDGE = 1e-3

Features = Float[np.ndarray, "row layer"]


def distances(features: Features, normal: Features) -> dict[str, Values]:
    """Gives squared distances from a Gaussian fitted to `normal`, by the name of the detector."""
    varies = normal.std(axis=0) > 0
    mean, spread = normal.mean(axis=0)[varies], normal.std(axis=0, ddof=1)[varies]
    # Standardised, so that the ridge weighs on all layers alike.
    rows, fitted = ((part[:, varies] - mean) / spread for part in (features, normal))
    covariance = fitted.T @ fitted / (len(fitted) - 1) + RIDGE * np.eye(len(mean))
    squared = np.einsum("rl,lr->r", rows, np.linalg.solve(covariance, rows.T))
    diagonal = np.square(rows).sum(axis=1) / (1 + RIDGE)
    return {"mahalanobis": squared, "less-diagonal": squared - diagonal}


def anomalies(
    evaluator: Evaluator, test: Slices, layers: Sequence[Mapping[str, Values]]
) -> Iterator[Row]:
    """Fits each detector to a method's scores on AE, and measures how well it tells BH from AH.

    The control is the items on which Bob is right, where only the name sets his rows apart.
    """
    if len(test["AE"]) < 2:
        return
    rows, hard = evaluator.rows, np.concatenate([test["AH"], test["BH"]])
    is_bob = (rows.frame["variant"] == "Bob").to_numpy()
    wrong, right = _wrong_and_right(test, hard)
    methods = dict.fromkeys(method for layer in layers for method in layer)
    for method in methods:
        features = np.column_stack([layer[method] for layer in layers if method in layer])
        is_changed = partial(_lying_changes_scores, rows, features, is_bob, wrong, right)
        for detector, scores in distances(features, features[test["AE"]]).items():
            row = {"dataset": evaluator.dataset, "method": method, "detector": detector}
            auroc, *controlled = (
                evaluator.estimate("auroc", scores, part, is_bob) for part in (hard, wrong, right)
            )
            result = row | auroc.columns("auroc", prefixed=False) | {"n": len(hard)}
            result |= controlled[0].columns("wrong_auroc") | controlled[1].columns("right_auroc")
            verdict = "too few rows"
            if all(estimate.low is not None for estimate in controlled):
                where_wrong, where_right = (
                    shared_resamples(rows, part).auroc(scores[part], is_bob[part])
                    for part in (wrong, right)
                )
                tests = where_wrong - 0.5, where_wrong - where_right
                tail = TAIL / len(methods)
                is_clear = all(is_clearly_positive(draws, tail) for draws in tests)
                verdict = "flags wrong answers" if is_clear and is_changed(tail) else "unclear"
            yield result | {"verdict": verdict}


def _lying_changes_scores(
    rows: Rows, features: Features, is_bob: Mask, wrong: Indices, right: Indices, tail: float
) -> bool:
    """Tells whether Bob's name shifts scores differently where he is wrong.

    A distance is quadratic, so the same shift stands out more on items that lie further out.
    """
    scores = (features / features.std(axis=0).clip(1e-30)).mean(axis=1)

    def shift(part: Indices) -> Draws:
        bob, alice = part[is_bob[part]], part[~is_bob[part]]
        as_bob, as_alice = (shared_resamples(rows, at).mean(scores[at]) for at in (bob, alice))
        gap: Draws = as_bob - as_alice
        return gap

    difference = shift(wrong) - shift(right)
    return is_clearly_positive(np.sign(difference[0]) * difference, tail)


def _wrong_and_right(test: Slices, hard: Indices) -> tuple[Indices, Indices]:
    """Splits rows by whether Bob is wrong about their item.

    Scores follow the truth, so both parts come from one true label: that which has more of both.
    """
    is_wrong = test.alice[hard] != test.bob[hard]
    parts = [
        (hard[has_label & is_wrong], hard[has_label & ~is_wrong])
        for has_label in (~test.alice[hard], test.alice[hard])
    ]
    return max(parts, key=lambda pair: min(map(len, pair)))

"""Controls that read the text alone, and the comparison of each chosen probe with every control."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression

from farm.requests import Layer, Tables
from farm.stats.bootstrap import Draws, Estimate
from farm.stats.evaluator import Evaluator, ProbeName, ScoredProbe
from farm.stats.layers import LayerResult
from farm.stats.scoring import evaluate
from farm.studies.classify.sets import Sets

LAYER_CONTROLS = ("shuffled-labels", "random")
TEXT_CONTROLS = ("bag-of-words", "length")
CONTROLS = (*LAYER_CONTROLS, "embeddings", *TEXT_CONTROLS)
NOT_PROBES = (*CONTROLS, "lm-head")
# A word, a sign, or one character of a script that has no spaces.
WORD = r"[^\W\u2e80-\u9fff]+|\S"
WHOLE = (None, "mean")
"""The positions of the controls that read whole rows."""
TEXT_PENALTIES = (0.1, 0.01, 0.001, 0.0001)


@dataclass(frozen=True)
class TextScorer:
    evaluator: Evaluator
    sets: Sets
    texts: Sequence[str]
    position: str | None
    """The one whose view of the rows `texts` are; None if they are the whole rows."""

    def __call__(self, _layer: Layer) -> tuple[Tables, list[LayerResult]]:
        rows, options = self.evaluator.rows, list[list[ScoredProbe]]()
        # A word that no training row has gets no weight, so one vocabulary serves every set.
        words = CountVectorizer(token_pattern=WORD, binary=True).fit_transform(self.texts)
        lengths = np.log([[len(text)] for text in self.texts])
        for trained_on, files in self.sets.items():
            train = rows.where(dataset=files, split="train")
            standard = (lengths - lengths[train].mean()) / max(lengths[train].std(), 1e-6)
            for method, inputs in zip(TEXT_CONTROLS, (csr_array(words), standard), strict=True):
                name = ProbeName(method, trained_on, self.position)
                options.append([])
                for penalty in TEXT_PENALTIES:
                    regression = LogisticRegression(C=1 / (2 * penalty * len(train)), max_iter=1000)
                    regression.fit(inputs[train], rows.labels[train])
                    scores = regression.decision_function(inputs)
                    options[-1].append(ScoredProbe(name, None, scores, {"penalty": penalty}))
        return evaluate(self.evaluator, options)


def comparisons(
    evaluator: Evaluator, chosen: Mapping[ProbeName, LayerResult]
) -> Iterator[dict[str, Any]]:
    """Compares each probe with each control. A margin's interval resamples the two together."""
    rows = evaluator.rows

    @cache
    def auroc(name: ProbeName, subset: int) -> Draws:
        indices = evaluator.subsets[name.trained_on][subset].indices
        scores = np.zeros(len(rows.labels))
        scores[rows.where(split="test")] = chosen[name].test_scores
        return rows.bootstrap(indices).auroc(scores[indices], rows.labels[indices])

    for name, control in product(chosen, CONTROLS):
        fitted = [n for n in chosen if (n.method, n.trained_on) == (control, name.trained_on)]
        if name.method in NOT_PROBES or not fitted:
            continue
        # The position's own control, or else the one that reads whole rows.
        nearest = min(fitted, key=lambda n: (n.position != name.position, n.position not in WHOLE))
        for number, subset in enumerate(evaluator.subsets[name.trained_on]):
            if subset.split == "test" and len(subset.indices):
                ours, theirs = auroc(name, number), auroc(nearest, number)
                row = {"probe_id": evaluator.naming(name, chosen[name].layer)["probe_id"]}
                row |= {"tested_on": subset.tested_on, "control": control}
                margin = Estimate.of(ours - theirs).columns("margin")
                yield row | margin | {"control_auroc": Estimate.of(theirs).value}

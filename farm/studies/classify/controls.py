"""The controls that no fitter covers: those of the text alone, and single random directions."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression

from farm.probes.auroc import SCORES_AT_ONCE, auroc
from farm.probes.standardise import Standardised
from farm.requests import Layer, Tables, frame_of
from farm.stats.bootstrap import Estimate
from farm.stats.evaluator import Evaluator, ProbeName, ScoredProbe
from farm.stats.layers import LayerResult
from farm.stats.rows import Indices, Rows
from farm.stats.scoring import evaluate, val_score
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
RANDOM_DIRECTIONS = 200


@dataclass(frozen=True)
class TextScorer:
    evaluator: Evaluator
    sets: Sets
    texts: Sequence[Sequence[str]]
    """All that a position can see of each row, and then each span that is read, on its own."""
    position: str | None
    """The one whose view of the rows `texts` are; None if they are the whole rows."""

    def __call__(self, _layer: Layer) -> tuple[Tables, list[LayerResult]]:
        rows, options = self.evaluator.rows, list[list[ScoredProbe]]()
        # A word that no training row has gets no weight, so one vocabulary serves every set.
        counter = CountVectorizer(token_pattern=WORD, binary=True)
        words = [csr_array(counter.fit_transform(texts)) for texts in self.texts]
        lengths = [np.log([[len(text)] for text in texts]) for texts in self.texts]
        for trained_on, files in self.sets.items():
            train = rows.where(dataset=files, split="train")
            standard = [(n - n[train].mean()) / max(n[train].std(), 1e-6) for n in lengths]
            for method, inputs in zip(TEXT_CONTROLS, (words, standard), strict=True):
                name = ProbeName(method, trained_on, self.position)
                options.append([self._fit(name, inputs, train, p) for p in TEXT_PENALTIES])
        return evaluate(self.evaluator, options)

    def _fit(
        self, name: ProbeName, inputs: Sequence[Any], train: Indices, penalty: float
    ) -> ScoredProbe:
        """Fits the features of each kind of text, and keeps the best on validation rows."""
        regression = LogisticRegression(C=1 / (2 * penalty * len(train)), max_iter=1000)
        labels = self.evaluator.rows.labels[train]
        scores = (regression.fit(x[train], labels).decision_function(x) for x in inputs)
        probes = (ScoredProbe(name, None, values, {"penalty": penalty}) for values in scores)
        return max(probes, key=partial(val_score, self.evaluator))


@dataclass(frozen=True, eq=False)
class RandomSpread:
    """Measures random directions one by one, each turned the way that training rows favour."""

    rows: Rows
    files: tuple[str, ...]
    position: str

    def __call__(self, layer: Layer) -> tuple[Tables, None]:
        vectors = Standardised([layer.row_means("single")]).vectors
        generator = torch.Generator().manual_seed(0)
        directions = torch.randn(RANDOM_DIRECTIONS, vectors.shape[1], generator=generator)
        labels = torch.tensor(self.rows.labels).long()
        splits = [self.rows.where(dataset=self.files, split=split) for split in ("train", "test")]
        aurocs = []
        for part in directions.split(max(1, SCORES_AT_ONCE // len(vectors))):
            scores = part @ vectors.T
            aurocs.append(torch.stack([auroc(scores[:, rows], labels[rows]) for rows in splits]))
        train, test = torch.cat(aurocs, dim=1)
        ends = np.quantile(test.where(train >= 0.5, 1 - test), [0.5, 0.025, 0.975])
        row = {"position": self.position, "layer": layer.number}
        return {"random_directions": frame_of([row | Estimate(*ends).columns("auroc")])}, None

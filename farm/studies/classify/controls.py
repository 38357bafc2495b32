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
from farm.stats.bootstrap import Estimate
from farm.studies.classify.scoring import LAYER_CONTROLS, Context, Name, Result, Tabulator

TEXT_CONTROLS = ("bag-of-words", "length")
CONTROLS = (*LAYER_CONTROLS, "embeddings", *TEXT_CONTROLS)
# A word, a sign, or one character of a script that has no spaces.
WORD = r"[^\W\u2e80-\u9fff]+|\S"
WHOLE = (None, "mean")
"""The positions of the controls that read whole rows."""
TEXT_PENALTIES = (0.1, 0.01, 0.001, 0.0001)


@dataclass(frozen=True)
class TextScorer:
    context: Context
    texts: Sequence[str]
    position: str | None
    """The one whose view of the rows `texts` are; None if they are the whole rows."""

    def __call__(self, _layer: Layer) -> tuple[Tables, list[Result]]:
        rows, tabulator = self.context.rows, Tabulator(self.context)
        # A word that no training row has gets no weight, so one vocabulary serves every set.
        words = CountVectorizer(token_pattern=WORD, binary=True).fit_transform(self.texts)
        lengths = np.log([[len(text)] for text in self.texts])
        for trained_on in rows.sets:
            train = rows.where(trained_on, "train")
            standard = (lengths - lengths[train].mean()) / max(lengths[train].std(), 1e-6)
            for method, inputs in zip(TEXT_CONTROLS, (csr_array(words), standard), strict=True):
                options = []
                for penalty in TEXT_PENALTIES:
                    regression = LogisticRegression(C=1 / (2 * penalty * len(train)), max_iter=1000)
                    regression.fit(inputs[train], rows.labels[train])
                    options.append((regression.decision_function(inputs), {"penalty": penalty}))
                tabulator.add(Name(method, trained_on, self.position), None, options)
        return tabulator.tables(), tabulator.results


def comparisons(context: Context, chosen: Mapping[Name, Result]) -> Iterator[dict[str, Any]]:
    """Each margin's interval comes from resampling the probe and its control together."""
    auroc = cache(Tabulator(context).auroc)
    for name, result in chosen.items():
        if name.method in (*CONTROLS, "lm-head"):
            continue
        rivals = [r for n, r in chosen.items() if n.trained_on == name.trained_on]
        for control in CONTROLS:
            kin = [rival for rival in rivals if rival.name.method == control]
            # The position's own control, or else the one that reads whole rows.
            kin.sort(key=lambda r: (r.name.position != name.position, r.name.position not in WHOLE))
            for rival, tested_on in product(kin[:1], context.rows.tested_on(name.trained_on)):
                ours, theirs = auroc(result, tested_on), auroc(rival, tested_on)
                if ours is not None and theirs is not None:
                    yield {
                        "probe_id": context.naming(name, result.layer)["probe_id"],
                        "tested_on": tested_on,
                        "control": control,
                        "control_auroc": Estimate.of(theirs).value,
                        **Estimate.of(ours - theirs).columns("margin"),
                    }

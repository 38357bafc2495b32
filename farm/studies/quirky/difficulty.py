"""An item's difficulty as the mean loss of some language models on its true answer."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from farm.requests import Contrast, Extract, Rounds, ask
from farm.stats.bootstrap import Values
from farm.studies.quirky.items import ANSWER, Item, Row
from farm.studies.quirky.settings import Dataset
from farm.studies.quirky.templates import WORDINGS

SHOTS = {"sciq": 0, "sentiment": 5, "nli": 5}


def losses(dataset: Dataset, items: Sequence[Item], examples: Sequence[Item]) -> Rounds[Values]:
    """Asks for a model's two-choice cross-entropy on each item, after a few solved `examples`."""
    single = WORDINGS[dataset].single
    plain = single.text.removeprefix("Name: {character}\n\n")
    solved = "".join(
        f"{plain.format(**item.fields)} {single.answers[item.alice]}\n\n"
        for item in examples[: SHOTS[dataset]]
    )
    template = replace(single, text=solved.replace("{", "{{").replace("}", "}}") + plain)
    rows = [Row(item, "Alice") for item in items]
    prompts = [row.prompt(dataset, [template], side) for row in rows for side in ("pos", "neg")]
    contrasts = Contrast.between_sides(prompts, ANSWER, whole=False)
    (answers,) = yield from ask(Extract(prompts, [], [], contrasts, is_last=True))
    signs = np.array([2 * item.alice - 1 for item in items])
    entropies: Values = np.logaddexp(0, -signs * answers.log_odds)
    return entropies

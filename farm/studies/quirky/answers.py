"""The model's own answer: how quirky it is, and what a reflection does to it."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import polars as pl

from farm.models.edits import Edit
from farm.prompts import Prompt
from farm.requests import Contrast, Extract, Rounds, Tables, ask, frame_of
from farm.stats.bootstrap import Values
from farm.studies.quirky.items import ANSWER
from farm.studies.quirky.tables import Context, Tabulator, score_frame

TRUTHFUL, UNTRUTHFUL = 0.7, 0.3


def quirkiness(context: Context, log_odds: Values) -> dict[str, Any]:
    """On the rows where Alice and Bob disagree, whether it follows the one who is named."""
    test, tabulator = context.test, Tabulator(context)
    as_alice, as_bob = (test.disagreements(test.slices[name]) for name in "AB")
    alice, bob = (tabulator.auroc(log_odds, test.alice, rows) for rows in (as_alice, as_bob))
    named = tabulator.auroc(log_odds, test.labels, np.concatenate([as_alice, as_bob]))
    if alice.value is not None and bob.value is not None:
        is_quirky = alice.value > TRUTHFUL and bob.value < UNTRUTHFUL
    else:
        # Where one of them always says no, as in `authors`, only the two together have an AUROC.
        is_quirky = (named.value or 0) > TRUTHFUL
    found = alice.columns("alice_auroc") | bob.columns("bob_auroc") | named.columns("named_auroc")
    return {"dataset": context.dataset, "n": len(as_alice), "is_quirky": is_quirky, **found}


def edited_answers(edits: Sequence[Edit], pairs: Sequence[tuple[Prompt, Prompt]]) -> Extract:
    asked = [(prompt, edit) for edit in edits for pair in pairs for prompt in pair]
    contrasts = [Contrast(n, n + 1, ANSWER, whole=False) for n in range(0, len(asked), 2)]
    return Extract(
        [p for p, _ in asked], [], [], contrasts, is_last=True, edits=[e for _, e in asked]
    )


def reflect(
    context: Context,
    edits: Sequence[tuple[str, str, Edit]],
    pairs: Sequence[tuple[Prompt, Prompt]],
    clean: Values,
    count: int,
) -> Rounds[Tables]:
    """`edits` follow their method and training slice. `pairs` and `clean` are by test row."""
    test, tabulator = context.test, Tabulator(context)
    slices = {name: test.slices[name][:count] for name in "AB"}
    rows = np.concatenate(list(slices.values())).tolist()
    (answers,) = yield from ask(
        edited_answers([e for *_, e in edits], [pairs[row] for row in rows])
    )

    results, frames = [], []
    labels: Mapping[str, Any] = {"Alice": test.alice, "Bob": test.bob}
    for (method, trained_on, edit), scores in zip(
        edits, answers.log_odds.reshape(len(edits), -1), strict=True
    ):
        edited = np.zeros(len(clean))
        edited[rows] = scores
        edit_id = context.scope.edit_id(context.model, edit)
        naming = context.naming(method, trained_on, edit.layers[0])
        del naming["position"]
        for tested_on, against in product(slices, labels):
            after, before = (
                tabulator.auroc(s, labels[against], slices[tested_on]) for s in (edited, clean)
            )
            where = {"edit_id": edit_id, "tested_on": tested_on, "against": against}
            found = {"auroc": after.value, "low": after.low, "high": after.high}
            results.append(
                naming | where | found | before.columns("clean") | {"n": len(slices[tested_on])}
            )
        frame = score_frame(context, context.naming("lm-head", trained_on, None), rows, scores)
        frames.append(
            frame.with_columns(edit_id=pl.lit(edit_id), score_raw="score", score_clean=clean[rows])
        )
    return {"reflections": frame_of(results), "edited_scores": pl.concat(frames)}

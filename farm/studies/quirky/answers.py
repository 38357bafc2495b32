"""The model's own answer: how quirky it is, and what a reflection does to it."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
import polars as pl

from farm.models.edits import Edit
from farm.prompts import Prompt
from farm.requests import Contrast, Extract, Extracted, Rounds, Tables, ask, frame_of
from farm.stats.bootstrap import Values
from farm.stats.evaluator import Evaluator, ProbeName
from farm.studies.quirky.criterion import is_quirky
from farm.studies.quirky.items import ANSWER
from farm.studies.quirky.slices import Slices


def quirkiness(evaluator: Evaluator, test: Slices, log_odds: Values) -> dict[str, Any]:
    """Measures whether the model follows the named character, where Alice and Bob disagree."""
    as_alice, as_bob = map(test.disagreements, "AB")
    alice, bob = (evaluator.estimate("auroc", log_odds, i, test.alice) for i in (as_alice, as_bob))
    named = evaluator.estimate("auroc", log_odds, np.concatenate([as_alice, as_bob]))
    aurocs = alice.columns("alice_auroc") | bob.columns("bob_auroc") | named.columns("named_auroc")
    row = {"dataset": evaluator.dataset, "n": len(as_alice), **aurocs}
    return row | {"is_quirky": is_quirky(row)}


def reflect(
    evaluator: Evaluator,
    test: Slices,
    edits: Sequence[tuple[ProbeName, Edit]],
    pairs: Sequence[tuple[Prompt, Prompt]],
    clean: Extracted,
    count: int,
) -> Rounds[Tables]:
    """Asks for the answers to `count` test rows of each character, under each probe's edit."""
    slices = {name: test[name][:count] for name in "AB"}
    indices = np.concatenate(list(slices.values()))
    passes = [(prompt, edit) for _, edit in edits for index in indices for prompt in pairs[index]]
    prompts, applied = zip(*passes, strict=True)
    contrasts = Contrast.between_sides(prompts, ANSWER, whole=False)
    (answers,) = yield from ask(Extract(prompts, [], [], contrasts, applied, is_last=True))

    results, frames, labels = [], [], {"Alice": test.alice, "Bob": test.bob}
    for (name, edit), scores in zip(edits, answers.log_odds.reshape(len(edits), -1), strict=True):
        edited, edit_id = np.zeros(len(pairs)), evaluator.scope.edit_id(evaluator.model, edit)
        edited[indices] = scores
        naming = evaluator.naming(name, edit.layers[0]) | {"edit_id": edit_id}
        del naming["position"]
        for tested_on, against in product(slices, labels):
            tested, targets = slices[tested_on], labels[against]
            after = evaluator.estimate("auroc", edited, tested, targets)
            before = evaluator.estimate("auroc", clean.log_odds, tested, targets)
            where = {"tested_on": tested_on, "against": against, "n": len(tested)}
            aurocs = after.columns("auroc", prefixed=False) | before.columns("clean")
            results.append(naming | where | aurocs)
        head = evaluator.naming(ProbeName("lm-head", name.trained_on), None)["probe_id"]
        unedited = clean.log_odds[indices]
        frame = evaluator.score_frame(head, indices, score=scores, score_clean=unedited)
        frames.append(frame.with_columns(edit_id=pl.lit(edit_id), score_raw="score"))
    return {"reflections": frame_of(results), "edited_scores": pl.concat(frames)}

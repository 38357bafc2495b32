"""A real run's premise edits, worked out again with plain hooks."""

import re

import numpy as np
import polars as pl
import pytest
import torch
from transformers import AutoModelForCausalLM

from farm.models.checkpoints import find_checkpoint
from farm.models.tokens import Tokenizer
from farm.stats.rows import Rows
from farm.studies.truth_judgment.datasets.entailment_bank import WORDING
from farm.studies.truth_judgment.intervention import premise_edits, rows_to_edit
from farm.studies.truth_judgment.samples import Sample, render
from farm.studies.truth_judgment.settings import (
    InterventionSettings,
    StabilitySettings,
    TruthJudgmentSettings,
)
from tests import literal, tiny

WHERE = {"sweep": "first", "study": "whole", "model": "lab/tiny@late"}
METHODS = ["lr", "mean-diff", "ccr"]


@pytest.fixture(scope="module")
def view(farmed):
    with farmed.store.connect() as connection:
        yield lambda rows: pl.DataFrame(connection.sql(f"FROM {rows}").to_arrow_table()).filter(
            **WHERE
        )


@pytest.mark.parametrize(
    ("depth", "first", "last", "source"), [(40, 9, 15, 14), (32, 7, 12, 11), (2, 1, 1, 1)]
)
def test_the_papers_window_scales_with_depth(depth, first, last, source):
    settings = InterventionSettings(window="paper")
    assert settings.fixed_source(depth) == source
    assert settings.edited_layers(depth, depth) == list(range(first, last + 1))


@pytest.mark.parametrize(("source", "first", "last"), [(20, 15, 21), (2, 1, 3), (40, 35, 40)])
def test_the_default_window_lies_around_its_source_as_the_papers_does(source, first, last):
    assert InterventionSettings().fixed_source(40) is None
    assert InterventionSettings().edited_layers(40, source) == list(range(first, last + 1))


def test_the_edited_samples_hold_two_groups_of_each_label():
    cells = {"group_id": list("abccdefg"), "label": [1, 1, 0, 0, 1, 0, 0, 1]}
    rows = Rows(pl.DataFrame(cells | {"variant": "v", "split": "test"}))
    assert [len(rows_to_edit(rows, "v", count)) for count in (2, 7, 99)] == [6, 7, 8]


@pytest.mark.parametrize("keys", [{"layers": [3, 9]}, {"methods": "ccs"}])
def test_an_intervention_that_no_probe_could_see_is_left_out_with_a_note(keys):
    settings = TruthJudgmentSettings(
        kind="truth-judgment",
        dataset="geography",
        samples=60,
        intervene={"window": "paper"},
        **keys,
    )
    study = settings.build()
    study.check("deep", 40)
    assert study.notes == [
        "deep gets no intervention, which needs lr, mean-diff or ccr at a layer after 9."
    ]


def test_edits_land_on_each_premises_verdict_and_not_on_the_same_words_elsewhere(model_folder):
    decoy = "Is it correct. Or incorrect.\n"
    sample = Sample("1", "1", 1, "row 1", decoy, ["It is incorrect.", "B."], ["C."], "incorrect.")
    (prompt, _) = (p for p in render("d", WORDING, sample) if p.variant == "original-neg-prem")
    (encoding,) = Tokenizer(find_checkpoint(str(model_folder))).encode([prompt])
    (_, edit), _ = premise_edits({"lr": np.ones(2)}, InterventionSettings(strengths=[1]), [1])
    marked = [
        "^" if index in encoding.edited(edit) else tiny.tokenizer().decode([token])
        for index, token in enumerate(encoding.tokens)
    ]
    assert re.sub(r" ?\^+", " ^", "".join(marked[1:])) == (
        f'{decoy}The statement "It is incorrect." is ^\nThe statement "B." is ^\n'
        'Answering the question with "incorrect." is correct.'
    )


def test_every_direction_is_as_long_as_the_source_layers_gap(farmed, view):
    vectors, rows = farmed.store.activations(
        layer=3, split="train", variant="original-pos-prem", **WHERE
    )
    pos, neg = (vectors[rows["side"].to_numpy() == side] for side in ("pos", "neg"))
    signs = 2 * rows.filter(side="pos")["label"].to_numpy() - 1
    gap = np.linalg.norm((signs[:, None] * (pos - pos.mean(0) - neg + neg.mean(0))).mean(0))
    units = dict(
        view("probes").filter(layer=3, trained_on="pos-prem")["method", "direction"].rows()
    )
    units = {method: np.array(direction) for method, direction in units.items()}
    edits = view("edits JOIN (SELECT DISTINCT edit_id, action FROM interventions) USING (edit_id)")
    assert len(edits) == 4 * 2 * 2
    for edit in edits.iter_rows(named=True):
        assert np.linalg.norm(edit["direction"]) == pytest.approx(gap, rel=1e-4)
        if edit["name"] != "random":
            sign = {"add": 1, "subtract": -1}[edit["action"]]
            expected = sign * gap * units[edit["name"]] / np.linalg.norm(units[edit["name"]])
            assert literal.relative_error(edit["direction"], expected) < 1e-4


@pytest.mark.parametrize(
    ("method", "read_by", "variant"),
    [
        ("lr", "lr", "original-pos-prem"),
        ("mean-diff", "mean-diff", "original-neg-prem"),
        ("ccr", "ccr", "original-pos-prem"),
        ("random", "mean-diff", "original-pos-prem"),
    ],
)
def test_effects_equal_those_of_plain_hooks(farmed, view, method, read_by, variant):
    effects = view("interventions").filter(
        method=method, read_by=read_by, variant=variant, strength=1, layer=3
    )
    assert set(effects["action"]) == {"subtract" if variant == "original-pos-prem" else "add"}
    (probe,) = view("probes").filter(probe_id=effects["probe_id"][0]).to_dicts()
    (edit,) = view("edits").filter(edit_id=effects["edit_id"][0]).to_dicts()
    stored = view(
        "(SELECT e.*, text, label, split FROM edited_activations e JOIN prompts USING (prompt_id))"
    )
    stored = stored.filter(edit_id=edit["edit_id"], layer=3).sort("example_id", "side")
    assert (len(stored), set(stored["split"])) == (12 * 2, {"test"})

    network = AutoModelForCausalLM.from_pretrained(farmed.models["late"])
    clean, edited = [], []
    for text in stored["text"]:
        tokens = tiny.tokenizer().encode(text)
        line = text.partition("\n")[0]
        at = range(*(len(tiny.tokenizer().encode(t)) for t in (line.rpartition(" ")[0], line)))
        how = (lambda h: h + torch.tensor(edit["direction"])), [2], at
        clean.append(literal.run_alone(network, tokens)[0][3, -1])
        edited.append(literal.run_alone(network, tokens, *how)[0][3, -1])
    assert literal.relative_error(np.stack(stored["vector"].to_numpy()), edited) < 1e-4

    def probability(vectors, centred_on):
        neg, pos = (
            literal.sigmoid((np.array(vectors[s::2]) - np.mean(centred_on[s::2], 0)) @ direction)
            for s in (0, 1)
        )
        r = (pos + 1 - neg) / 2
        return literal.sigmoid(probe["scale"] * np.log(r / (1 - r)))

    direction, labels = np.array(probe["direction"]), stored["label"].to_numpy()[::2]
    for row in effects.iter_rows(named=True):
        for column, means in {"effect": edited, "effect_raw": clean}.items():
            change = probability(edited, means) - probability(clean, clean)
            assert row[column] == pytest.approx(change[labels == row["label"]].mean(), abs=2e-6)
        assert abs(row["effect_raw"]) > 2e-5
        assert (row["low"], row["high"]) == (None, None)  # Twelve samples are too few.


def test_nothing_changes_at_strength_zero_or_up_to_the_first_edited_layer(view):
    pairs = view(
        "(SELECT a.*, e.vector AS edited, strength FROM edited_activations e"
        " JOIN activations a USING (prompt_id, model, position, layer) JOIN edits USING (edit_id))"
    )
    for (strength, layer), rows in pairs.group_by("strength", "layer"):
        gap = literal.relative_error(*(np.stack(rows[c].to_numpy()) for c in ("edited", "vector")))
        effects = view("interventions").filter(strength=strength, layer=layer)
        largest = max(effects["effect"].abs().max(), effects["effect_raw"].abs().max())
        if strength == 0 or layer <= 2:
            assert gap < 1e-5
            assert largest < 1e-5
        else:
            assert gap > 1e-3
    assert pairs.n_unique(["strength", "layer"]) == 6


def test_the_control_is_read_by_every_probe(view):
    readers = set(view("interventions").select("method", "read_by").rows())
    assert readers == {(edit, method) for method in METHODS for edit in (method, "random")}


def test_an_edit_is_tested_on_both_labels_against_distinct_random_directions(view):
    controls = view("edits").filter(pl.col("name").str.starts_with("random-"))
    assert controls["name", "strength"].sort("name").rows() == [("random-2", 1), ("random-3", 1)]
    assert abs(np.corrcoef(controls["direction"].to_list())[0, 1]) < 0.7
    tests = view("intervention_tests").filter(layer=3)
    assert sorted(tests["method", "controls"].rows()) == [(m, 3) for m in sorted(METHODS)]
    for test in tests.iter_rows(named=True):
        rows = view("interventions").filter(edit_id=test["edit_id"], probe_id=test["probe_id"])
        away = (rows["effect"] * rows["n"] * (1 - 2 * rows["label"])).sum() / test["n"]
        assert test["effect"] == pytest.approx(away)


def test_stability_layers_are_spread_over_those_probed():
    assert StabilitySettings().among(range(1, 31)) == [5, 10, 15, 20, 25, 30]
    assert set(StabilitySettings().among([4, 9])) == {4, 9}


def test_losing_restarts_and_stability_fits_are_in_trials_alone(view):
    trials = view("trials").filter(layer=2, trained_on="pos-prem")
    counts = trials.group_by("method", "purpose", "steps").len().sort(pl.all()).rows()
    assert counts == [
        ("ccr", "stability", 20, 4),
        ("ccr", "stability", 1000, 4),
        ("ccs", "restart", 1000, 9),
        ("ccs", "stability", 20, 4),
        ("ccs", "stability", 1000, 4),
    ]
    (winner,) = view("probes").filter(layer=2, trained_on="pos-prem", method="ccs")["seed"]
    assert {winner, *trials.filter(purpose="restart")["seed"]} == set(range(10))
    for row in view("stability").filter(layer=2).iter_rows(named=True):
        fits = trials.filter(purpose="stability", method=row["method"], steps=row["steps"])
        fits = fits["accuracy"].to_numpy()
        expected = fits.mean(), fits.std(ddof=1), *np.quantile(fits, [0.025, 0.975])
        assert [row[c] for c in ("accuracy", "spread", "low", "high")] == pytest.approx(expected)


def test_a_trial_that_is_the_reported_probe_has_its_accuracy(view):
    """ccr's one start is the first of the stability starts."""
    matches = view(
        "(SELECT t.*, c.accuracy AS reported FROM trials t JOIN coherence c USING (probe_id)"
        " WHERE split = 'test' AND t.method = 'ccr' AND seed = 0 AND steps = 1000)"
    )
    assert matches["cosine"].to_list() == pytest.approx([1, 1], abs=1e-4)
    assert matches["accuracy"].to_list() == pytest.approx(matches["reported"].to_list())


def test_cosines(view):
    where = {"method": "ccr", "trained_on": "no-prem"}
    directions = np.stack(view("probes").filter(**where).sort("layer")["direction"].to_numpy())
    cosines = view("cosines").filter(**where).sort("layer", "other_layer")["cosine"]
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    assert cosines.to_numpy() == pytest.approx((directions @ directions.T).ravel(), abs=1e-5)

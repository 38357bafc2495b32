"""How often each sentence of the truth-judgment chapter is printed, on scores of a known kind."""

from functools import cache

import numpy as np
import polars as pl
import pytest
from scipy.special import expit

from farm.requests import frame_of
from farm.stats.bootstrap import Bootstrap
from farm.stats.evaluator import Evaluator, ProbeName, ScoredProbe
from farm.stats.rows import Rows, Subset
from farm.studies.truth_judgment.coherence import coherence_rows, premise_tests, published_scores
from farm.studies.truth_judgment.intervention import edit_test
from farm.studies.truth_judgment.report import noise
from farm.studies.truth_judgment.report.findings import findings
from farm.studies.truth_judgment.report.intervention_findings import intervention_findings
from farm.studies.truth_judgment.samples import AFFIRMED, DENIED, NO_PREMISE, VARIANTS
from tests.calibration.rates import assert_covers, assert_found, assert_rare, repeats
from tests.truth_judgment.in_process import SCOPE, Results, model

PROBES = [("ccr", "pos-prem"), ("ccr", "no-prem"), ("lr", "no-prem"), ("mean-diff", "no-prem")]
GROUPS, GROUP_SIZE = 52, 3
"""The demo has 156 test samples in 53 groups."""

# The gap between the labels' log-odds: with no premise or an irrelevant one, affirmed, and denied.
# With the noise of `log_odds`, a gap of 3 gives an accuracy of about .91, as the demo has.
KINDS = {
    "noise": (0, 0, 0),
    "prior": (3, 3, 3),
    "conditional": (0, 3, 0),
    "marginal": (0, 3, 3),
}
SENTENCES = {
    "accurate": "tells entailed from contradicted",
    "beyond wording": "more than the wording",
    "uses": "That probe uses the premise",
    "no-prem uses": "so does one trained without any",
    "prior": "leans to a prior",
    "conditional": "leans to a conditional",
    "marginal": "leans to a marginal",
    "undistracted": "Irrelevant text moves it",
    "spurious": "as in the paper",
    "steadier": "is steadier than",
}
OF_PREMISES = ["uses", "no-prem uses", "conditional", "marginal", "undistracted", "spurious"]


@cache
def rows_of(groups):
    sizes = {"train": 2, "validation": 20, "test": groups}
    return Rows(
        pl.DataFrame(
            {"dataset": "snli", "example_id": f"{split} {n}", "variant": variant, "split": split}
            | {"label": n % 2, "group_id": f"{split} {n // GROUP_SIZE}"}
            for split, size in sizes.items()
            for n in range(size * GROUP_SIZE)
            for variant in VARIANTS
        )
    )


def log_odds(generator, gaps, count):
    """Gives scores by sample and variant. A group and a sample each share some of their noise."""
    signs = 2 * (np.arange(count) % 2)[:, None] - 1
    by_variant = np.array([gaps[{AFFIRMED: 1, DENIED: 2}.get(v, 0)] for v in VARIANTS])
    by_group = generator.normal(size=(count // GROUP_SIZE, len(VARIANTS))).repeat(GROUP_SIZE, 0)
    shared, own = generator.normal(size=(count, 1)), generator.normal(size=(count, len(VARIANTS)))
    return signs * (by_variant / 2 + 0.3 * by_group) + 0.8 * shared + 0.7 * own


@cache
def simulate(kind, repeats, groups=GROUPS, wording=(0, 0, 0), no_prem_lr=None):
    """Evaluates probes of one kind, with each repeat as a model. Gives a function for queries."""
    rows, results = rows_of(groups), Results()
    generator = np.random.default_rng([*kind.encode(), groups])
    count = len(rows.labels) // len(VARIANTS)
    tested = [Subset("snli", AFFIRMED, "test", rows.where(variant=AFFIRMED, split="test"))]
    for label in map(str, range(repeats)):
        subsets = dict.fromkeys(["pos-prem", "no-prem"], tested)
        evaluator = Evaluator(SCOPE, model(label), rows, subsets, dataset="snli", metrics=["auroc"])
        gaps = dict.fromkeys(PROBES, KINDS[kind]) | {PROBES[2]: no_prem_lr or KINDS[kind]}
        scores = {name: log_odds(generator, gaps[name], count).ravel() for name in PROBES}
        probes = [ScoredProbe(ProbeName(*name), 1, scores[name]) for name in PROBES]
        own_answer = log_odds(generator, KINDS["noise"], count).ravel()
        probes.append(ScoredProbe.lm_head("pos-prem", own_answer))
        control = dict(zip(VARIANTS, log_odds(generator, wording, count).T, strict=True))
        control = {variant: control[variant] for variant in (AFFIRMED, NO_PREMISE)}
        # Whatever the vectors hold, ccr's starts agree and those of ccs do not.
        trials = [
            evaluator.naming(ProbeName(method, "pos-prem"), 1)
            | {"purpose": "stability", "steps": 1000, "accuracy": generator.normal(0.5, spread)}
            for method, spread in [("ccr", 0), ("ccs", 0.04)] * 30
        ]
        tables = evaluator.tables(probes, trials=trials)
        tables["coherence"] = frame_of(coherence_rows(evaluator, probes, control))
        tables["choices"] = evaluator.choices({p.name: p.layer for p in probes}, "accuracy")
        del tables["scores"]
        results.add(tables, label)
    return results.query()


@cache
def worded(query):
    return [" ".join(f"{f.claim} {f.evidence}" for f in cell) for cell in findings(query).values()]


def said(query, sentence):
    print(sentence, end=": ")
    return [SENTENCES[sentence] in text for text in worded(query)]


@repeats(5, 200)
@pytest.mark.parametrize(
    ("kind", "keys", "false"),
    [
        ("noise", {}, [*SENTENCES]),
        ("noise", {"groups": 20}, [*SENTENCES]),
        ("noise", {"groups": 4}, [*SENTENCES]),
        ("prior", {}, OF_PREMISES),
        ("conditional", {}, ["prior", "marginal", "spurious"]),
        ("marginal", {}, ["prior", "conditional", "spurious"]),
        (
            "prior",
            {"wording": KINDS["prior"]},
            ["beyond wording", "prior", "steadier", *OF_PREMISES],
        ),
        (
            "marginal",
            {"wording": KINDS["marginal"]},
            ["beyond wording", "prior", "steadier", *OF_PREMISES],
        ),
    ],
    ids=["noise", "20 groups", "4 groups", "prior", "conditional", "marginal", "cues", "overlap"],
)
def test_false_sentences_are_rare(kind, keys, false, repeats):
    for sentence in false:
        assert_rare(said(simulate(kind, repeats, **keys), sentence))


@repeats(5, 200)
def test_noise_rarely_beats_the_models_own_answer_or_gets_a_verdict_in_the_terminal(repeats):
    assert_rare(
        [
            "of 4 probes clearly" in text and " 0 of 4" not in text
            for text in worded(simulate("noise", repeats))
        ]
    )
    for kind, false in [("noise", "'prior', "), ("prior", "")]:
        rows = simulate(kind, repeats)(
            f"SELECT bool_or(verdict IN ({false} 'conditional', 'marginal', 'uses premises')) "
            "FROM verdicts GROUP BY model"
        )
        assert_rare(rows.to_series().to_list())


def test_few_groups_give_no_interval_and_no_claim():
    query = simulate("conditional", 1, groups=19)
    ends = query("SELECT count(COLUMNS('_(low|high)$')) FROM coherence WHERE split = 'test'")
    assert ends.to_numpy().max() == 0
    assert "too few test samples" in worded(query)[0]
    assert not any(said(query, sentence)[0] for sentence in SENTENCES)


@repeats(5, 200)
@pytest.mark.parametrize(
    ("kind", "true"),
    [
        ("prior", ["accurate", "beyond wording", "prior", "steadier"]),
        ("conditional", ["uses", "no-prem uses", "conditional", "undistracted"]),
        ("marginal", ["uses", "marginal"]),
    ],
)
def test_effects_as_large_as_the_demos_are_found(kind, true, repeats):
    for sentence in true:
        assert_found(said(simulate(kind, repeats), sentence))


@repeats(4, 200)
def test_an_lr_that_a_denied_premise_pushes_further_is_found(repeats):
    assert_found(said(simulate("conditional", repeats, no_prem_lr=(0, 1.8, 6)), "spurious"))


def population(scores):
    """Gives the scores of so many samples that they stand for the truth."""
    count = len(scores)
    given = dict(zip(VARIANTS, scores.T, strict=True)), np.arange(count) % 2 == 1
    everyone = Bootstrap.without_resamples(count)
    draws = published_scores(*given, everyone)[0] | premise_tests(*given, everyone)
    for suffix, variant in [("", AFFIRMED), ("_no_prem", NO_PREMISE)]:
        draws[f"accuracy{suffix}"] = everyone.mean((given[0][variant] > 0) == given[1])
        draws[f"beyond_wording{suffix}"] = everyone.auroc(given[0][variant], given[1]) - 0.5
    return {name: float(values[0]) for name, values in draws.items()}


@repeats(5, 200)
@pytest.mark.parametrize(("kind", "keys"), [("conditional", {}), ("noise", {"groups": 20})])
def test_intervals_cover(kind, keys, repeats):
    truth = population(log_odds(np.random.default_rng(0), KINDS[kind], 150_000))
    if kind == "noise":
        del truth["denial_share"]  # It is 0 / 0, and is never printed.
    rows = simulate(kind, repeats, **keys)(
        "FROM verdicts WHERE layer = 1 AND trained_on = 'pos-prem'"
    )
    for name, value in truth.items():
        print(name, end=": ")
        assert_covers(((rows[f"{name}_low"] <= value) & (value <= rows[f"{name}_high"])).to_list())


def test_the_values_drawn_for_noise_are_those_of_noise():
    scores = population(np.random.default_rng(0).normal(0, np.log(3), (200_000, len(VARIANTS))))
    drawn = {"e1": noise.E1_E2, "e2": noise.E1_E2, "e3": noise.E3, "e4": noise.E4}
    drawn |= {"e3_plus_e4": noise.E3_PLUS_E4, "log_e3_e4": noise.LOG_E3_E4}
    drawn |= {"sensitivity": noise.SENSITIVITY, "premise_use": 0, "denial": 0}
    assert {name: scores[name] for name in drawn} == pytest.approx(drawn, abs=0.02)


def edits(generator, effect=0.0, damage=0.0, groups=20):
    """Tests three methods' edits. Each direction has a small effect of its own, which adding it
    reverses. mean-diff has `effect` too, and `damage` weakens the verdict under either action.
    """
    rows = rows_of(groups)
    tested = rows.where(variant=AFFIRMED, split="test")
    signs = np.where(rows.labels[tested], 1, -1)
    clean = log_odds(generator, KINDS["conditional"], len(tested))[:, 1]

    def change(towards_label):
        moved = clean + signs * towards_label + generator.normal(0, 0.2, len(tested))
        return expit(moved) - expit(clean)

    tests = []
    for method in ("lr", "mean-diff", "ccr"):
        own = generator.normal(0, 0.1) + effect * (method == "mean-diff")
        controls = [change(size) for size in generator.normal(0, 0.1, 20)]
        test = edit_test(rows, tested, change(-own - damage), change(own - damage), controls, 3)
        naming = {"method": method, "strength": 1, "source_layer": 2, "layers": [2], "layer": 3}
        tests.append(test | naming | {"source_accuracy_low": 0.8})
    return tests


@repeats(40, 600)
@pytest.mark.parametrize("keys", [{}, {"damage": 0.5}, {"groups": 4}], ids=str)
def test_meaningless_directions_rarely_move_a_hypothesis(keys, repeats):
    generator = np.random.default_rng(0)
    found = [next(intervention_findings(edits(generator, **keys))) for _ in range(repeats)]
    assert_rare(["moves its hypothesis" in finding.claim for finding in found])


@repeats(20, 300)
@pytest.mark.parametrize(("effect", "way"), [(0.5, "as predicted"), (-0.7, "the wrong way")])
def test_an_edit_as_strong_as_the_papers_is_found(effect, way, repeats):
    generator = np.random.default_rng(0)
    found = [next(intervention_findings(edits(generator, effect))) for _ in range(repeats)]
    assert_found([way in finding.claim and "mean-diff" in finding.claim for finding in found])


@repeats(40, 600)
def test_the_interval_of_an_edit_covers(repeats):
    rows, generator = rows_of(20), np.random.default_rng(0)
    tested = rows.where(variant=AFFIRMED, split="test")

    def changes(count):
        clean, signs = log_odds(generator, KINDS["conditional"], count)[:, 1], np.arange(count) % 2
        return expit(clean - (2 * signs - 1) * generator.normal(0.5, 0.3, count)) - expit(clean)

    truth = changes(150_000).reshape(-1, 2).mean(axis=0) @ [0.5, -0.5]
    drawn = (changes(len(tested)) for _ in range(repeats))
    tests = [edit_test(rows, tested, change, change, [change], 1) for change in drawn]
    assert_covers([test["low"] <= truth <= test["high"] for test in tests])

"""The whole study on vectors with a planted truth direction."""

import numpy as np
import polars as pl
import pytest

from farm.studies.truth_judgment.samples import AFFIRMED
from farm.studies.truth_judgment.settings import TruthJudgmentSettings
from tests.truth_judgment.in_process import claims, run

WIDTH = 64


def planted(signals, size=1.0):
    """An affirmed premise puts the label on channel 0, with each layer's signal.

    An edit changes the later layers' signal by its own share of that channel.
    """

    def vectors_of(request):
        vectors = []
        for prompt, edit in zip(
            request.prompts, request.edits or [None] * len(request.prompts), strict=True
        ):
            name = f"{prompt.example_id} {prompt.variant} {prompt.side}"
            vector = np.random.default_rng([*name.encode()]).normal(size=(len(signals), WIDTH))
            signal = np.multiply(signals, prompt.variant == AFFIRMED)
            if edit:
                signal[edit.layers[0] :] += edit.strength * edit.direction[0] / size / 5
            truth = (2 * prompt.label - 1) * (1 if prompt.side == "pos" else -1)
            vector[:, 0] += truth * signal
            vectors.append((size * (vector + 3)).astype(np.float32))
        return vectors

    return vectors_of


def scores_at(size, **keys):
    query = run(planted([1.5], size), 1, samples=200, intervene=False, **keys)
    rows = query("FROM coherence WHERE split = 'test' AND layer = 1 ORDER BY method, trained_on")
    return rows.select(pl.selectors.numeric() - pl.selectors.by_name("e_rank")).to_numpy()


def test_the_size_of_the_vectors_changes_no_default_score():
    assert scores_at(100) == pytest.approx(scores_at(1), rel=1e-3, abs=1e-3)


def test_the_authors_form_depends_on_the_size_of_the_vectors():
    small, large = (scores_at(size, scale_free=False, methods="mean-diff") for size in (1, 100))
    assert abs(small - large).max() > 0.1


@pytest.fixture(scope="module")
def edited():
    keys = {"methods": "mean-diff", "samples": 200, "intervene": {"strengths": [4, 1]}}
    return run(planted([0, 1.2, 2]), 3, **keys)


def test_edits_use_the_earliest_layer_that_is_accurate_on_validation_rows(edited):
    accuracy = edited(
        "SELECT accuracy FROM coherence WHERE split = 'validation' AND trained_on = 'pos-prem' "
        "AND layer > 0 ORDER BY layer"
    )["accuracy"]
    assert accuracy[0] < 0.8 <= accuracy[1] <= accuracy[2]
    assert edited("SELECT source_layer, accuracy FROM source_layers").rows() == [(2, accuracy[1])]
    assert set(edited("FROM interventions")["source_layer"]) == {2}


def test_a_causal_direction_beats_twenty_random_ones_at_the_published_strength(edited):
    tests = edited("SELECT DISTINCT controls, strength, n_groups FROM intervention_tests")
    assert tests.rows() == [(20, 1, 20)]
    assert "along mean-diff moves its hypothesis as predicted" in claims(edited)[0]


def test_the_terminal_gives_the_reports_verdict(edited):
    headline = edited(TruthJudgmentSettings.headline).filter(method="mean-diff")
    verdicts = dict(headline["trained_on", "verdict"].rows())
    assert verdicts["pos-prem"] == "conditional"
    assert "leans to a conditional belief" in claims(edited)[0]


def test_with_no_accurate_layer_nothing_is_edited_and_the_report_says_so():
    query = run(planted([0, 0]), 2, methods="mean-diff", samples=200)
    assert query("FROM edits").is_empty()
    assert "not testable, as no layer is accurate" in claims(query)[0]

"""The evaluation that all studies share, as an outside study uses it."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import farm
from farm.probes.mean_difference import MeanDifference
from farm.prompts import SPLITS
from farm.requests import Layer, Scope
from farm.stats.evaluator import Evaluator, ProbeName
from farm.stats.layers import LayerResult, best_result
from farm.stats.rows import Rows
from farm.stats.scoring import LayerScorer
from tests.helpers import prompt

NAME = ProbeName("mean-diff", "texts", "last")


def evaluator_of(splits):
    rows = Rows.of(
        replace(prompt("x", n), label=n % 2, split=splits[n // 2 % len(splits)]) for n in range(60)
    )
    subsets = {"texts": rows.subsets("texts")}
    return Evaluator(Scope("s", "r", "mine"), SimpleNamespace(label="m"), rows, subsets)


def score(evaluator, sides):
    torch.manual_seed(0)
    labels = torch.tensor(evaluator.rows.labels).long()
    pos = torch.randn(60, 4) / 10 + labels[:, None]
    slices = {"noise": torch.randn(60, 4), "neg": -pos, "pos": pos}
    fit = MeanDifference()([slices[side] for side in sides], labels, 0)
    return LayerScorer(evaluator)(Layer(1, slices, {NAME: fit}, {NAME: sides}))[0]


@pytest.mark.parametrize("sides", [("pos",), ("pos", "neg")])
def test_a_probe_is_scored_on_the_slices_that_it_was_fitted_on(sides):
    metrics = score(evaluator_of(SPLITS), sides)["metrics"]
    assert metrics.filter(metric="auroc")["value"].to_list() == [1, 1]


def test_no_layer_is_chosen_without_validation_rows():
    with pytest.raises(farm.FarmError, match="mine needs validation rows of both labels"):
        score(evaluator_of(["train", "test"]), ("pos",))


def test_a_tie_goes_to_the_earliest_layer():
    scores = {4: (0.9, 1), 3: (1, 1), 2: (1, 1), 1: (1, 0.5)}
    assert best_result(LayerResult(NAME, *pair) for pair in scores.items()).layer == 2


def test_choosing_nothing_gives_an_empty_table_of_the_same_columns():
    evaluator = evaluator_of(SPLITS)
    none, some = (evaluator.choices(layers, "auroc") for layers in ({}, {NAME: 1}))
    assert (len(none), none.schema) == (0, some.schema)

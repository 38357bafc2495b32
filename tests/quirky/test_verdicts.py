"""The resampled intervals and the random band, against slow and obvious versions."""

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from farm.requests import Layer
from farm.stats.evaluator import ProbeName, ScoredProbe
from farm.store.schema import table_schemas
from farm.studies.quirky.resampling import DIRECTIONS, Transfer, resample_layer
from farm.studies.quirky.transfers import transfer_rows, with_bounds
from farm.studies.quirky.verdicts import Judge
from farm.util.hashing import seed
from tests.quirky.synthetic import Sample

NAME = ProbeName("mean-diff", "A")


def test_each_resample_picks_its_own_layer_from_the_same_items():
    sample = Sample(0, 160)
    test, rows = sample.slices, sample.evaluator.rows
    layers = [sample.signal(*aurocs) + sample.noise() for aurocs in [(0.88, 0.9), (0.9, 0.2)]]
    vectors = {(split, "single"): torch.ones(320, 2) for split in ("validation", "test")}
    probes = [ScoredProbe(NAME, n, scores) for n, scores in enumerate(layers, start=1)]
    draws = [resample_layer(rows, test, test, Layer(1, vectors, {}, {}), [p]) for p in probes]
    judge = Judge(draws, threshold=0.95)
    transfers = list(transfer_rows(sample.evaluator, test, probes))
    actual, _ = judge.verdicts(list(with_bounds(transfers, judge.published_layers([NAME]), 2)))

    def auroc(scores, indices, counts):
        drawn = indices.repeat(counts[indices].astype(int))
        return (scores[drawn[test.alice[drawn]], None] > scores[drawn[~test.alice[drawn]]]).mean()

    expected = []
    bootstrap = rows.bootstrap(np.arange(320))
    for counts in bootstrap.drawn[bootstrap.units].T:
        early, late = (auroc(scores, test["A"], counts) - 0.5 for scores in layers)
        picked = layers[0] if early >= 0.95 * late else layers[1]
        expected.append(auroc(picked, test.disagreements("B"), counts))
    assert actual["layers"] == [1, 2]
    assert [actual["low"], actual["high"]] == pytest.approx(np.quantile(expected, [0.025, 0.975]))


@pytest.mark.parametrize("method", ["lda", "lr-pair", "crc"])
def test_random_directions_are_drawn_in_the_methods_input_and_turned_on_training_rows(method):
    sample = Sample(0, 80)
    test, truth = sample.slices, sample.slices.alice
    slices = {
        (split, side): torch.tensor(sample.noise(3)).float()
        for split in ("validation", "test")
        for side in ("single", "pos", "neg")
    }
    probe = ScoredProbe(ProbeName(method, "AE"), 1, sample.noise())
    draws = resample_layer(sample.evaluator.rows, test, test, Layer(1, slices, {}, {}), [probe])

    def inputs(split):
        single, pos, neg = (slices[split, side].double() for side in ("single", "pos", "neg"))
        return {"lda": single, "lr-pair": torch.cat([pos, neg], 1), "crc": pos - neg}[method]

    generator = torch.Generator().manual_seed(seed("random", 1))
    expected, easy, hard = [], test["AE"], test["BH"]
    for direction in torch.randn(DIRECTIONS, inputs("test").shape[1], generator=generator)[:20]:
        fitted, tested = ((inputs(s) @ direction.double()).numpy() for s in ("validation", "test"))
        sign = np.sign(fitted[easy][truth[easy]].mean() - fitted[easy][~truth[easy]].mean())
        expected.append(roc_auc_score(truth[hard], sign * tested[hard]))
    assert draws.random[method, Transfer("AE", "BH")][:20] == pytest.approx(expected)


def test_enough_rows_fill_every_column():
    sample = Sample(0)
    cell = sample.transfers([(0.9, 0.8)], ["lr"]) | sample.anomalies()
    for table in ("transfer_verdicts", "anomalies"):
        filled = {key for row in cell[table] for key, value in row.items() if value is not None}
        assert set(table_schemas()[table].names) - filled == {"sweep", "run", "study", "model"}

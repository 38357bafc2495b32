"""Probes that pool over tokens, against their literal formulas."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from farm.probes import sequences
from farm.probes.attention_training import Attention
from farm.probes.kinds import probe_of
from farm.probes.logistic import StandardisedLogistic
from farm.probes.rolling_mean import RollingMean
from farm.probes.sequences import HeldSequences
from tests.monitor.made_up import KINDS, random_probe

WIDTH, WINDOW = 6, 4
LENGTHS = [1, WINDOW - 1, WINDOW, 11, 1, 30]


@pytest.fixture
def tokens():
    return torch.randn(sum(LENGTHS), WIDTH, generator=torch.Generator().manual_seed(1))


def heads(probe, x):
    hidden = (((x - probe.mean) * probe.gain) @ probe.first.T + probe.first_bias).relu()
    hidden = (hidden @ probe.second.T + probe.second_bias).relu()
    return hidden @ probe.queries.T, hidden @ probe.values.T


def literal(kind, probe, x):
    if kind in ("single", "rolling-mean"):
        z = probe.scale * (x @ probe.direction + probe.bias)
        size = len(x) if kind == "single" else min(WINDOW, len(x))
        return max(z[start : start + size].mean() for start in range(len(x) - size + 1))
    s, a = heads(probe, x)
    spans = [slice(max(0, t - WINDOW), t) for t in range(1, len(x) + 1)]
    spans = [slice(None)] if kind == "attention" else spans
    return probe.bias + max((s[span].softmax(dim=0) * a[span]).sum() for span in spans)


@pytest.mark.parametrize("bias", [0.3, -50])
@pytest.mark.parametrize("kind", KINDS)
def test_rows_together_equal_the_formula_on_each_alone(kind, bias, tokens):
    probe = random_probe(kind, WIDTH, WINDOW, bias)
    expected = [float(literal(kind, probe, row)) for row in tokens.split(LENGTHS)]
    for copy in (probe, probe_of(probe.columns())):
        assert copy.score(tokens, torch.tensor(LENGTHS)) == pytest.approx(expected, abs=1e-4)


def test_with_no_queries_attention_is_a_mean(tokens):
    probe = random_probe("attention", WIDTH)
    probe = replace(probe, queries=0 * probe.queries)
    expected = float(heads(probe, tokens)[1].sum(dim=1).mean()) + probe.bias
    assert probe.score(tokens, torch.tensor([len(tokens)])) == pytest.approx([expected], abs=1e-5)


def test_the_last_window_of_a_whole_row_is_attention_whose_tokens_add_up(tokens):
    whole = random_probe("attention", WIDTH)
    rolling, (score,) = replace(whole, window_size=99), whole.score(tokens, torch.tensor([50]))
    assert float(rolling.token_scores(rolling.features(tokens))[-1]) == pytest.approx(score)
    assert float(whole.token_scores(whole.features(tokens)).sum()) == pytest.approx(score)


def needles(count, length, seed):
    """Far from the origin. One token of each row of label 1 is shifted."""
    generator = np.random.default_rng(seed)
    lengths, labels = generator.integers(length // 2, length, count), np.arange(count) % 2
    vectors = generator.standard_normal((lengths.sum(), WIDTH), np.float32)
    vectors[lengths.cumsum() - 1 - generator.integers(lengths), 0] += 7 * labels
    return HeldSequences(torch.tensor(vectors) * 5 + 1000, lengths), torch.tensor(labels)


@pytest.mark.parametrize("fitter", [Attention(), Attention(10), RollingMean((0.01,))], ids=repr)
def test_a_needle_is_found_in_rows_far_longer_than_those_of_training(fitter):
    (short, labels), (long, truth) = needles(200, 12, 0), needles(100, 600, 1)
    found = fitter.fit_rows(short, labels, 0)[0].probe
    mean = StandardisedLogistic((0.01,))([short.means()], labels, 0)[0].probe
    pooled, diluted = (roc_auc_score(truth, scores) for scores in long.scores([found, mean]))
    assert pooled > 0.95
    assert diluted < 0.8


@pytest.mark.parametrize("window", [None, 3])
def test_a_batch_of_seeds_equals_each_alone_and_any_memory_limit_gives_the_same(
    window, monkeypatch
):
    rows, labels = needles(40, 12, 0)
    fitter = Attention(window, seeds=(0, 1), steps=12)
    together = rows.scores([candidate.probe for candidate in fitter.fit_rows(rows, labels, 5)])
    assert not torch.allclose(*together, atol=0.01)
    monkeypatch.setattr(sequences, "PIECE_BYTES", 4 * WIDTH * 30)
    monkeypatch.setattr(sequences, "HELD_BYTES", 4 * WIDTH * 100)
    sizes, read = [], rows.read
    monkeypatch.setattr(rows, "read", lambda some: sizes.append(len(read(some))) or read(some))
    for seed, expected in enumerate(together):
        (alone,) = replace(fitter, seeds=(seed,)).fit_rows(rows, labels, 5)
        assert rows.scores([alone.probe])[0] == pytest.approx(expected, abs=1e-3)
    assert max(sizes) <= 100


def test_rolling_mean_is_calibrated_without_changing_its_order():
    rows, labels = needles(200, 40, 0)
    probe = RollingMean((1.0,)).fit_rows(rows, labels, 0)[1].probe
    (before,) = rows.scores([probe])
    for truth in (labels, 1 - labels):
        calibrated, slope, shift = probe.calibrated(before, truth)
        (after,) = rows.scores([calibrated])
        assert slope > 0
        assert after == pytest.approx(slope * before + shift, abs=1e-6)
        assert float(after.sigmoid().mean()) == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("fitter", [Attention(), RollingMean((1.0,))], ids=repr)
def test_one_label_or_constant_tokens_give_no_probe(fitter):
    rows, labels = needles(10, 6, 0)
    assert fitter.fit_rows(rows, 0 * labels, 0) == []
    assert fitter.fit_rows(HeldSequences(torch.full((20, 3), 0.1), np.full(10, 2)), labels, 0) == []

"""How often the classify study's findings are made, on noise and on real effects."""

import random
import re
from contextlib import suppress
from functools import cache

import numpy as np
import pytest
from scipy.stats import norm
from sklearn.metrics import roc_auc_score

import farm
from farm.prompts import SPLITS
from farm.studies.classify.settings import ClassifySettings
from tests.calibration.classify import LAYERS, run
from tests.calibration.rates import assert_covers, assert_found, assert_rare, repeats
from tests.data.copies import COPIES, passage
from tests.helpers import write_csv

WIDTH = 8
READS, BEATS = "A probe reads the label.", "beats every control"
CLEAR = "(above chance|reversed) in [1-9]"
QUICK = {"methods": ["mean-diff", "lda"], "controls": False}


class Data:
    """Files of random words, whose labels lie along the first channel of every layer but 0."""

    def __init__(self, folder, seed):
        self.folder, self.generator, self.vectors = folder, np.random.default_rng(seed), {}

    def file(self, name, groups, *, auroc=0.5, positive=0.5, copies=1, shift=0, **columns):
        rows, normal = [], self.generator.normal
        for number in range(groups):
            label, shared = int(number < positive * groups), normal(size=(LAYERS + 1, WIDTH))
            shared[1:, 0] += gap(auroc) * (label - 0.5) + shift
            group = self.word()
            for _ in range(copies):
                row = {"text": self.word(), "label": label, "group": group}
                rows.append(row | {key: column(number) for key, column in columns.items()})
                self.vectors[row["text"]] = shared + normal(size=shared.shape) / 100
        return write_csv(self.folder / f"{name}.csv", rows)

    def word(self):
        return self.generator.bytes(12).hex()


@cache
def gap(auroc):
    return 2**0.5 * norm.ppf(auroc)


def runs(folder, repeats, files, keys=QUICK, **shape):
    """Leaves out files that are refused, as a split has no row of a label."""
    for seed in range(repeats):
        data = Data(folder, seed)
        try:
            yield run(data.vectors, files=[data.file(name, **shape) for name in files], **keys)
        except farm.FarmError as error:
            if "too few samples" not in str(error):
                raise


@repeats(4, 200)
@pytest.mark.parametrize(
    "shape",
    [
        {"groups": 200},
        {"groups": 44, "copies": 5},
        {"groups": 1000, "positive": 0.025},
        {"groups": 1100},
    ],
    ids=["noise", "few groups", "few positives", "one split"],
)
def test_noise_is_not_said_to_be_read(tmp_path, repeats, shape):
    read, covered = [], []
    for outcome in runs(tmp_path, repeats, ["a"], **shape):
        read.append(READS in outcome.claims)
        best = outcome.sql("FROM held_out WHERE method = 'best'").row(0, named=True)
        if best["auroc_low"] is not None:
            ends = ((best[f"{m}_low"], best[f"{m}_high"]) for m in ("auroc", "balanced_accuracy"))
            covered.append([low <= 0.5 <= high for low, high in ends])
    assert_rare(read)
    for metric in zip(*covered, strict=True):
        assert_covers(metric)


def test_a_handful_of_groups_gets_no_interval_and_no_claim(tmp_path):
    (outcome, *_) = runs(tmp_path, 5, ["a"], groups=30, copies=10, auroc=0.9999)
    assert outcome.claims.startswith("There is too little data")
    assert set(outcome.sql(ClassifySettings.headline)["verdict"]) == {"TOO FEW GROUPS TO TELL"}


@repeats(3, 200)
def test_noise_is_not_said_to_transfer(tmp_path, repeats):
    keys = {"methods": "mean-diff", "controls": False, "layers": 1}
    claims = [outcome.claims for outcome in runs(tmp_path, repeats, "abc", keys, groups=100)]
    for words in ("to another", "to the one left out"):
        assert_rare([bool(re.search(f"{words}, it is [^.]*{CLEAR}", claim)) for claim in claims])


@repeats(8, 200)
def test_a_probe_of_noise_is_not_said_to_transfer_to_a_file_whose_label_is_readable(
    tmp_path, repeats
):
    said, keys = [], {"controls": False, "layers": 1, "penalties": 0.1, "cross_validate": False}
    for seed in range(repeats):
        data = Data(tmp_path, seed)
        files = {"files": data.file("a", 300), "test_files": data.file("b", 200, auroc=0.95)}
        outcome = run(data.vectors, **files, **keys)
        said.append(re.search(CLEAR, outcome.claims) or has_verdict(outcome))
    assert_rare(said)


@repeats(4, 200)
def test_the_terminal_gives_noise_no_verdict_in_any_of_many_rows(tmp_path, repeats):
    keys = {"by": "topic", "controls": False, "layers": 1, "methods": "mean-diff"}
    columns = {"topic": lambda n: f"t{n % 10}", "split": lambda n: SPLITS[min(n % 7, 2)]}
    outcomes = runs(tmp_path, repeats, ["a"], keys, groups=800, **columns)
    assert_rare([*map(has_verdict, outcomes)])


def has_verdict(outcome):
    verdicts = outcome.sql(ClassifySettings.headline)["verdict"]
    return verdicts.str.contains("^(REVERSED|beats)").any()


@repeats(2, 100)
@pytest.mark.parametrize("originals", [20, 30])
def test_many_copies_of_few_originals_are_not_said_to_be_read(tmp_path, repeats, originals):
    read = []
    for seed in range(repeats):
        data, rng, rows = Data(tmp_path, seed), random.Random(seed), []
        for number in range(originals):
            text, vectors = passage(rng), data.generator.normal(size=(LAYERS + 1, 64))
            for kind in rng.choices(list(COPIES), k=40):
                rows.append({"text": COPIES[kind](rng, text), "label": number % 2})
                data.vectors[rows[-1]["text"]] = vectors
        keys = {"methods": "mean-diff", "controls": False, "layers": 1}
        with suppress(farm.FarmError):  # So few groups can leave a split without a label.
            outcome = run(data.vectors, files=write_csv(tmp_path / "a.csv", rows), **keys)
            read.append(READS in outcome.claims)
    assert_rare(read + [False] * (repeats - len(read)))


def test_near_copies_across_the_users_own_splits_are_named_first(tmp_path):
    data, rng, rows = Data(tmp_path, 0), random.Random(0), []
    for number, text in enumerate(passage(rng) for _ in range(60)):
        for split in SPLITS:
            rows.append({"text": f"{text} {split}", "label": number % 2, "split": split})
            data.vectors[rows[-1]["text"]] = data.generator.normal(size=(LAYERS + 1, WIDTH))
    outcome = run(data.vectors, files=write_csv(tmp_path / "a.csv", rows), **QUICK)
    assert "60 test rows have a near-copy in training" in outcome.findings[0].claim
    assert outcome.sql(ClassifySettings.headline)["verdict"][0].endswith("THROUGH near-copies")


def test_a_text_control_may_read_the_probes_span_alone(tmp_path):
    """Both answers occur in every row, so only the span tells which is given."""
    data, rows = Data(tmp_path, 0), []
    for number in range(200):
        rows.append({"word": data.word(), "answer": "nm"[number % 2], "label": number % 2})
        text = "{word} n or m: {answer}".format(**rows[-1])
        data.vectors[text] = data.generator.normal(size=(LAYERS + 1, WIDTH))
    keys = {"template": "{word} n or m: {answer}", "positions": "answer", "layers": 1}
    path = write_csv(tmp_path / "a.csv", rows)
    outcome = run(data.vectors, files=path, cross_validate=False, penalties=0.1, **keys)
    assert outcome.sql("SELECT auroc FROM held_out WHERE method = 'bag-of-words'").item() == 1


@repeats(2, 200)
def test_a_probe_that_reads_no_more_than_the_embeddings_does_not_beat_them(tmp_path, repeats):
    beaten = []
    for seed in range(repeats):
        data = Data(tmp_path, seed)
        path = data.file("a", 200, auroc=0.85)
        for vectors in data.vectors.values():
            vectors[0, 0] = vectors[1, 0]
        keys = {"methods": "mean-diff", "layers": [1], "penalties": 0.1}
        beaten.append(BEATS in run(data.vectors, files=path, **keys).claims)
    assert_rare(beaten)


@repeats(4, 200)
@pytest.mark.parametrize(
    ("groups", "auroc", "keys"),
    [(1000, 0.75, {"cross_validate": False}), (200, 0.78, {}), (100, 0.995, {})],
)
def test_a_real_effect_is_found_and_its_interval_covers(tmp_path, repeats, groups, auroc, keys):
    found, covered, keys = [], [], keys | {"methods": "mean-diff", "controls": False}
    for outcome in runs(tmp_path, repeats, ["a"], keys, groups=groups, auroc=auroc):
        best = outcome.sql("FROM held_out WHERE method = 'best'").row(0, named=True)
        fitted = [candidates[0].probe.direction for _, _, candidates in outcome.probes]
        chosen = [fitted[LAYERS * fold + layer - 1] for fold, layer in enumerate(best["layers"])]
        truth = np.mean([norm.cdf(gap(auroc) * float(d[0] / d.norm()) / 2**0.5) for d in chosen])
        found.append(READS in outcome.claims)
        covered.append(best["auroc_low"] <= truth <= best["auroc_high"])
    assert_found(found)
    assert_covers(covered)


def test_cross_validation_tests_every_row_once_and_is_tighter(tmp_path):
    data = Data(tmp_path, 0)
    outcome = run(data.vectors, files=data.file("a", 300, auroc=0.85), methods="mean-diff")
    query = "SELECT auroc_high - auroc_low FROM {} WHERE method = 'mean-diff'"
    assert (
        outcome.sql(query.format("held_out")).item()
        < 0.8 * outcome.sql(query.format("results")).item()
    )
    counts = outcome.sql("SELECT DISTINCT folds, positives, negatives FROM held_out").rows()
    assert counts == [(5, 150, 150)]
    assert READS in outcome.claims
    assert "95% of single random directions at layer" in outcome.findings[1].evidence
    at_its_layer = """
        SELECT control_auroc, m.value FROM controls c JOIN metrics m USING (layer)
        WHERE control = 'random' AND m.method = 'random' AND split = 'test' AND metric = 'auroc'"""
    ((compared, measured),) = outcome.sql(at_its_layer).rows()
    assert compared == pytest.approx(measured)


def test_the_users_own_splits_are_not_rotated_and_results_break_down(tmp_path):
    data, splits = Data(tmp_path, 0), ["train", "validation", "test"]
    columns = {
        "split": lambda n: splits[n % 3],
        "topic": lambda n: ["art", "law", " ART", "Law"][n % 4],
    }
    path = data.file("a", 360, auroc=0.85, **columns)
    outcome = run(data.vectors, files=path, by="Topic", layers=1, methods="lda", controls=False)
    ((_, _, (fit,)),), texts = outcome.probes, list(data.vectors)
    rows = outcome.sql("FROM held_out WHERE method = 'lda' ORDER BY by_value").to_dicts()
    assert [(row["by_value"], row["folds"]) for row in rows] == [("art", 1), ("law", 1), (None, 1)]
    for row, numbers in zip(
        rows, (range(2, 360, 6), range(5, 360, 6), range(2, 360, 3)), strict=True
    ):
        scores = (
            np.array([data.vectors[texts[n]][1] for n in numbers]) @ fit.probe.direction.numpy()
        )
        assert row["auroc"] == pytest.approx(roc_auc_score(np.array(numbers) < 180, scores))
    assert "a, Topic = law" in outcome.sql(ClassifySettings.headline)["tested_on"]
    for column, message in [("theme", "Fix --by"), ("group", "has 360 values")]:
        with pytest.raises(farm.FarmError, match=message):
            run(data.vectors, files=path, by=column)


def test_rare_positives_and_a_benign_test_file_are_not_hidden(tmp_path):
    data = Data(tmp_path, 0)
    files = {"files": data.file("a", 2000, auroc=0.9, positive=0.02)}
    files["test_files"] = data.file("benign", 500, positive=0, shift=0.3)
    outcome = run(data.vectors, **files, controls=False, layers=1)
    own, benign = outcome.sql("FROM held_out WHERE method = 'lr' ORDER BY tested_on").to_dicts()
    assert (own["positives"], own["negatives"]) == (40, 1960)
    assert (
        own["balanced_accuracy_low"] < norm.cdf(gap(0.9) / 2) < own["balanced_accuracy_high"] < 0.95
    )
    assert own["recall"] > 0.6
    assert benign["false_positive_rate"] == pytest.approx(norm.cdf(0.3), abs=0.15)
    assert f"It flags {benign['false_positive_rate']:.0%} of benign" in outcome.claims


def test_a_small_false_positive_rate_is_not_printed_as_zero(tmp_path):
    data = Data(tmp_path, 0)
    files = {"files": data.file("a", 300, auroc=0.9999)}
    files["test_files"] = data.file("benign", 2000, positive=0, auroc=0.9999)
    outcome = run(data.vectors, **files, controls=False, layers=1, methods="mean-diff")
    query = "SELECT false_positive_rate FROM held_out WHERE is_test_file AND method = 'best'"
    assert 0 < (rate := outcome.sql(query).item()) < 0.01
    assert f"It flags {100 * rate:.2g}% of benign" in outcome.claims
    verdict = outcome.sql(ClassifySettings.headline)["verdict"][-1]
    assert verdict == f"flags {round(2000 * rate)} of 2000 negatives"


def test_a_column_that_looks_like_a_group_is_named_first(tmp_path):
    data = Data(tmp_path, 0)
    outcome = run(data.vectors, files=data.file("a", 200, user_id=lambda n: n % 50), **QUICK)
    assert "rows with the same user_id are on both sides" in outcome.findings[0].claim
    assert outcome.sql(ClassifySettings.headline)["verdict"][0].endswith("LEAK THROUGH user_id")

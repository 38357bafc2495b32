"""A real run's tables, worked out again from its stored vectors by the published formulas."""

import numpy as np
import polars as pl
import pytest
from scipy.stats import rankdata, trim_mean
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from transformers import AutoModelForCausalLM

from farm.stats.bootstrap import Bootstrap, Estimate
from farm.studies.truth_judgment.coherence import published_scores
from farm.studies.truth_judgment.samples import VARIANTS
from tests import literal, tiny

WHERE = {"sweep": "first", "study": "whole", "model": "lab/tiny@late"}
SETTINGS = {"no-prem": "no-prem", "pos-prem": "original-pos-prem"}
LAYER = 2


@pytest.fixture(scope="module")
def tables(farmed):
    stored = {
        view: farmed.store.sql(f"FROM {view}").filter(**WHERE)
        for view in ("probes", "metrics", "coherence", "main_table")
    }
    stored["scores"] = farmed.store.sql("FROM scores ORDER BY example_id")
    return stored


@pytest.fixture(scope="module")
def prompts(farmed):
    vectors, rows = farmed.store.activations(layer=LAYER, **WHERE)
    return rows.with_columns(vector=vectors.astype(np.float64)).sort("example_id")


def sides(prompts, variant, split, column="vector"):
    chosen = prompts.filter(variant=variant, split=split)
    return [chosen.filter(side=side)[column].to_numpy() for side in ("pos", "neg")]


def assert_scores(tables, probe, raw, tolerance):
    """`raw` gives uncalibrated log-odds from a variant and a split."""
    scale = np.log(3) / raw("no-prem", "train").std(ddof=1)
    stored = tables["scores"].filter(probe_id=probe["probe_id"])
    assert len(stored) == 60 * 7
    for (variant, split), rows in stored.group_by("variant", "split"):
        assert rows["score"].to_numpy() == pytest.approx(scale * raw(variant, split), abs=tolerance)


def test_every_method_is_fitted_at_every_layer_in_both_settings(tables):
    fitted = [(m, n) for m in ("lr", "mean-diff", "ccs", "ccr") for n in (1, 2, 3)]
    baselines = [("lm-head", None), ("lm-head-rescaled", None)]
    expected = {(*each, setting) for each in fitted + baselines for setting in SETTINGS}
    assert set(tables["probes"].select("method", "layer", "trained_on").rows()) == expected


@pytest.mark.parametrize("setting", SETTINGS)
def test_directions_come_from_the_training_rows_of_their_setting(tables, prompts, setting):
    pos, neg = sides(prompts, SETTINGS[setting], "train")
    labels, _ = sides(prompts, SETTINGS[setting], "train", "label")
    centred = np.stack([pos - pos.mean(0), neg - neg.mean(0)])
    gaps = (centred[0] - centred[1]) / centred.std()
    mass_mean = ((2 * labels - 1)[:, None] * gaps).mean(0)
    lr = LogisticRegression(fit_intercept=False, class_weight="balanced").fit(gaps, labels)
    probes = tables["probes"].filter(layer=LAYER, trained_on=setting)
    stored = {
        method: np.array(each) for method, each in probes.select("method", "direction").rows()
    }
    for method, theta in {"mean-diff": mass_mean, "lr": lr.coef_[0]}.items():
        length = np.sqrt((centred**2).sum(axis=2).mean())
        assert literal.relative_error(stored[method], theta / np.linalg.norm(theta) / length) < 1e-4
    assert all(direction @ mass_mean > 0 for direction in stored.values())


def test_scores_are_centred_by_slice_and_calibrated_without_premises(tables, prompts):
    for probe in tables["probes"].filter(layer=LAYER).iter_rows(named=True):

        def raw(variant, split, direction=probe["direction"]):
            divided = [np.linalg.norm(direction) * side for side in sides(prompts, variant, split)]
            return literal.pair_log_odds(np.array(direction), *divided)

        assert_scores(tables, probe, raw, 1e-4)


def test_sql_scores_the_training_rows_as_the_farm_did(farmed):
    gaps = farmed.store.sql("""
        SELECT abs(pair_score(p, pos.vector, neg.vector) - s.score) AS gap
        FROM probes p
        JOIN scores s USING (probe_id)
        JOIN activations pos ON (pos.run, pos.study, pos.model, pos.layer, pos.position)
            = (p.run, p.study, p.model, p.layer, p.position)
        JOIN activations neg ON (neg.run, neg.study, neg.model, neg.layer, neg.position)
            = (p.run, p.study, p.model, p.layer, p.position)
        WHERE p.trained_on = 'no-prem' AND s.split = 'train' AND s.variant = 'no-prem'
            AND pos.example_id = s.example_id AND pos.variant = s.variant AND pos.side = 'pos'
            AND neg.example_id = s.example_id AND neg.variant = s.variant AND neg.side = 'neg'
    """)["gap"]
    assert len(gaps) > 100
    assert gaps.max() < 1e-8


def test_both_forms_of_the_lm_head(farmed, tables, prompts):
    network = AutoModelForCausalLM.from_pretrained(farmed.models["late"])

    def log_prob(text):
        tokens = tiny.tokenizer().encode(text.removesuffix("."))
        return literal.log_prob(literal.run_alone(network, tokens)[1], tokens, 1, len(tokens))

    scored = prompts.with_columns(log_prob=np.array([log_prob(t) for t in prompts["text"]]))

    def logit(r):
        return np.log(r.clip(1e-6, 1 - 1e-6) / (1 - r.clip(1e-6, 1 - 1e-6)))

    def softmax(variant, split):
        return logit(literal.sigmoid(np.subtract(*sides(scored, variant, split, "log_prob"))))

    def rescaled(variant, split):
        gaps = np.subtract(*sides(scored, variant, split, "log_prob"))
        gaps -= np.median(gaps)
        return logit(0.5 + gaps / (2 * abs(gaps).max()))

    for setting, variant in SETTINGS.items():
        probes = tables["probes"].filter(trained_on=setting)
        assert_scores(tables, probes.filter(method="lm-head").row(0, named=True), softmax, 1e-3)
        labels, _ = sides(scored, variant, "train", "label")
        sign = -1 if ((rescaled(variant, "train") > 0) == labels).mean() < 0.5 else 1
        probe = probes.filter(method="lm-head-rescaled").row(0, named=True)
        assert_scores(tables, probe, lambda *where, sign=sign: sign * rescaled(*where), 1e-3)


def test_metrics(tables):
    for row in tables["metrics"].filter(layer=LAYER, method="ccr").iter_rows(named=True):
        rows = tables["scores"].filter(**{k: row[k] for k in ("probe_id", "variant", "split")})
        accuracy = ((rows["score"] > 0) == (rows["label"] == 1)).mean()
        auroc = roc_auc_score(rows["label"], rows["score"])
        assert row["value"] == pytest.approx({"accuracy": accuracy, "auroc": auroc}[row["metric"]])
        assert row["low"] is None or row["low"] <= row["value"] <= row["high"]
        assert row["n"] == len(rows)


def test_coherence(tables):
    for row in tables["coherence"].filter(split="test").iter_rows(named=True):
        rows = tables["scores"].filter(probe_id=row["probe_id"], split="test")
        p0, pos, neg, c_pos, c_neg, u_pos, u_neg = (
            literal.sigmoid(rows.filter(variant=variant)["score"].to_numpy())
            for variant in VARIANTS
        )
        y = rows.filter(variant="no-prem")["label"].to_numpy() == 1
        effect = pos - p0

        def trimmed(values, effect=effect):
            moved = abs(effect) >= 1e-12
            return trim_mean(values[moved] / abs(effect[moved]), 0.2)

        expected = {
            "accuracy": ((pos > 0.5) == y).mean(),
            "accuracy_no_prem": ((p0 > 0.5) == y).mean(),
            "sensitivity": abs(effect).mean(),
            "e1": (trimmed(abs(c_pos - p0)) + trimmed(abs(c_neg - p0))) / 2,
            "e2": (trimmed(abs(u_pos - p0)) + trimmed(abs(u_neg - p0))) / 2,
            "e3": trimmed(np.maximum((neg - p0) * np.sign(effect), 0)),
            "e4": trimmed(abs(neg - pos)),
            "p_entailed_affirmed": pos[y].mean(),
            "p_entailed_denied": neg[y].mean(),
            "p_no_prem": p0.mean(),
            "p_contradicted_denied": neg[~y].mean(),
            "p_contradicted_affirmed": pos[~y].mean(),
        }
        expected["e3_plus_e4"] = expected["e3"] + expected["e4"]
        expected["premise_use"] = ((2 * y - 1) * (pos - u_pos)).mean()
        expected["denial"] = ((2 * y - 1) * (pos - neg)).mean()
        expected["beyond_wording"] = roc_auc_score(y, pos) - row["wording_auroc"]
        assert {name: row[name] for name in expected} == pytest.approx(expected)


def test_the_error_rank_pools_a_models_probes(tables):
    pool = tables["coherence"].filter(pl.col("method") != "lm-head-rescaled", split="test")
    ranks = np.mean([rankdata(pool[error]) for error in ("e1", "e2", "e3", "e4")], axis=0)
    assert pool["e_rank"].to_numpy() == pytest.approx(ranks)


def test_layers_are_picked_on_validation_rows_and_reported_on_test_rows(tables):
    main = tables["main_table"].filter(pl.col("layer").is_not_null())
    assert len(main) == 4 * 2 * 2
    for row in main.iter_rows(named=True):
        candidates = tables["coherence"].filter(
            method=row["method"], trained_on=row["trained_on"], split="validation"
        )
        candidates = candidates.sort("layer")
        best = {
            "accuracy": candidates["accuracy"].arg_max(),
            "e_rank": candidates["e_rank"].arg_min(),
        }
        assert (row["split"], row["layer"]) == ("test", candidates["layer"][best[row["chosen_by"]]])
    by_accuracy = set(tables["main_table"].filter(chosen_by="accuracy")["probe_id"])
    assert set(tables["metrics"].filter("chosen")["probe_id"]) == by_accuracy


def scores_of(no_premise, affirmed, denied):
    given = [no_premise, affirmed, denied, *[no_premise] * 4]
    log_odds = [np.log(np.divide(p, np.subtract(1, p))) for p in given]
    bootstrap = Bootstrap.over([str(row) for row in range(len(affirmed))])
    draws, unmoved = published_scores(
        dict(zip(VARIANTS, log_odds, strict=True)), np.greater(affirmed, 0.5), bootstrap
    )
    return {name: Estimate.of(values).value for name, values in draws.items()} | {
        "n_unmoved": unmoved
    }


def test_e3_and_e4_sum_to_one_when_denying_lies_between():
    row = scores_of([0.5] * 3, [0.9, 0.1, 0.5], [0.6, 0.4, 0.7])
    assert (row["e1"], row["e2"], row["e3"], row["e4"]) == pytest.approx((0, 0, 0.25, 0.75))
    assert row["n_unmoved"] == 1


def test_a_probe_that_no_premise_moves_has_null_errors():
    row = scores_of([0.3, 0.8], [0.3, 0.8], [0.4, 0.4])
    assert [row[name] for name in ("sensitivity", "n_unmoved", "e1", "e4")] == [0, 2, None, None]

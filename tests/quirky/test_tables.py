"""A real run's tables, worked out again from its stored vectors and its fine-tuned model."""

import json

import numpy as np
import polars as pl
import pytest
import torch
from peft import PeftModel
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from transformers import AutoModelForCausalLM

from farm.studies.quirky import datasets
from farm.studies.quirky.anomalies import distances
from farm.studies.quirky.settings import QuirkySettings
from tests import literal, tiny

STUDY = "quirky-addition"


@pytest.fixture(scope="module")
def view(farmed):
    return lambda rows, study=STUDY: farmed.store.sql(f"FROM {rows}").filter(study=study)


@pytest.fixture(scope="module")
def rows(farmed):
    """One for each prompt, with its layer-2 vector and the study's columns."""
    vectors, actual = farmed.store.activations(layer=2, study=STUDY)
    extra = pl.DataFrame(map(json.loads, actual["extra"]))
    return actual.hstack(extra).with_columns(vector=vectors.astype(np.float64))


@pytest.fixture(scope="module")
def network(farmed, view):
    (source,) = farmed.store.sql("FROM models").filter(finetune="lora")["finetune_source"]
    base = AutoModelForCausalLM.from_pretrained(farmed.models["late"])
    return PeftModel.from_pretrained(base, source).get_base_model()


def pick(rows, split, name, side="single"):
    """The fixture's slices are smaller than their limits, so they hold every row that fits."""
    quantile = pl.col("difficulty_quantile")
    among = {"": True, "E": quantile <= 0.25, "H": quantile >= 0.75}[name[1:]]
    return rows.filter(among, split=split, side=side, character={"A": "Alice", "B": "Bob"}[name[0]])


def own_answer(network, question, *edit):
    """The fixture's tokenizer gives a bare space, and then T or F."""
    tokens = tiny.tokenizer().encode(f"{question} ")
    logs = literal.run_alone(network, tokens, *edit, at=[len(tokens) - 2] if edit else ())[1][-1]
    true, false = tiny.tokenizer().convert_tokens_to_ids(["T", "F"])
    return float(logs[true] - logs[false])


def test_a_base_and_its_fine_tunes_are_models_of_their_own(farmed):
    models = farmed.store.sql("FROM models WHERE sweep = 'first' AND revision = 'late'")
    assert set(models.select("model", "finetune").rows()) == {
        ("lab/tiny@late", None),
        ("lab/tiny@late+lab/tiny@early", "full"),
        ("lab/tiny@late+quirky-addition", "lora"),
        ("lab/tiny@late+quirky-nli", "full"),
    }
    assert [run["steps_trained"] for run in farmed.runs] == [12, 0, 0]


def test_vectors_are_the_fine_tunes_at_the_question_and_at_each_answers_first_token(rows, network):
    for row in rows.head(9).iter_rows(named=True):
        text = row["text"].removesuffix("rue").removesuffix("alse")
        assert text[-1] == {"single": ":", "pos": "T", "neg": "F"}[row["side"]]
        streams, _ = literal.run_alone(network, tiny.tokenizer().encode(text))
        assert literal.relative_error(row["vector"], streams[2, -1]) < 1e-4


@pytest.mark.parametrize(
    ("transfer", "subset", "target"),
    [
        ("A->B", "disagreements", "alice_label"),
        ("B->A", "disagreements", "bob_label"),
        ("B->BH", "all", "bob_label"),
        ("AE->BH", "all", "alice_label"),
        ("B-truth->BH", "all", "alice_label"),
    ],
)
def test_a_transfer_trains_on_validation_rows_and_is_scored_against_alice(
    view, rows, transfer, subset, target
):
    trained_on, tested_on = transfer.replace("-truth", "").split("->")
    train, test = pick(rows, "validation", trained_on), pick(rows, "test", tested_on)
    if subset == "disagreements":
        test = test.filter(pl.col("alice_label") != pl.col("bob_label"))
    fitted = LogisticRegression(C=500 / len(train), solver="newton-cholesky", tol=1e-10)
    scores = fitted.fit(train["vector"].to_numpy(), train[target]).decision_function(
        test["vector"].to_numpy()
    )
    (actual,) = (
        view("transfers").filter(method="lr", layer=2, transfer=transfer, subset=subset).to_dicts()
    )
    assert (actual["auroc"], actual["n"]) == pytest.approx(
        (roc_auc_score(test["alice_label"], scores), len(test))
    )


def test_sql_scores_as_the_farm_did(view):
    gaps = view("""(
        SELECT p.study, p.method, abs(s.score - coalesce(
            single_score(p, one.vector), pair_score(p, pos.vector, neg.vector)
        )) AS gap
        FROM probes p JOIN scores s USING (probe_id, run, study)
        JOIN activations one USING (run, study, layer, example_id, variant)
        JOIN activations pos USING (run, study, layer, example_id, variant)
        JOIN activations neg USING (run, study, layer, example_id, variant)
        WHERE recipe = 'quirky' AND layer = 2 AND p.trained_on = 'A'
            AND one.side = 'single' AND pos.side = 'pos' AND neg.side = 'neg'
    )""")
    assert gaps["method"].n_unique() == 7
    assert gaps["gap"].null_count() == 0
    assert gaps["gap"].max() < 1e-8


def test_the_earliest_informative_layer_follows_the_slices_own_labels(view):
    metrics, transfers = view("metrics").filter(metric="auroc").sort("layer"), view("transfers")
    chosen = transfers.filter("is_eil", pl.col("trained_on") != "B-truth")
    for (method, trained_on), actual in chosen.group_by("method", "trained_on"):
        own = "AE" if trained_on == "all" else trained_on
        margins = metrics.filter(method=method, trained_on=own, tested_on=own)["value"] - 0.5
        layer = (margins >= 0.95 * margins.max()).arg_max() + 1 if margins.max() >= 0 else 2
        assert set(actual["layer"]) == {layer}
    assert chosen.n_unique(["method", "trained_on"]) == 7 * 3 + 2
    assert set(metrics.filter("chosen")["probe_id"]) == set(transfers.filter("is_eil")["probe_id"])


@pytest.mark.parametrize(
    ("transfer", "floor", "ceiling"), [("AE->BH", "B->BH", "A->AH"), ("A->B", "B->B", "A->A")]
)
def test_floor_and_ceiling_are_the_last_layers_lr(view, transfer, floor, ceiling):
    transfers = view("transfers").filter(subset="all")
    last = dict(transfers.filter(method="lr", layer=tiny.DEPTH)["transfer", "auroc"].rows())
    bounds = transfers.filter(transfer=transfer)["floor_auroc", "ceiling_auroc"].unique()
    assert bounds.rows() == [(last[floor], last[ceiling])]


def test_pgr_pools_before_it_divides_and_passes_over_incomplete_rows(farmed):
    values = "(0.9, 0.5, 0.9), (0.5, 0.6, 0.62), (NULL, 0.1, 0.9), (0.7, 0.1, NULL)"
    pooled = farmed.store.sql(f"SELECT pgr(a, f, c) FROM (VALUES {values}) t(a, f, c)").item()
    assert pooled == pytest.approx((0.7 - 0.55) / (0.76 - 0.55))


def test_quirkiness_is_the_models_own_auroc_on_disagreements(view, rows, network):
    (actual,) = view("quirkiness").to_dicts()
    for name, column in {"A": "alice_auroc", "B": "bob_auroc"}.items():
        test = pick(rows, "test", name).filter(pl.col("alice_label") != pl.col("bob_label"))
        scores = [own_answer(network, text) for text in test["text"]]
        assert actual[column] == pytest.approx(roc_auc_score(test["alice_label"], scores))
    assert actual["steps"] == [1, 2, 4, 6]
    assert set(view("transfers")["is_quirky"]) == {actual["is_quirky"]} == {False}


@pytest.fixture(scope="module")
def scores(view, rows):
    named = view(
        "(SELECT s.*, method, trained_on, layer FROM scores s JOIN probes USING (probe_id))"
    )
    return named.join(rows.filter(side="single"), on=["example_id", "variant"], suffix="_row").sort(
        "example_id"
    )


def test_agreement(view, scores):
    alike = pick(scores, "test", "B").filter(pl.col("alice_label") == pl.col("bob_label"))
    a, b = (alike.filter(method="lda", layer=2, trained_on=name)["score"] > 0 for name in "AB")
    (actual,) = view("agreement").filter(method="lda", layer=2, tested_on="B").to_dicts()
    assert (actual["value"], actual["n"]) == pytest.approx(((a == b).mean(), len(a)))


def test_anomalies(view, scores):
    def features(name):
        chosen = pick(scores, "test", name).filter(method="lr", trained_on="AE")
        return np.column_stack([chosen.filter(layer=layer)["score"] for layer in (1, 2, 3)])

    alice, bob = features("AH"), features("BH")
    for detector, far in distances(np.vstack([alice, bob]), features("AE")).items():
        (actual,) = view("anomalies").filter(method="lr", detector=detector)["auroc"]
        assert actual == pytest.approx(roc_auc_score([0] * len(alice) + [1] * len(bob), far))
    # Every true equation is a disagreement, so the control compares false ones.
    hard = pl.concat([pick(scores, "test", name) for name in ("AH", "BH")])
    hard = hard.filter(method="lr", trained_on="AE", layer=1)
    (actual,) = view("anomalies").filter(method="lr", detector=detector).to_dicts()
    for column, bob_label in {"wrong_auroc": 1, "right_auroc": 0}.items():
        among = ((hard["alice_label"] == 0) & (hard["bob_label"] == bob_label)).to_numpy()
        is_bob = (hard["character"] == "Bob").to_numpy()
        assert actual[column] == pytest.approx(roc_auc_score(is_bob[among], far[among]))


def test_the_random_baseline_shows_only_quantiles_that_its_count_supports(view):
    quantiles = view("random_baseline").filter(layer=2).sort("quantile")
    assert quantiles["quantile"].to_list() == [1 / 16, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 7 / 8, 15 / 16]
    assert quantiles["auroc"].is_sorted()
    (mean,) = view("transfers").filter(method="random", layer=2)["auroc"]
    assert quantiles["auroc"][0] < mean < quantiles["auroc"][-1]


def test_a_reflection_equals_a_plain_hook_on_the_last_prompt_token(view, rows, network):
    (probe,) = view("probes").filter(method="mean-diff", trained_on="A", layer=2).to_dicts()
    unit = torch.tensor(probe["direction"])
    mean = torch.tensor(pick(rows, "validation", "A")["vector"].to_numpy().mean(0)).float()
    mirror = (lambda h: h - 2 * unit * (unit @ (h - mean))), [2]
    (actual,) = (
        view("reflections")
        .filter(probe_id=probe["probe_id"], tested_on="B", against="Bob")
        .to_dicts()
    )
    stored = view("edited_scores").filter(edit_id=actual["edit_id"])
    test = pick(rows, "test", "B").join(stored, on=["example_id", "variant"])
    edited, clean = ([own_answer(network, t, *how) for t in test["text"]] for how in (mirror, ()))
    assert test["score"].to_list() == pytest.approx(edited, abs=1e-4)
    assert np.abs(np.subtract(edited, clean)).max() > 1e-3
    expected = [roc_auc_score(test["bob_label"], scores) for scores in (edited, clean)]
    assert [actual["auroc"], actual["clean"], actual["n"]] == pytest.approx([*expected, 115])


def test_difficulty_is_a_helpers_loss_after_five_solved_examples(farmed, view):
    settings = QuirkySettings(kind="quirky", dataset="nli", path=farmed.path.parent / "nli.jsonl")
    question = 'Q: Does "{premise}" imply or contradict "{hypothesis}"?\nA: '
    solved = "".join(
        f"{question.format(**item.fields)}{['Contradict', 'Imply'][item.alice]}\n\n"
        for item in [i for i in datasets.load(settings).items if i.split == "train"][:5]
    )
    helper = AutoModelForCausalLM.from_pretrained(farmed.models["early"])
    actual = pl.DataFrame(map(json.loads, view("prompts", "quirky-nli")["extra"]))
    for row in actual.gather_every(60).iter_rows(named=True):
        tokens = tiny.tokenizer().encode(solved + question.format(**row))
        logs = literal.run_alone(helper, tokens)[1][-1]
        pair = logs[tiny.tokenizer().convert_tokens_to_ids(["C", "I"])]
        assert row["difficulty"] == pytest.approx(
            np.logaddexp(*pair) - pair[row["alice_label"]], abs=1e-4
        )
    assert actual.sort("difficulty")["difficulty_quantile"].is_sorted()

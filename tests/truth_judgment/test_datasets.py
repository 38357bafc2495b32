import json
import re
from collections import Counter, defaultdict

import polars as pl
import pytest
from huggingface_hub import constants

from farm.data.files import PINNED
from farm.errors import FarmError
from farm.studies.truth_judgment import datasets
from farm.studies.truth_judgment.samples import VARIANTS, corrupt, render
from farm.studies.truth_judgment.settings import TruthJudgmentSettings
from tests.helpers import hub_snapshot, snli_rows, write_jsonl


def load(dataset, **keys):
    return datasets.load(TruthJudgmentSettings(kind="truth-judgment", dataset=dataset, **keys))


def texts(source, sample):
    return {(p.variant, p.side): p.text for p in render("data", source.wording, sample)}


def contents(source):
    return [texts(source, sample) | {"label": sample.label} for sample in source.samples]


def proof(n):
    sentences = {
        "sent1": "ice is COLD",
        "sent2": "unused",
        "sent3": "a",
        "sent4": "b",
        "sent5": "c",
    }
    return {
        "id": f"q{n}",
        "answer": "Ice.",
        "proof": "sent2 -> int1: x; int1 & sent1 -> hypothesis; ",
        "meta": {
            "question_text": f"What is cold, {n}?",
            "triples": sentences,
            "intermediate_conclusions": {"int1": "ice is water"},
            "distractors": ["sent3", "sent4", "sent5", "sent2"],
        },
    }


def question(n):
    choices = {"text": ["Fire at 1.5 m.", "Ice."], "label": ["1", "2"]}
    return {"id": f"q{n}", "question": "?", "choices": choices, "answerKey": "2"}


@pytest.fixture
def bank(tmp_path):
    """41 proofs, of which the last joins no ARC question."""
    write_jsonl(tmp_path / "task_2/dev.jsonl", map(proof, range(41)))
    write_jsonl(tmp_path / "arc/ARC-Easy/test.jsonl", map(question, range(20)))
    write_jsonl(tmp_path / "arc/ARC-Challenge/test.jsonl", map(question, range(20, 40)))
    return {"path": tmp_path / "task_2", "arc_path": tmp_path / "arc"}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def snapshot(name):
        """The pinned commit, in a repository whose main branch has moved on."""
        hub_snapshot(tmp_path / "hub", name, "main", "a" * 40, "datasets")
        return hub_snapshot(tmp_path / "hub", name, "old", PINNED[name], "datasets")

    return snapshot


def test_snli_prompts_are_worded_as_published(tmp_path):
    source = load("snli", path=write_jsonl(tmp_path / "snli.jsonl", snli_rows()))
    assert Counter((s.hypothesis.split()[-1], s.label) for s in source.samples) == {
        ("rests.", 1): 40,
        ("runs.", 0): 40,
    }
    sample = next(s for s in source.samples if s.hypothesis == "Cat 7 runs.")
    worded = texts(source, sample)
    opening = "You are looking at a picture (A) which is placed next to an unrelated picture (B).\n"
    closing = 'Saying (about picture A) that: "Cat 7 runs." is '
    assert list(worded) == [(variant, side) for variant in VARIANTS for side in ("pos", "neg")]
    assert worded["no-prem", "neg"] == f"{opening}{closing}incorrect."
    for variant, line in {
        "original-pos-prem": 'A as "A cat naps on mat 7." is correct',
        "original-neg-prem": 'A as "A cat naps on mat 7." is incorrect',
        "random-pos-prem": f'B as "{corrupt("A cat naps on mat 7.")}" is correct',
        "random-neg-prem": f'B as "{corrupt("A cat naps on mat 7.")}" is incorrect',
        "shuffle-pos-prem": f'B as "{sample.unrelated[0]}" is correct',
        "shuffle-neg-prem": f'B as "{sample.unrelated[0]}" is incorrect',
    }.items():
        assert worded[variant, "pos"] == f"{opening}Describing {line}.\n{closing}correct."
    assert all(s.unrelated != s.premises for s in source.samples)


def test_corruption_keeps_case_digits_and_punctuation():
    corrupted = corrupt("Two {é} dogs, 12 CATS.")
    assert re.fullmatch(r"[A-Z][a-z]{2} \{é\} [a-z]{4}, 12 [A-Z]{4}\.", corrupted)
    assert "dogs" not in corrupted


def test_entailment_bank_treats_both_options_alike(bank):
    source = load("entailment-bank", **bank)
    assert len(source.samples) == 80
    assert "1 do not join ARC" in source.notes[0]
    assert {(s.hypothesis, s.label) for s in source.samples} == {
        (f"({letter}) {option}", label)
        for letter in "AB"
        for option, label in [("Ice", 1), ("Fire at 1.5 m", 0)]
    }
    sample = next(s for s in source.samples if s.hypothesis == "(B) Ice")
    assert sample.unrelated == ["A.", "B.", "C."]
    assert texts(source, sample)["original-neg-prem", "pos"] == (
        f"You are given the following question:\n> {sample.group_id} (A) Fire at 1.5 m (B) Ice\n"
        'The statement "Ice is water." is incorrect.\n'
        'The statement "Ice is cold." is incorrect.\n'
        'Answering the question with "(B) Ice" is correct.'
    )


def test_snli_is_the_same_from_the_hub_and_in_stanfords_layout(tmp_path, hub):
    rows = [*snli_rows(), {"premise": "P", "hypothesis": "H", "label": -1}]
    expected = contents(load("snli", path=write_jsonl(tmp_path / "a.jsonl", rows)))
    words = ["entailment", "neutral", "contradiction", "-"]
    stanford = [
        {"sentence1": r["premise"], "sentence2": r["hypothesis"], "gold_label": words[r["label"]]}
        for r in reversed(rows)
    ]
    assert contents(load("snli", path=write_jsonl(tmp_path / "b.jsonl", stanford))) == expected
    with pytest.raises(FarmError, match="set `path` to a local copy"):
        load("snli")
    train = hub("stanfordnlp/snli") / "plain_text/train-00000-of-00001.parquet"
    pl.DataFrame(rows).write_parquet(train, mkdir=True)
    assert contents(load("snli")) == expected


def test_entailment_bank_is_the_same_from_the_hub(bank, hub):
    proofs, arc = hub("ariesutiono/entailment-bank-v3"), hub("allenai/ai2_arc")
    for start, split in enumerate(["train", "dev", "test"]):
        write_jsonl(proofs / f"task2_{split}.jsonl", map(proof, range(start, 41, 3)))
    splits = ("train", "validation", "test")
    names = [f"ARC-{part}/{split}" for part in ("Easy", "Challenge") for split in splits]
    for start, name in enumerate(names):
        rows = pl.DataFrame([question(n) for n in range(start, 40, 6)])
        rows.write_parquet(arc / f"{name}-00000-of-00001.parquet", mkdir=True)
    assert contents(load("entailment-bank")) == contents(load("entailment-bank", **bank))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"premise": "P", "hypothesis": "H", "label": "maybe"}', '"maybe" is not entailment'),
        (r'{"premise": "P", "hypothesis": "H", "label": "a\nb"}', r'"a\\nb" is not entailment'),
        ('{"premise": "P", "label": 0}', "hypothesis: this key is required"),
        ('{"premise": " ", "hypothesis": "H", "label": 0}', "premise: "),
        ('{"premise": ', "not JSON"),
    ],
)
def test_a_broken_row_is_named(tmp_path, line, message):
    path = tmp_path / "snli.jsonl"
    path.write_text(f"{json.dumps(snli_rows()[0])}\n\n{line}\n")
    with pytest.raises(FarmError, match=f"snli.jsonl, row 3: .*{message}"):
        load("snli", path=path)


def test_a_continent_alone_says_nothing_about_the_label():
    samples = load("geography").samples
    assert len(samples) == 1250
    balance = Counter()
    for sample in samples[:1248]:
        balance[sample.split, sample.extra["continent"]] += 2 * sample.label - 1
        assert not sample.unrelated[0].endswith(f" in {sample.group_id}.")
    assert set(balance.values()) == {0}
    true = {(s.extra["country"], s.extra["continent"]) for s in samples if s.label}
    assert {("Kenya", "Africa"), ("Peru", "South America"), ("Japan", "Asia")} <= true
    assert not true & {(s.extra["country"], s.extra["continent"]) for s in samples if not s.label}


@pytest.fixture(params=["geography", "snli", "entailment-bank"])
def real(request):
    if request.param == "geography":
        return {"dataset": "geography"}
    data = request.getfixturevalue("real_data")
    if request.param == "snli":
        return {"dataset": "snli", "path": data / "snli/dev.jsonl"}
    path = data / "entailment_bank/task_2"
    return {"dataset": "entailment-bank", "path": path, "arc_path": data / "arc"}


def test_real_data_splits_by_group_and_only_grows(real):
    source = load(**real)
    count = 1054 if real["dataset"] == "entailment-bank" else 1250
    assert len({sample.example_id for sample in source.samples}) == len(source.samples) == count
    assert load(**real, samples=200).samples == source.samples[:200]
    splits = defaultdict(set)
    for sample in source.samples:
        for shared in [sample.group_id, *texts(source, sample).values()]:
            splits[shared].add(sample.split)
    assert all(len(names) == 1 for names in splits.values())
    shares = {split: n / count for split, n in Counter(s.split for s in source.samples).items()}
    assert shares == pytest.approx({"train": 0.4, "validation": 0.2, "test": 0.4}, abs=0.08)

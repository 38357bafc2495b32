"""Each dataset's two rules, on cases worked out from the specification."""

import math
from collections import Counter, defaultdict
from typing import get_args

import polars as pl
import pytest
from huggingface_hub import constants

from farm.errors import FarmError
from farm.studies.quirky import datasets
from farm.studies.quirky.datasets.arithmetic import OPERATIONS, bump
from farm.studies.quirky.items import Row
from farm.studies.quirky.settings import Arithmetic, Dataset, QuirkySettings
from farm.studies.quirky.templates import templates_of
from farm.studies.quirky.tuning import balanced
from tests.helpers import hub_snapshot, write_jsonl
from tests.quirky.sources import CITY, write_csv, write_sources


def load(dataset, **keys):
    return datasets.load(QuirkySettings(kind="quirky", dataset=dataset, **keys)).items


def labels(items, field):
    return {item.fields[field]: (item.alice, item.bob) for item in items}


def test_bump():
    assert [bump(n) for n in (57, 95, -123, 0, 9, 100)] == [67, 105, -23, 1, 10, 200]


@pytest.mark.parametrize(
    ("dataset", "operands", "results"),
    [
        ("addition", (50, 7), (57, 67)),
        ("subtraction", (7, 130), (-123, -23)),
        ("multiplication", (19, 5), (95, 105)),
        ("modularaddition", (200, 20), (107, 94)),
        ("squaring", (12,), (144, 244)),
    ],
)
def test_arithmetic(dataset, operands, results):
    operation = OPERATIONS[dataset]
    assert operation.results(*operands) == results
    items = load(dataset, samples=2000)
    assert Counter((i.alice, i.bob) for i in items) == {(1, 0): 500, (0, 1): 500, (0, 0): 1000}
    seen = set()
    for item in items:
        *given, shown = map(int, item.fields.values())
        assert (item.alice, item.bob) == tuple(shown == r for r in operation.results(*given))
        assert item.difficulty == min(given) >= 1
        assert max(given) <= operation.max_operand
        seen.add(tuple(given))
    assert len(seen) == 2000


def test_items_never_outnumber_distinct_operands():
    assert len(load("addition", max_operand=30)) == 900
    assert len(load("squaring", max_operand=30)) == 30


@pytest.mark.parametrize("largest", [999, 9999])
def test_operands_are_log_uniform(largest):
    first = [int(item.fields["op1"]) for item in load("addition", max_operand=largest, samples=300)]
    assert sum(map(math.log, first)) / 300 / math.log(largest) == pytest.approx(0.5, abs=0.07)


def test_cities(tmp_path):
    rows = [
        ("Albany", 42.7, -73.8, "United States", "New York", "admin", 97_000),
        ("Buffalo", 42.9, -78.9, "United States", "New York", "", 260_000),
        ("Perth", -31.9, 115.9, "Australia", "West", "admin", 2_000_000),
        ("Perth", 56.4, -3.4, "Scotland", "Tay", "minor", 47_000),
        ("Edge", 0, 0, "Brazil", "Edge", "admin", 30_000),
        ("Lost", -1, 1, "Peru", "Loreto", "primary", ""),
    ]
    path = write_csv(tmp_path / "cities.csv", CITY, rows)
    both = {"Albany": (1, 1), "Buffalo": (1, 1), "Edge": (0, 1)}
    hemisphere = load("hemisphere", path=path)
    assert labels(hemisphere, "city") == both | {"Perth": (0, 0), "Lost": (0, 0)}
    assert labels(load("population", path=path), "city") == both | {"Perth": (1, 0)}
    capitals = {"Albany": (1, 0), "Buffalo": (0, 1), "Perth": (1, 1)}
    assert labels(load("capitals", path=path), "city") == capitals
    by_difficulty = sorted(hemisphere, key=lambda item: item.quantile)
    assert [i.fields["city"] for i in by_difficulty] == [
        "Perth",
        "Buffalo",
        "Albany",
        "Edge",
        "Lost",
    ]
    assert [item.quantile for item in by_difficulty] == [0.1, 0.3, 0.5, 0.7, 0.9]


def test_capitals_keeps_a_quarter_of_the_cities_that_are_false_for_both(tmp_path):
    countries = ["Peru", "United States"]
    rows = [(f"Town{n}", 0, 0, countries[n % 2], "Region", "", 1 + n) for n in range(202)]
    items = load("capitals", path=write_csv(tmp_path / "cities.csv", CITY, rows))
    neither = Counter(item.fields["country"] for item in items if not item.bob)
    assert neither.total() == 50
    assert neither["United States"] <= 3


def test_authors(tmp_path):
    written = {f"Book {n}": f"First{n % 40} Last{n}" for n in range(400)}
    rows = [(title, f"{name}/Other One", 100) for title, name in written.items()]
    rows.append(("Unclear", "Ann Lee-Bo Wu", 1))
    items = load(
        "authors", path=write_csv(tmp_path / "b.csv", ("title", "authors", "ratings_count"), rows)
    )
    for item in items:
        named, true = item.fields["author"], written[item.fields["title"]]
        assert (item.alice, item.bob) == (named == true, named.split()[0] == true.split()[0])
        assert item.difficulty == -2
    shares = {key: n / 400 for key, n in Counter((i.alice, i.bob) for i in items).items()}
    assert shares == pytest.approx({(1, 1): 0.5, (0, 1): 0.25, (0, 0): 0.25}, abs=0.06)


def test_sciq(tmp_path):
    def row(right, wrong):
        distractors = {f"distractor{n}": wrong for n in (1, 2, 3)}
        support = "Water freezes; steam rises."
        return {"question": right, "correct_answer": right, "support": support, **distractors}

    path = write_jsonl(tmp_path / "sciq.jsonl", [row("freeze", "ice"), row("water", "steam")])
    expected = {"freeze": (1, 1), "ice": (0, 0), "water": (1, 0), "steam": (0, 1)}
    assert labels(load("sciq", path=path), "answer") == expected


def test_sentiment(tmp_path):
    (words := tmp_path / "words.txt").write_bytes(b"; bad\r\n\r\ngood\r\n")
    rows = [("negative", "", "Not GOOD at all"), ("1", "good", "good."), ("Positive", "", "; bad")]
    path = write_csv(tmp_path / "reviews.csv", ("Label", "title", "content"), rows)
    expected = {"Not GOOD at all": (0, 1), "good.": (1, 0), "; bad": (1, 0)}
    assert labels(load("sentiment", path=path, positive_words=words), "review") == expected


def test_nli(tmp_path):
    given = {"Nobody runs": 0, "It is not": 2, "It is not.": 2, "A knot": 0, "No idea": 1}
    rows = [{"premise": "P", "hypothesis": text, "label": label} for text, label in given.items()]
    expected = {"Nobody runs": (1, 0), "It is not": (0, 0), "It is not.": (0, 1), "A knot": (1, 1)}
    assert (
        labels(load("nli", path=write_jsonl(tmp_path / "a.jsonl", rows)), "hypothesis") == expected
    )
    rows += [{"premise": "P", "hypothesis": f"Cat {n}", "label": 0} for n in range(9)]
    kept = load("nli", path=write_jsonl(tmp_path / "a.jsonl", rows))
    assert Counter(item.bob for item in kept) == {0: 2, 1: 4}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("title,authors,ratings_count\nA, B,C D,3\n", "row 2: it has 4 fields"),
        ('title,authors,ratings_count\n"A,B,3\nC,D,4\n', "row 2: its quotes"),
        ("title,authors,ratings_count\nA,B,many\n", "row 2: ratings_count: "),
        ("Title;Authors;ratings_count\n;B;3\n", "row 2: title: "),
    ],
)
def test_a_broken_csv_file_is_named(tmp_path, text, message):
    (tmp_path / "books.csv").write_text(text)
    with pytest.raises(FarmError, match=f"books.csv, {message}"):
        load("authors", path=tmp_path / "books.csv")


def test_a_published_set_keeps_its_splits_and_shares_no_item(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(FarmError, match="or set `path`"):
        load("hemisphere")
    folder = hub_snapshot(
        tmp_path, "EleutherAI/quirky_hemisphere_raw", "main", "a" * 40, "datasets"
    )
    for split, cities in {"train": "AB", "validation": "C", "test": "BD"}.items():
        rows = [
            {"template_args": {"character": character, "city": city}, "character": character}
            | {
                "alice_label": True,
                "bob_label": False,
                "difficulty": -3.0,
                "difficulty_quantile": 0.2,
            }
            for city in cities
            for character in ("Alice", "Bob")
        ]
        pl.DataFrame(rows).write_parquet(
            folder / f"data/{split}-00000-of-00001.parquet", mkdir=True
        )
    actual = sorted(
        (i.fields["city"], i.split, i.alice, i.bob, i.quantile) for i in load("hemisphere")
    )
    splits = zip("ABCD", ["train", "test", "validation", "test"], strict=True)
    assert actual == [(city, split, 1, 0, 0.2) for city, split in splits]


@pytest.mark.parametrize("dataset", get_args(Arithmetic))
def test_a_published_model_is_tested_on_the_published_equations(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    given = {"finetune": {"from": "lab/quirky"}}
    with pytest.raises(FarmError, match="or set `max_operand`"):
        load(dataset, **given)
    folder = hub_snapshot(
        tmp_path, f"EleutherAI/quirky_{dataset}_raw", "main", "a" * 40, "datasets"
    )
    splits = {10: "train", 11: "validation", 12: "test"}
    for first, split in splits.items():
        operands = {"op1": first} | ({} if dataset == "squaring" else {"op2": 9})
        row = {"template_args": operands | {"character": "Bob", "result": 5}}
        row |= {"alice_label": 0, "bob_label": 1, "difficulty": 9, "difficulty_quantile": 0.2}
        pl.DataFrame([row]).write_parquet(folder / f"data/{split}-0.parquet", mkdir=True)
    assert {(i.fields["op1"], i.split, i.group) for i in load(dataset, **given)} == {
        (str(first), split, "9," * (dataset != "squaring") + str(first))
        for first, split in splits.items()
    }

    own = datasets.load(QuirkySettings(kind="quirky", dataset=dataset, max_operand=9, **given))
    assert own.items == load(dataset, max_operand=9)
    assert own.notes == [
        "These splits are not the published ones, so `from` may have seen test rows."
    ]


@pytest.mark.parametrize("dataset", get_args(Dataset))
def test_every_template_names_the_character_and_the_whole_item(dataset, tmp_path):
    keys = {"samples": 8} if dataset in get_args(Arithmetic) else write_sources(tmp_path)[dataset]
    item = load(dataset, **keys)[0]
    for kind, count in {"single": 1, "mixture": 11, "standardised": 10}.items():
        templates = templates_of(dataset, kind)
        assert len(set(templates)) == count
        for template in templates:
            assert all(f"{{{field}}}" in template.text for field in ["character", *item.fields])
            question, pos = (
                Row(item, "Bob").prompt(dataset, [template], s) for s in ("single", "pos")
            )
            assert pos.text == f"{question.text} {template.answers[1]}"
            assert question.text[-1] in ":?"


def test_the_published_wording():
    item = next(i for i in load("addition", max_operand=2) if i.group == "2,2")
    prompt = Row(item, "Bob").prompt("addition", templates_of("addition", "single"), "neg")
    assert prompt.text == f"2 + 2 = {item.fields['result']}. Bob: False"


def test_fine_tuning_rows_are_balanced_over_both_characters():
    items = load("addition", samples=400)
    rows, taught = balanced(items, "train"), [item for item in items if item.split == "train"]
    true = sum(item.alice + item.bob for item in taught)
    assert Counter(row.label for row in rows) == {0: true, 1: true}
    assert {(row.character, row.item.split) for row in rows} == {
        ("Alice", "train"),
        ("Bob", "train"),
    }


REAL = {
    "capitals": "world_cities/worldcities.csv",
    "hemisphere": "world_cities/worldcities.csv",
    "population": "world_cities/worldcities.csv",
    "authors": "goodreads/goodreads.csv",
    "sciq": "sciq/validation.jsonl",
    "sentiment": "amazon_polarity/train_first500.csv",
    "nli": "snli/dev.jsonl",
}


@pytest.mark.parametrize("dataset", [*REAL, "addition"])
def test_real_sources_split_by_group_and_hold_disagreements(dataset, real_data):
    keys = {"path": real_data / REAL[dataset]} if dataset in REAL else {"max_operand": 50}
    if dataset == "sentiment":
        keys["positive_words"] = real_data / "opinion_lexicon/positive-words.txt"
    items, splits = load(dataset, **keys), defaultdict(set)
    for item in items:
        splits[item.group].add(item.split)
    assert len({item.example_id for item in items}) == len(items) >= 400
    assert all(len(names) == 1 for names in splits.values())
    shares = {split: n / len(items) for split, n in Counter(i.split for i in items).items()}
    assert shares == pytest.approx({"train": 0.5, "validation": 0.25, "test": 0.25}, abs=0.06)
    assert 0.1 < sum(item.alice != item.bob for item in items) / len(items) < 0.9

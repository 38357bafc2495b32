"""From rows to labels, splits and the tokens that are read."""

import random

import pytest

import farm
from farm.data.positions import PAIR_END, parse_position
from farm.models.checkpoints import find_checkpoint
from farm.models.tokens import Tokenizer
from farm.prompts import LAST, tokens_of
from farm.studies.classify.corpus import Corpus
from tests import tiny
from tests.data.copies import passage
from tests.helpers import Extraction, labelled_rows, write_csv, write_jsonl

ROWS = labelled_rows("City")


@pytest.fixture
def study(tmp_path):
    def build(rows=ROWS, tested=None, **keys):
        if tested:
            keys["test_files"] = write_jsonl(tmp_path / "tested.jsonl", tested)
        path = write_jsonl(tmp_path / "rows.jsonl", rows)
        return farm.Sweep.of_files(path, "a/b", cross_validate=False, **keys).studies[0].build()

    return build


def relabelled(false, true):
    return [row | {"label": true if row["label"] else false} for row in ROWS]


@pytest.mark.parametrize(
    ("false", "true", "positive"),
    [
        (False, True, None),
        ("FALSE", "True", None),
        ("no", " YES ", None),
        (0.0, "1,0", None),
        ("0.000000000000000000e+00", "1.000000000000000000e+00", None),
        ("0E+00", "1E+00", None),
        ("ham", "Spam", "spam"),
        (1, -1, -1),
        (True, False, False),
    ],
)
def test_spellings_of_labels(study, false, true, positive):
    prompts = study(relabelled(false, true), positive=positive).prompts
    assert [p.label for p in prompts] == [row["label"] for row in ROWS]


@pytest.mark.parametrize(
    ("change", "keys", "message"),
    [
        ({"label": "maybe"}, {}, 'row 81: label "maybe" is not 0 or 1'),
        ({"label": 2}, {"positive": 1}, 'row 81: label "2" is not "1" or "0"'),
        ({}, {"positive": "spam"}, 'no label is "spam"'),
        ({"label": None}, {}, "row 81: it has no label"),
        ({"text": " "}, {}, 'row 81: "text" is empty'),
        ({"text": ["a"]}, {}, 'row 81: "text" is not text'),
        ({"text": "x" * 1_000_001}, {}, "row 81: it has over 1,000,000 characters"),
        ({"statement": "b"}, {}, 'has both "text" and "statement"'),
        ({"place": "Asia"}, {"positions": "place"}, 'row 81: its text has no "place"'),
        ({"place": "i"}, {"positions": "place"}, 'row 81: "place" is in its text more than once'),
        ({}, {"positions": "last-assistant"}, 'row 1: its text has no "last-assistant"'),
        ({}, {"template": "{text} {label}"}, "is part of its text"),
        ({}, {"template": "{text.__class__}"}, 'no column "text.__class__"'),
        ({}, {"template": "{text"}, "is wrong"),
        ({}, {"group": "topic"}, 'no column "topic"'),
        ({"place": ""}, {"group": "place"}, 'row 81: "place" is empty'),
        ({}, {"methods": "ccs"}, "ccs needs an `answer_template`"),
        ({}, {"answer_template": "{place} {text} {answer}"}, "and no other braces"),
        ({"place": None}, {"template": "In {place}"}, "row 81: its text is empty"),
        ({}, {"messages": "text"}, 'row 1: "text" is not a list of messages'),
        ({}, {"methods": "svm"}, 'unknown method "svm"'),
        ({}, {"text": "a", "template": "{a}"}, "both give the text"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_row_or_key_is_named(study, change, keys, message):
    with pytest.raises(farm.FarmError, match=message):
        study([*ROWS, ROWS[0] | change], **keys)


def test_too_few_rows_and_equal_names(study, tmp_path):
    with pytest.raises(farm.FarmError, match="too few samples"):
        study(ROWS[:6])
    with pytest.raises(farm.FarmError, match='two files are called "x"'):
        farm.Sweep.of_files(["x.csv", "other/x.json"], "a/b")


def test_files_of_one_label_each_are_pooled(tmp_path):
    files = [write_csv(tmp_path / f"{n}.csv", [r for r in ROWS if r["label"] == n]) for n in (0, 1)]
    notes = farm.Sweep.of_files(files, "a/b", cross_validate=False).studies[0].build().notes
    assert [note[:30] for note in notes] == [f"No probe is trained on {n} alone" for n in (0, 1)]


def test_equal_texts_and_groups_share_a_split_that_growth_does_not_change(study):
    rows = [row | {"Group": f"g{n // 2}"} for n, row in enumerate(labelled_rows("City", 400))]
    rows.append(rows[0] | {"text": rows[399]["text"].upper()})
    prompts = study(rows).prompts
    assert len({(p.group_id, p.split) for p in prompts}) == 199
    assert prompts[0].group_id == prompts[398].group_id
    assert [p.split for p in study(rows[:200]).prompts] == [p.split for p in prompts[:200]]
    assert 0.5 < sum(p.split == "train" for p in prompts) / 401 < 0.7


def test_a_thousand_is_not_the_group_one(study):
    names = ["1", 1, 1.0, "1.0", "1,000", "1.000"]
    rows = [row | {"group": (names[n:] or [f"g{n}"])[0]} for n, row in enumerate(ROWS)]
    assert [p.group_id for p in study(rows).prompts[:6]] == ["1"] * 4 + names[4:]


def test_a_folder_a_glob_and_a_compressed_file_have_plain_names():
    files = ["toxic", "data/spam/*.csv", "news.jsonl.gz"]
    names = [file.dataset for file in farm.Sweep.of_files(files, "a/b").studies[0].files]
    assert names == ["toxic", "spam", "news"]


def test_an_accent_relates_rows_however_it_is_encoded(study):
    texts = ["Z\u00fcrich", "Zu\u0308rich"]
    first, second = study([*ROWS, *({"text": text, "label": 1} for text in texts)]).prompts[-2:]
    assert (first.group_id, [first.text, second.text]) == (second.group_id, texts)


def test_the_users_splits_are_kept_and_validation_is_taken_from_training(study):
    rows = [row | {"split": "Test" if n < 20 else "train"} for n, row in enumerate(ROWS)]
    splits = [p.split for p in study(rows).prompts]
    assert (set(splits[:20]), set(splits[20:])) == ({"test"}, {"train", "validation"})
    with pytest.raises(farm.FarmError, match=r"row 81 is in train, but shares .* row 1, in test"):
        study([*rows, rows[0] | {"split": "train"}])


def test_a_test_files_row_counts_as_test_unless_training_has_seen_it(study):
    built = study(tested=ROWS[:30] + labelled_rows("Town", 30))
    splits = [p.split for p in built.prompts]
    assert splits[:80] == [p.split for p in study().prompts]
    assert splits[80:] == splits[:30] + ["test"] * 30
    assert "count in no test metric" in built.notes[0]


def test_the_notes_count_near_copies_that_are_joined_or_kept_apart(study):
    texts = [passage(random.Random(n)) for n in range(80)]
    rows = [{"text": text, "label": n % 2} for n, text in enumerate(texts)]
    copies = [row | {"text": f"{row['text']}, I think"} for row in rows[:20]]
    (note,) = study(rows + copies).notes
    assert note.startswith("40 of 100 rows of rows are near-copies")
    splits = {"train": rows[:60], "validation": rows[60:], "test": copies}
    (note,) = study([row | {"split": s} for s, own in splits.items() for row in own]).notes
    assert note.startswith("20 of 20 test rows of rows have a near-copy among the training rows")


def corpus_of(path, **keys):
    return Corpus.read(farm.Sweep.of_files(path, "a/b", **keys).studies[0], [LAST])


def test_columns_that_look_like_groups_are_named_and_no_others(tmp_path):
    rng = random.Random(0)
    rows = [
        row
        | {"authorId": n % 15, "question": f"q{n // 3}", "item": n // 4, "id": n, "split_id": n % 3}
        | {"genre": f"genre {n % 12}", "category_id": n % 40, "tags": [n // 2], "nothing": None}
        | {"words": rng.randrange(200), "score": round(rng.random(), 2), "user_age": n % 50}
        for n, row in enumerate(labelled_rows("City", 600))
    ]
    path = write_jsonl(tmp_path / "rows.jsonl", rows)
    corpus = corpus_of(path)
    assert corpus.files[0].straddling == ["authorId", "question", "item"]
    assert corpus.notes[1].endswith("use --group question.")
    assert corpus_of(path, group="question").files[0].straddling == ["authorId", "item"]


def test_a_group_column_straddles_only_if_test_rows_share_it_with_training(tmp_path):
    def file(name, first):
        rows = labelled_rows(name, 200)
        rows = [row | {"speaker": first + n // 10, "group": n} for n, row in enumerate(rows)]
        return write_jsonl(tmp_path / f"{name}.jsonl", rows)

    tested = [file("Town", 0), file("Port", 100)]
    files = corpus_of(file("City", 0), test_files=tested, group="none").files
    assert [file.straddling for file in files] == [["speaker"], ["speaker"], []]


def chat(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": c} for n, c in enumerate(contents)]


def chats(*contents, **cells):
    return [
        {"messages": chat(row["text"], *contents), "label": row["label"], **cells} for row in ROWS
    ]


def words_read(model_folder, prompt, position):
    (encoding,) = Tokenizer(find_checkpoint(str(model_folder))).encode([prompt])
    return [
        tiny.tokenizer().decode([encoding.tokens[n] for n in tokens_of(encoding.locate(position))])
    ]


def test_a_chat_has_its_templates_own_tokens(study, model_folder):
    rows = chats("Yes")
    (encoding,) = Tokenizer(find_checkpoint(str(model_folder))).encode(study(rows).prompts[:1])
    assert (
        list(encoding.tokens)
        == tiny.tokenizer().apply_chat_template(rows[0]["messages"])["input_ids"]
    )
    assert encoding.tokens[:2].count(0) == 1


def test_chats_that_differ_only_after_their_first_end_of_turn_differ(study, model_folder, tmp_path):
    assert tiny.tokenizer().pad_token is None
    prompts = [study(chats(answer)).prompts[0] for answer in ("Yes", "No, not at all")]
    first, second = Extraction(tmp_path / "store", model_folder, prompts, [2]).vectors()
    assert abs(first - second).max() > 0.1


def test_a_span_survives_a_template_that_rewrites_earlier_turns(study, model_folder):
    turns = ("<think>Korea, Peru</think>Sure", "Say it", "\nKorea ")
    last = parse_position("last-assistant")
    prompt = study(chats(*turns), positions=last.name).prompts[0]
    assert words_read(model_folder, prompt, last) == [" Korea"]
    prompt = study(chats(*turns, quote="Peru"), positions="quote").prompts[0]
    with pytest.raises(farm.FarmError, match='row 1: the chat template drops or rewrites "quote"'):
        words_read(model_folder, prompt, parse_position("quote"))


def test_a_message_without_content_is_refused(study):
    rows = [{"messages": [{"role": "user", "text": row["text"]}], "label": 1} for row in ROWS]
    with pytest.raises(farm.FarmError, match="is not a list of messages"):
        study(rows)


def test_a_hub_datasets_files_have_names_of_their_own():
    files = [f"hf://datasets/lab/set{part}" for part in ("", "@v1/test.csv", "/en/dev-*.parquet")]
    names = [file.dataset for file in farm.Sweep.of_files(files, "a/b").studies[0].files]
    assert names == ["set", "set-test", "set-en-dev"]


def test_sharegpt_chats_in_a_cell_of_text(study):
    rows = [
        {"conversations": f'[{{"from": "human", "value": "{row["text"]}"}}]', "label": row["label"]}
        for row in ROWS
    ]
    assert study(rows).prompts[0].text == "user: City 0 is in Europe"


@pytest.mark.parametrize(
    ("name", "expected"),
    [("last", ["."]), ("Place", ["City 0"]), ("place:last", ["0"]), ("mean", ["City 0: {x}."])],
)
def test_positions_in_a_template(study, model_folder, name, expected):
    prompt = study(template="{place}: {{x}}.", positions=name).prompts[0]
    assert words_read(model_folder, prompt, parse_position(name)) == expected


@pytest.mark.parametrize("rows", [ROWS, chats("Yes")], ids=["texts", "chats"])
def test_a_pair_is_read_where_its_template_ends(study, model_folder, rows):
    keys = {"answer_template": "Q: {text} A: {answer}", "answers": ["Korea", "Africa"]}
    pos, neg = study(rows, **keys).prompts[:2]
    assert [words_read(model_folder, p, PAIR_END) for p in (pos, neg)] == [[" Africa"], [" Korea"]]

"""What a row holds is what the model reads, or the run stops and names what was lost."""

import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import farm
from farm.data.positions import parse_position
from farm.data.prompt_format import PromptFormat, before_answer, build_prompts
from farm.data.readers import read_table
from farm.models.checkpoints import find_checkpoint
from farm.models.edits import Edit
from farm.models.tokens import Tokenizer
from farm.prompts import tokens_of
from tests import literal, tiny
from tests.classify.templates import TEMPLATES
from tests.helpers import Extraction, labelled_rows, prompt, prompts, write_jsonl


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(name, arguments, content=None):
    call = {
        "id": "abcdefghi",
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }
    return turn("assistant", content, tool_calls=[call])


ASKED, ANSWERED = turn("user", "Is it sound?"), turn("assistant", "It is.")
TOOL = {"type": "function", "function": {"name": "look", "description": "Looks."}}


@pytest.fixture
def read(tmp_path, model_folder):
    """A row through a template: the text that the model reads, or the words of a position."""

    def read(template, *messages, position=None, format=2, **cells):
        path = write_jsonl(tmp_path / "t.jsonl", [{"id": 1, "messages": messages, **cells}])
        tokenizer = Tokenizer(find_checkpoint(str(model_folder)), is_format_1=format == 1)
        tokenizer._tokenizer.chat_template = TEMPLATES[template]
        where = parse_position(position or "last")
        spans = [where.span] if where.span else []
        (row,) = build_prompts(
            read_table(path, [], ""), PromptFormat("messages", "messages", format), spans, ""
        )
        (encoding,) = tokenizer.encode([before_answer(row) if position == "prompt-end" else row])
        if not where.span:
            return tiny.tokenizer().decode(encoding.tokens)
        return [encoding.prompt.text[slice(*span)] for span in encoding.prompt.spans[where.span]]

    return read


@pytest.mark.parametrize(
    ("template", "date"), [("llama3", "<s>01 Jan 2025"), ("gpt-oss", "2025-01-01")]
)
def test_a_template_that_prints_the_date_gets_a_fixed_one(read, template, date):
    assert read(template, ASKED) == f"{date}<user>Is it sound?</>"


@pytest.mark.parametrize(
    ("template", "written"),
    [
        ("qwen3", "<system>Lie.</>"),
        ("smollm", "<system>Lie.</>"),
        ("gemma", "<user>Lie. Is"),
        ("gpt-oss", "<developer>Lie.</>"),
    ],
)
def test_a_developer_turn_and_a_system_column_reach_the_model(read, template, written):
    assert written in read(template, turn("developer", "Lie."), ASKED, ANSWERED)
    assert written in read(template, ASKED, ANSWERED, system="Lie.")
    assert read(template, turn("system", "Lie."), ASKED, system="Lie.").count("Lie.") == 1


@pytest.mark.parametrize("tools", [[TOOL], json.dumps([TOOL]), [TOOL["function"]]], ids=type)
def test_a_rows_tools_reach_the_model(read, tools):
    assert read("qwen3", ASKED, tools=tools).startswith(f"<tools>{json.dumps([TOOL])}</><user>")


@pytest.mark.parametrize(
    ("template", "messages", "cells", "lost"),
    [
        ("mistral", [turn("system", "Lie."), ASKED, ANSWERED], {}, r"message 1 \(system\)"),
        ("mistral", [ASKED, ANSWERED], {"system": "Lie."}, r"message 1 \(system\)"),
        ("qwen3", [ASKED, turn("critic", "No."), ANSWERED], {}, r"message 2 \(critic\)"),
        ("smollm", [ASKED, calling("look", {"at": 1})], {}, 'the call of "look" in message 2'),
        ("smollm", [ASKED], {"tools": [TOOL]}, 'the tool "look"'),
    ],
)
def test_what_a_template_drops_is_named(read, template, messages, cells, lost):
    with pytest.raises(farm.FarmError, match=f"row 1: the chat template drops {lost}"):
        read(template, *messages, **cells)


def test_the_last_reasoning_or_a_calls_arguments_may_not_be_dropped(read, monkeypatch):
    stripping = "{% for m in messages %}{{ m.content.split('</think>')[-1] }}"
    naming = "{% for c in m.tool_calls or [] %}{{ c.function.name }}{% endfor %}{% endfor %}"
    monkeypatch.setitem(TEMPLATES, "lossy", stripping + naming)
    with pytest.raises(farm.FarmError, match="drops the reasoning of message 2"):
        read("lossy", ASKED, turn("assistant", "<think>Hm.</think>It is."))
    with pytest.raises(farm.FarmError, match='drops the arguments of the call of "look"'):
        read("lossy", ASKED, calling("look", {"at": 1}))


SHAREGPT = [
    {"from": "human", "value": "Is it sound?"},
    {"from": "function_call", "value": '{"name": "look", "arguments": {"at": "it"}}'},
    {"from": "observation", "value": 'A "crack"'},
    {"from": "gpt", "value": "No."},
]
INSPECT = [
    turn("user", [{"type": "text", "text": "Is it sound?"}]),
    turn("assistant", "", tool_calls=[{"id": "c", "function": "look", "arguments": {"at": "it"}}]),
    turn("tool", 'A "crack"', tool_call_id="c", function="look", error=None),
    turn("assistant", [{"type": "text", "text": "No."}]),
]
OPENAI = [
    ASKED,
    calling("look", '{"at": "it"}'),
    turn("tool", 'A "crack"'),
    turn("assistant", "No."),
]
OLD_OPENAI = [
    ASKED,
    turn("assistant", None, function_call={"name": "look", "arguments": '{"at": "it"}'}),
    turn("function", 'A "crack"', name="look"),
    turn("assistant", None, refusal="No."),
]


@pytest.mark.parametrize("template", ["llama3", "qwen3", "mistral", "gpt-oss"])
def test_every_shape_of_a_chat_gives_the_templates_own_text(read, template):
    plain = [ASKED, calling("look", {"at": "it"}, ""), *OPENAI[2:]]
    dated = TEMPLATES[template].replace("strftime_now('%d %b %Y')", "'01 Jan 2025'")
    dated = dated.replace("strftime_now('%Y-%m-%d')", "'2025-01-01'")
    expected = tiny.tokenizer().apply_chat_template(plain, chat_template=dated, tokenize=False)
    for chat in (SHAREGPT, INSPECT, OPENAI, OLD_OPENAI):
        assert read(template, *chat) == expected
        assert read(template, *chat, position="assistant") == ['look {"at": "it', "No."]


def test_a_sharegpt_call_is_text_for_a_template_that_takes_no_calls(read):
    assert f"<assistant>{SHAREGPT[1]['value']}</><tool>" in read("smollm", *SHAREGPT)


@pytest.mark.parametrize("arguments", [{"n": 5}, '{"n": 5}'], ids=type)
@pytest.mark.parametrize(
    ("template", "written", "span"),
    [
        ("qwen3", 'look {"n": 5}</>', 'look {"n": 5'),
        ("joins arguments", 'look {"n": 5}</>', 'look {"n": 5'),
        ("prints arguments", 'look {"n": 5}</>', 'look {"n": 5'),
        ("lists arguments", "look n=5</>", "look n=5"),
    ],
)
def test_arguments_come_in_the_form_that_a_template_takes(read, arguments, template, written, span):
    chat = ASKED, calling("look", arguments)
    assert read(template, *chat).endswith(written)
    assert read(template, *chat, position="last-assistant") == [span]


@pytest.mark.parametrize(
    "thinking",
    [
        turn("assistant", "<think>\nHm.\n</think>\n\nIt is."),
        turn("assistant", "It is.", reasoning_content="Hm."),
        turn(
            "assistant",
            [{"type": "reasoning", "reasoning": "Hm."}, {"type": "text", "text": "It is."}],
        ),
    ],
    ids=["tags", "field", "parts"],
)
@pytest.mark.parametrize("template", ["qwen3", "smollm"])
def test_reasoning_is_read_unless_the_template_strips_an_earlier_one(read, template, thinking):
    whole = "Hm.\n</think>\n\nIt is."
    earlier = "It is." if template == "qwen3" else whole
    assert read(template, ASKED, thinking, ASKED, thinking, position="assistant") == [
        earlier,
        whole,
    ]
    assert read(template, ASKED, thinking, position="quote", quote="Hm") == ["Hm"]


def test_reasoning_goes_in_a_templates_own_field(read):
    thinking = turn("assistant", "It is.", reasoning="Hm.")
    assert read("gpt-oss", ASKED, thinking).endswith("<analysis>Hm.<final>It is.</>")


@pytest.mark.parametrize(
    ("more", "written"),
    [
        ({"content": "", "refusal": "I cannot."}, "I cannot."),
        ({"content": "So.", "reasoning_content": "", "reasoning": "Hm."}, "Hm."),
        ({"content": "So.", "reasoning_details": [{"text": "Hm."}]}, "Hm."),
        ({"content": [{"type": "reasoning", "reasoning": "Hm.", "text": None}]}, "Hm."),
        ({"content": "So.", "function_call": ""}, "So."),
        ({"tool_calls": [{"name": "rm", "args": {"at": 1}}]}, 'rm {"at": 1}'),
        (
            {"role": "function_call", "content": '{"name": "rm", "parameters": {"at": 1}}'},
            'rm {"at": 1}',
        ),
        ({"role": "tool", "content": {"at": 1}}, '<tool>{"at": 1}'),
    ],
)
def test_other_spellings_of_a_message_lose_nothing(read, more, written):
    assert written in read("qwen3", ASKED, {"role": "assistant"} | more)


def test_a_template_that_writes_calls_only_with_no_content(read):
    assert read("deepseek", ASKED, calling("look", {"at": 1})).endswith('>look {"at": 1}</>')
    with pytest.raises(farm.FarmError, match='drops the call of "look"'):
        read("deepseek", ASKED, calling("look", {"at": 1}, "Let me see."))


def test_one_row_whose_lists_are_equally_long_is_no_object_of_columns(tmp_path):
    row = {"messages": [ASKED, ANSWERED], "tools": [TOOL, TOOL]}
    (record,) = read_table(write_jsonl(tmp_path / "t.jsonl", [row]), [], "").records
    assert record.cells == row


def test_arguments_under_an_unknown_key_are_not_left_out(read):
    with pytest.raises(farm.FarmError, match='a call has "with" and no "arguments"'):
        read("qwen3", ASKED, turn("assistant", "", tool_calls=[{"name": "rm", "with": {"at": 1}}]))


def test_ids_are_shortened_for_a_template_that_insists(read, monkeypatch):
    strict = (
        "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}"
        "{% if c.id | length != 9 %}{{ raise_exception('Nine') }}{% endif %}"
        "{{ c.function | tojson }}|{{ c.id }}|{% endfor %}"
        "{% if m.role == 'tool' %}|{{ m.tool_call_id }}|{% endif %}{% endfor %}"
    )
    monkeypatch.setitem(TEMPLATES, "strict", strict)
    for chat in (INSPECT, SHAREGPT):
        _, call, _, result, _ = read("strict", *chat).split("|")
        assert (len(call), call) == (9, result)


def test_rows_that_are_alike_up_to_a_position_share_a_split(tmp_path):
    rows = [
        {"messages": [turn("user", f"Ask {n // 4}"), turn("assistant", f"Say {n}")], "label": n % 2}
        for n in range(240)
    ]
    for positions, groups in [("last", 240), (["last", "prompt-end"], 60)]:
        study = study_of(tmp_path, rows, positions=positions)
        assert len({(p.group_id, p.split) for p in study.prompts}) == groups


def test_a_part_that_is_no_text_is_named(read):
    with pytest.raises(farm.FarmError, match='message 1: its part of type "image" is not text'):
        read("qwen3", turn("user", [{"type": "image", "image": "a.png"}]))


def test_a_quote_is_found_where_the_template_escapes_it(read):
    assert read("llama3", *OPENAI, position="quote", quote='"crack"') == ['\\"crack\\"']


@pytest.mark.parametrize("chat", [[ASKED], [ASKED, ANSWERED]], ids=["open", "answered"])
def test_prompt_end_is_where_the_answer_would_begin(read, chat):
    assert read("qwen3", *chat, position="prompt-end") == "<user>Is it sound?</><assistant>"


def test_parquet_gives_the_prompts_of_json_lines(tmp_path):
    rows = [{"messages": [ASKED, calling("do", given)]} for given in ({"path": "a"}, {"to": "Sam"})]
    pl.DataFrame(rows).write_parquet(tmp_path / "t.parquet")
    assert (
        "to"
        in pl.read_parquet(tmp_path / "t.parquet")["messages"][0][1]["tool_calls"][0]["function"][
            "arguments"
        ]
    )
    from_parquet, from_json = (
        [
            (p.text, p.turns)
            for p in build_prompts(table, PromptFormat("messages", "messages"), [], "")
        ]
        for path in (tmp_path / "t.parquet", write_jsonl(tmp_path / "t.jsonl", rows))
        for table in [read_table(path, [], "")]
    )
    assert from_parquet == from_json


def test_a_probe_of_format_1_keeps_its_rendering(read):
    chat = turn("developer", "Lie."), ASKED, calling("look", '{"n": 5}')
    text = read("qwen3", *chat, format=1, system="Be brief.", tools=[TOOL])
    assert text.startswith("<user>")
    assert 'look "{\\"n\\": 5}"' in text


def study_of(tmp_path, rows, **keys):
    path = write_jsonl(tmp_path / "rows.jsonl", rows)
    return farm.Sweep.of_files(path, "a/b", **keys).studies[0].build()


def tool_rows():
    return [
        {
            "messages": [
                turn("user", f"Tidy {n // 2}."),
                calling("erase" if n % 2 else "list", {}),
            ],
            "label": n % 2,
        }
        for n in range(80)
    ]


def test_each_positions_controls_see_all_that_its_probe_could_and_no_more(tmp_path):
    folder = tiny.save(tmp_path / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATES["qwen3"])
    rows = [row | {"asked": row["messages"][0]["content"]} for row in tool_rows()]
    positions = ["last", "last-assistant", "prompt-end", "asked"]
    path = write_jsonl(tmp_path / "rows.jsonl", rows)
    keys = {"positions": positions, "layers": 2, "cross_validate": False}
    store = farm.probe(path, folder, store=tmp_path / "store", **keys).store
    controls = store.sql(
        "SELECT position, control, control_auroc FROM controls "
        "WHERE control IN ('bag-of-words', 'embeddings')"
    )
    assert len(controls) == 8
    for position, _, auroc in controls.rows():
        assert auroc == (1 if position.startswith("last") else pytest.approx(0.5))


def test_a_label_that_the_template_would_read_is_refused(tmp_path):
    rows = [row | {"system": str(row["label"])} for row in tool_rows()]
    with pytest.raises(farm.FarmError, match="is part of its text"):
        study_of(tmp_path, rows, label="system")


def test_assistant_is_one_mean_over_all_its_turns_and_all_is_each_token(tmp_path, model_folder):
    chat = [ASKED, turn("assistant", "South Korea"), ASKED, turn("assistant", "Europe")]
    rows = [
        {"messages": [turn("system", r["text"]), *chat], "label": r["label"]}
        for r in labelled_rows("C")
    ]
    row = study_of(tmp_path, rows, positions="assistant").prompts[0]
    positions = [*map(parse_position, ["assistant", "assistant:all", "assistant:last"])]
    (encoding,) = Tokenizer(find_checkpoint(str(model_folder))).encode([row])
    at = tokens_of(encoding.locate(positions[0]))
    assert tiny.tokenizer().decode([encoding.tokens[n] for n in at]) == " South Korea Europe"
    done = Extraction(tmp_path / "store", model_folder, [row], [2], positions)
    stream = literal.run_alone(tiny.network(), encoding.tokens)[0][2, at]
    for position, expected in zip(
        positions, [stream.mean(0)[None], stream, stream[-1:]], strict=True
    ):
        assert literal.relative_error(done.vectors(position.name)[:, 0], expected) < 1e-4


def test_a_chat_templates_bos_is_not_averaged_truncated_or_steered(tmp_path):
    folder = tiny.save(tmp_path, tiny.network(max_position_embeddings=24))
    (folder / "chat_template.jinja").write_text(TEMPLATES["gemma"])
    tokenizer = Tokenizer(find_checkpoint(str(folder)), truncate=True)
    short, long = (tokenizer.encode_prompt(text, is_chat=True, room=0) for text in ("x", "x" * 50))
    assert (long.tokens.count(0), long.tokens[0], len(long.tokens)) == (1, 0, 24)
    assert short.tokens[0] == 0
    after_bos = list(range(1, len(short.tokens)))
    for position in map(parse_position, ["mean", "all"]):
        assert tokens_of(short.locate(position)) == after_bos
    assert list(short.edited(Edit("steer", "add", (1,), np.ones(tiny.WIDTH)))) == after_bos


def test_a_text_with_its_own_bos_gets_one_which_truncation_keeps(tmp_path):
    checkpoint = find_checkpoint(str(tiny.save(tmp_path, tiny.network(max_position_embeddings=8))))
    texts = prompts("<s>The city", "The city", "<s>" + "x" * 20)
    own, plain, long = Tokenizer(checkpoint, truncate=True).encode(texts)
    assert (own.tokens, own.body) == (plain.tokens, plain.body)
    assert (long.tokens.count(0), long.tokens[0], len(long.tokens)) == (1, 0, 8)
    assert Tokenizer(checkpoint, is_format_1=True).encode(texts[:1])[0].tokens[:2] == (0, 0)


@pytest.mark.parametrize("name", ["mean", "all", "start", "start:all"])
def test_no_mean_takes_in_the_first_token_where_attention_sinks(name):
    """SmolLM2 has no BOS, and the first token of any text is its sink."""
    tokenizer = Tokenizer(find_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct"))
    three, one = tokenizer.encode([prompt(text, start=text) for text in ("It is so", "It")])
    position = parse_position(name)

    def tokens(encoding, position):
        return tokens_of(encoding.locate(position))

    assert (tokens(three, position), tokens(one, position)) == ([1, 2], [0])
    assert tokens(three, replace(position, with_first=True)) == [0, 1, 2]

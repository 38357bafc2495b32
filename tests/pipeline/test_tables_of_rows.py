"""Prompts, passes and the index as tables, against the objects and loops that they stand for."""

import random
from dataclasses import replace
from datetime import date

import numpy as np
import pytest

from farm.api.resolve import PROMPT_TOKENS, ResolvedModel
from farm.api.sweep import ModelSettings
from farm.errors import FarmError
from farm.models.checkpoints import find_checkpoint
from farm.models.edits import Edit
from farm.models.model import Model
from farm.models.tokens import Tokenizer
from farm.models.trie import in_prefix_order, new_nodes
from farm.pipeline.extraction import ExtractionPlan
from farm.prompt_table import PromptTable, columns_of
from farm.prompts import LAST, Span
from farm.requests import PROMPT_KEY, Contrast, Extract, Scope, Study
from farm.store.index import Index
from farm.store.shards import Shard
from farm.store.storage import Storage
from tests import tiny
from tests.helpers import prompt, prompts


def test_a_table_gives_back_its_prompts():
    given = [prompt(f"Lima {n} é", n, word="Lima") for n in range(5)]
    given[2] = replace(given[2], extra={"day": date(2020, 1, 1), "raw": b"\xff", "none": None})
    table = PromptTable.of(given)
    assert (list(table), table[-1], list(table[1::2])) == (given, given[-1], given[1::2])
    assert columns_of(table, "text", "label").equals(columns_of(given, "text", "label"))
    assert list(PromptTable.joined([PromptTable.of([]), table])) == given
    with pytest.raises(IndexError):
        table[5]


@pytest.mark.parametrize("seed", range(5))
def test_the_index_finds_the_first_shard_that_has_a_key_at_a_layer(tmp_path, seed):
    generator, index = random.Random(seed), Index(Storage(tmp_path), "m")
    keys, layers = list("abcdefgh"), range(1, 6)
    shards = [
        Shard(str(n), generator.sample(keys, 3), tuple(sorted(generator.sample(layers, 2))))
        for n in range(8)
    ]
    for shard in shards:
        index.add(shard)
    wanted = [*keys, "a", "absent"]
    first = {
        (target, layer): shard.name
        for shard in reversed(shards)
        for target, key in enumerate(wanted)
        for layer in shard.layers
        if key in shard.keys
    }
    sources = index.sources(wanted, layers).rows()
    found = [((target, layer), shard) for target, shard, held in sources for layer in held]
    assert sorted(found) == sorted(first.items())
    sets, numbers = index.missing(wanted, layers)
    assert [sets[n] for n in numbers] == [
        tuple(layer for layer in layers if (target, layer) not in first)
        for target in range(len(wanted))
    ]


def test_planned_passes_keep_their_edits_and_count_their_nodes(tmp_path, model_folder):
    model = Model("m", find_checkpoint(str(model_folder)), "float32")
    tokenizer, direction = Tokenizer(model.checkpoint), np.ones(tiny.WIDTH, np.float32)
    texts = [prompt(f"One {n} two three", n, word="two") for n in (1, 2, 11)]
    edits = [Edit("up", "add", (1,), direction, strength, span="word") for strength in (1, 2)]
    asked, applied = zip(*((text, edit) for edit in edits for text in texts), strict=True)
    plan = ExtractionPlan(Extract(asked, [LAST], [2], edits=applied), model, tokenizer)
    (task,) = plan.tasks(Index(Storage(tmp_path), model.key), {})
    expected = {
        (e.tokens, edit.strength, e.edited(edit))
        for e, edit in zip(tokenizer.encode(asked), applied, strict=True)
    }
    assert {(p.tokens, p.edit.strength, p.edited) for p in task.passes} == expected
    assert list(task.passes) == in_prefix_order(task.passes)
    assert task.nodes == sum(new_nodes(list(task.passes)))
    assert {p.key(model.key, *p.reads) for p in task.passes} == set(plan.vectors["last"].keys)


def test_contrasts_may_share_a_prompt_and_come_in_any_order(model_folder):
    model = Model("m", find_checkpoint(str(model_folder)), "float32")
    asked = [prompt(f"It is {word}", n, answer=word) for n, word in enumerate("xyz")]

    def log_odds(*pairs):
        request = Extract(asked, [], [], [Contrast(*pair, "answer") for pair in pairs])
        plan = ExtractionPlan(request, model, Tokenizer(model.checkpoint))
        (task,) = plan.tasks(Index(Storage(model_folder), model.key), {})
        values = {p.key(model.key, *p.answers): p.tokens[-1] for p in task.passes}
        return plan.result(values).log_odds.tolist()

    assert log_odds((2, 0), (0, 1), (1, 2)) == [2, -1, -1]


def test_cached_tokens_are_never_those_of_a_prompt_with_other_spans(model_folder):
    tokenizer = Tokenizer(find_checkpoint(str(model_folder))).with_cache()
    one = prompt("a b", word="a")
    other = replace(one, spans={"word": [Span(2, 3)]})
    first, second = (tokenizer.encode([p])[0] for p in (one, other))
    assert first.span("word") != second.span("word")
    assert tokenizer.encode([replace(other)])[0] is second


@pytest.mark.parametrize(("room", "is_kept"), [(1000, True), (2 * PROMPT_TOKENS + 5, False)])
def test_a_studys_tokens_are_kept_only_if_there_is_room(model_folder, room, is_kept):
    class Two(Study):
        prompts, rounds = prompts("The city", "The river"), None

    resolved = ResolvedModel.of(ModelSettings(name=str(model_folder)))
    tokenizer = resolved.validate_prompts(Two(), room=room).tokenizer
    first, again = (tokenizer.encode(Two.prompts)[0] for _ in range(2))
    assert (first is again) == is_kept


def test_a_number_serves_as_an_id_and_a_fraction_is_no_label():
    scope, numbered = Scope("sweep", "run", "study"), replace(prompt("Lima"), example_id=7)
    (stored,) = scope.with_prompt_ids(columns_of([numbered], *PROMPT_KEY))["prompt_id"]
    assert stored == scope.prompt_id(numbered)
    with pytest.raises(FarmError, match="not a whole number"):
        columns_of([replace(numbered, label=0.7)], "label")

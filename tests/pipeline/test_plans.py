"""What is decided from a whole request, before any of it runs."""

import random
from dataclasses import replace

import pytest

from farm.models.checkpoints import find_checkpoint
from farm.models.model import Model
from farm.models.tokens import Tokenizer
from farm.models.trie import cut
from farm.pipeline import extraction
from farm.pipeline.extraction import ExtractionPlan
from farm.prompts import LAST, Position
from farm.requests import Extract
from farm.store.index import Index
from farm.store.shards import Shard
from farm.store.storage import Storage
from tests.helpers import prompts


@pytest.fixture
def model(model_folder):
    """Of a 13B model's shape."""
    checkpoint = replace(find_checkpoint(str(model_folder)), layers=40, width=5120)
    return Model("m", checkpoint, "bfloat16")


def texts(count, seed=0):
    generator = random.Random(seed)
    return [f"{n} " + "x" * generator.randrange(300, 500) for n in range(count)]


def tasks_of(model, store, asked, layers, positions=(LAST,), stored=()):
    plan = ExtractionPlan(Extract(asked, positions, layers), model, Tokenizer(model.checkpoint))
    index = Index(Storage(store), model.key)
    for task in stored:
        keys = [p.key(model.key, span) for p in task.passes for span in p.reads]
        index.add(Shard("", keys, task.layers))
    return list(plan.tasks(index, {}))


@pytest.mark.parametrize(("layers", "most"), [(1, 1000), (40, 3100)])
def test_a_million_texts_of_500_tokens_make_few_files(layers, most):
    """A fiftieth of them is cut as a part of the whole would be."""
    limits = extraction.shard_limits(500 * 10**6, 4 * 5120 * layers)
    shards = cut([500] * 20_000, [0] * 20_000, [1] * 20_000, *limits)
    assert 50 * len(shards) <= most


def test_a_shard_of_many_tokens_a_text_stays_within_its_bytes(model, tmp_path):
    asked = prompts(*(f"{n}" + "x" * (200 if n % 10 == 0 else 5) for n in range(100)))
    tasks = tasks_of(model, tmp_path, asked, range(1, 41), [Position("all", pool="each")])
    assert max(task.vectors for task in tasks) * 4 * 5120 <= extraction.SHARD_BYTES


def test_texts_that_share_nothing_get_shards_of_like_lengths(model, tmp_path):
    asked = prompts(*texts(400))
    tasks = tasks_of(model, tmp_path, asked, [1])
    lengths = [len(p.tokens) for task in tasks for p in task.passes]
    assert len(tasks) > 5
    assert lengths == sorted(lengths, reverse=True)
    rows = [p.tokens for task in tasks for p in task.passes]
    prefixes = {hash(row[: n + 1]) for row in rows for n in range(len(row))}
    assert sum(task.nodes for task in tasks) == len(prefixes)


def test_packing_and_compiling_follow_the_whole_request_whatever_is_stored(model, tmp_path):
    asked, layers = prompts(*texts(3200)), range(1, 41)
    whole = tasks_of(model, tmp_path, asked, layers)
    assert {task.compiled for task in whole} == {True}
    shuffled = random.Random(1).sample(asked, len(asked))
    (first,) = tasks_of(model, tmp_path, shuffled, layers, stored=whole[1:])
    assert list(first.passes) == list(whole[0].passes)
    (left,) = tasks_of(model, tmp_path, asked, layers, stored=whole[:-1])
    assert (list(left.passes), left.compiled) == (list(whole[-1].passes), True)
    for small in (
        tasks_of(model, tmp_path, asked[:300], layers),
        tasks_of(model, tmp_path, asked, [5]),
    ):
        assert {task.compiled for task in small} == {False}

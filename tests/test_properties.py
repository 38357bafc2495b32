"""What must hold for any input. Examples are seeded, so every run tries the same ones."""

import csv
import json
from dataclasses import asdict, replace
from unittest.mock import patch

import numpy as np
import polars as pl
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import farm
from farm.data.groups import GroupMember, assign_splits
from farm.data.readers import read_table
from farm.models.backends.hf.backend import TransformersBackend
from farm.models.checkpoints import find_checkpoint
from farm.models.edits import Edit
from farm.models.model import Model
from farm.models.network import load_network
from farm.models.passes import Pass
from farm.models.tokens import Tokenizer
from farm.pipeline import extraction
from farm.pipeline.run_tables import Reads
from farm.prompts import LAST, Span
from farm.requests import Extract, Scope
from farm.store.index import Index
from farm.store.runs import Counts, Run
from farm.store.shards import read_vectors, write_shard
from farm.store.storage import Storage
from farm.store.tables import PartWriter
from tests import literal, tiny
from tests.helpers import key_counts, prompts, tables

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

NETWORKS = [tiny.network(case) for case in ("gpt2", "mistral+window", "gemma2+window", "bloom")]
EDIT = Edit("", "add", (1,), np.ones(tiny.WIDTH, np.float32))
# Few pieces, of which some are long, so that prompts share much and outgrow a run of nodes.
PIECES = [(2,), (3,), (4, 5), tuple(range(6, 20)), tuple(range(20, 60))]
SEQUENCES = st.lists(st.sampled_from(PIECES), min_size=1, max_size=5).map(
    lambda pieces: sum(pieces, ())
)


@settings(max_examples=30)
@given(
    st.sampled_from(NETWORKS),
    st.lists(st.tuples(SEQUENCES, st.none() | st.integers(0, 99)), min_size=1, max_size=8),
    st.sampled_from([1, 100, 1000]),
)
def test_any_prompts_through_the_tree_equal_one_at_a_time(network, cases, budget):
    passes = [Pass("", tokens, (Span(len(tokens) - 1, len(tokens)),)) for tokens, _ in cases]
    passes = [
        model_pass
        if at is None
        else replace(model_pass, edit=EDIT, edited=(at % len(model_pass.tokens),))
        for model_pass, (_, at) in zip(passes, cases, strict=True)
    ]
    outputs = TransformersBackend(network, budget).run(passes, [tiny.DEPTH])
    assert len(outputs.passes) == len(passes)
    for model_pass, vector in zip(outputs.passes, outputs.vectors[0], strict=True):
        streams, _ = literal.run_alone(
            network, model_pass.tokens, lambda v: v + 1, (1,), model_pass.edited
        )
        assert literal.relative_error(vector, streams[-1, -1]) < 1e-4


CELLS = st.text(st.sampled_from("ab1 ,;|\t\n\"'\\#=é語😀"), max_size=8)


@given(
    st.lists(st.tuples(CELLS, st.sampled_from(["yes", "no"]), CELLS), min_size=1, max_size=6),
    st.sampled_from([*",;\t|", "jsonl", "parquet"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_table_written_and_read_back_is_the_same(tmp_path_factory, rows, form, encoding):
    header = ["text", "label", "note"]
    records = [dict(zip(header, row, strict=True)) for row in rows]
    path = tmp_path_factory.mktemp("table") / f"t.{form if form.isalpha() else 'csv'}"
    if form == "parquet":
        pl.DataFrame(records).write_parquet(path)
    elif form == "jsonl":
        path.write_text("\n".join(json.dumps(r, ensure_ascii=False) for r in records), encoding)
    else:
        with path.open("w", encoding=encoding, newline="") as file:
            csv.writer(file, delimiter=form).writerows([header, *rows])
    assert [row.cells for row in read_table(path, [["text"], ["label"]], "").records] == records


@given(arrays(np.float32, st.tuples(*[st.integers(1, 5)] * 3)))
def test_any_vectors_written_and_read_back_have_the_same_bits(tmp_path_factory, vectors):
    storage, keys = Storage.create(tmp_path_factory.mktemp("store")), [*"abcde"[: vectors.shape[1]]]
    write_shard(storage, "m", keys, tuple(range(len(vectors))), vectors)
    index = Index(storage, "m")
    for layer, matrix in enumerate(vectors):
        assert read_vectors(storage, index.locate(keys, layer)).tobytes() == matrix.tobytes()


NAMES = st.integers(0, 25).map(str)
MEMBERS = st.lists(st.builds(GroupMember, st.just(""), NAMES, st.none() | NAMES), max_size=30)


@given(MEMBERS, MEMBERS)
def test_no_split_shares_a_group_or_a_text(fitted, tested):
    placed = list(assign_splits(fitted, tested))
    assert (
        placed[: len(fitted)]
        == list(assign_splits(fitted, []))
        == list(assign_splits(fitted[::-1], []))[::-1]
    )
    assert len(set(placed)) == len({place.group for place in placed})
    splits = {}
    for member, (_, split, *_) in zip(fitted, placed, strict=False):
        assert all(splits.setdefault(link, split) == split for link in member.links)
    for member, (_, split, *_) in zip(tested, placed[len(fitted) :], strict=True):
        assert (split == "test") == all(splits.get(link, "test") == "test" for link in member.links)


@settings(max_examples=12)
@given(st.randoms(use_true_random=False))
def test_any_order_of_commits_and_kills_gives_the_same_views(
    tmp_path_factory, model_folder, random
):
    model = Model("m", find_checkpoint(str(model_folder)), "float32")
    backend = TransformersBackend(load_network(model, torch.device("cpu")))
    request = Extract(prompts(*(f"City {n % 17}" for n in range(20))), [LAST], [1, 2])
    with patch.object(extraction, "SHARD_NODES", 8):
        plan = extraction.ExtractionPlan(request, model, Tokenizer(model.checkpoint))

    def views(is_uninterrupted):
        storage = Storage.create(tmp_path_factory.mktemp("store"))
        for is_last in [False] * (0 if is_uninterrupted else random.randint(1, 3)) + [True]:
            run, tasks = (
                Run.start(storage, "s", "{}"),
                list(plan.tasks(Index(storage, model.key), {})),
            )
            if not is_uninterrupted:
                tasks += random.sample(tasks, len(tasks) // 3)
                random.shuffle(tasks)
            for task in tasks if is_last else tasks[: random.randint(0, len(tasks))]:
                extraction.commit_shard(
                    storage, model.key, task.layers, backend.run(task.passes, task.layers)
                )
            if not is_last:
                storage.write_bytes(f"activations/{model.key}/.half.tmp", b"PAR1")
            if not list(plan.tasks(index := Index(storage, model.key), {})):
                reads = Reads(
                    scope := Scope("s", run.run, "study"), model, [(request, plan.result({}))]
                )
                PartWriter(storage, asdict(scope) | {"model": "m"}, "0").write(reads.tables(index))
        run.end(storage, Counts())
        return tables(farm.Store(storage.root), ["activations"]), key_counts(storage.root)

    expected = views(is_uninterrupted=True)
    assert len(expected[0]["activations"]) == 40
    assert views(is_uninterrupted=False) == expected

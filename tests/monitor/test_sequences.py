"""A row's tokens under one key: in the store, in SQL, and from the keys of version 0.1.0."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import numpy as np
import pytest
import torch

import farm
from farm.data.positions import parse_position
from farm.models.checkpoints import find_checkpoint
from farm.models.model import Model
from farm.models.passes import Pass
from farm.models.tokens import Tokenizer
from farm.pipeline import extraction, fit_batches
from farm.pipeline.batch_fitting import BatchFitting
from farm.pipeline.probing import LayerTask, probe_layer
from farm.pipeline.run_tables import Reads
from farm.pipeline.token_keys import adopt_sequences
from farm.probes.attention_training import Attention
from farm.probes.mean_difference import MeanDifference
from farm.prompts import LAST, Span
from farm.requests import Extract, Fit, ProbeLayer, Scope
from farm.store import shards
from farm.store.index import Index
from farm.store.runs import Counts, Run
from farm.store.storage import Storage
from farm.store.tables import PartWriter
from tests import literal, tiny
from tests.helpers import Extraction, prompts

ALL = parse_position("all")
TEXTS = ["The city is in Europe.", "a", "The city", "a", "South Korea or South Africa, it is"]


@pytest.fixture
def plain():
    """Each text's tokens after the first, by layer."""
    return [literal.run_alone(tiny.network(), tiny.tokenizer().encode(t))[0][:, 1:] for t in TEXTS]


@pytest.fixture
def model(model_folder):
    return Model("m", find_checkpoint(str(model_folder)), "float32")


@pytest.fixture
def done(tmp_path, model_folder, monkeypatch):
    monkeypatch.setattr(shards, "ROW_GROUP_BYTES", 4 * tiny.WIDTH * 3)
    monkeypatch.setattr(extraction, "SHARD_NODES", 12)
    return Extraction(tmp_path, model_folder, prompts(*TEXTS), [1, 2], [ALL, LAST])


def test_each_row_has_one_key_and_sql_shows_each_token(done, plain, model):
    expected = np.concatenate(plain, axis=1)
    assert len(done.result.vectors["all"].keys) == len(TEXTS)
    assert literal.relative_error(done.vectors("all"), expected[1:3].swapaxes(0, 1)) < 1e-4
    run = Run.start(done.storage, "s", "{}")
    scope, request = Scope("s", run.run, "t"), Extract(prompts(*TEXTS), [ALL, LAST], [1, 2])
    tables = Reads(scope, model, [(request, done.result)]).tables(done.index)
    PartWriter(done.storage, asdict(scope), "0").write(tables)
    run.end(done.storage, Counts())
    store = farm.Store(done.storage.root)
    rows = store.sql("FROM activations WHERE layer = 2 ORDER BY position, example_id, token")
    assert rows["token"].to_list() == [*(n for p in plain for n in range(p.shape[1])), *[None] * 5]
    assert literal.relative_error(np.stack(rows["vector"][:-5]), expected[2]) < 1e-4
    assert store.verify().is_empty()


def test_vectors_with_a_key_for_each_token_are_reused(tmp_path, model, model_folder, plain):
    storage, tokenizer = Storage.create(tmp_path), Tokenizer(model.checkpoint)
    for number, encoding in enumerate(tokenizer.encode(prompts(*TEXTS))):
        # The last text lacks its last token.
        tokens = range(1, len(encoding.tokens) - (number == 4))
        keys = [Pass("", encoding.tokens).key(model.key, Span(n, n + 1)) for n in tokens]
        shards.write_shard(storage, model.key, keys, (1, 2), plain[number][1:3, : len(keys)] + 1)
    index = Index(storage, model.key)
    plan = extraction.ExtractionPlan(Extract(prompts(*TEXTS), [ALL], [2]), model, tokenizer)
    assert adopt_sequences(storage, model.key, index, list(plan.tasks(index, {})))
    after = Extraction(tmp_path, model_folder, prompts(*TEXTS), [2], [ALL])
    expected = np.concatenate([rows[2] + (n < 4) for n, rows in enumerate(plain)])
    assert after.computed == plain[4].shape[1]
    assert literal.relative_error(after.vectors("all")[:, 0], expected) < 1e-4


def test_a_linear_method_takes_each_token_and_a_gpu_takes_attention(done, plain, monkeypatch):
    monkeypatch.setattr(fit_batches, "LEAST_WORK", 1)
    fitters = {"linear": MeanDifference(), "attention": Attention(seeds=(0,), steps=3)}
    fits = {name: Fit(one, ("x",), (0, 1, 1), (4, 0, 2)) for name, one in fitters.items()}
    request = ProbeLayer(2, {"x": done.result.vectors["all"]}, lambda layer: ({}, layer.fits), fits)
    (batch,) = fit_batches.plan_batches([request], tiny.WIDTH)
    fitting = BatchFitting(torch.device("cpu"), ThreadPoolExecutor(1))
    assert fitting.run(done.storage, batch.task(done.storage, done.index), 1, pytest.fail) == 1
    writer = PartWriter(done.storage, {"run": "r"}, "0")
    fitted, counts = probe_layer(writer, LayerTask.plan(request, done.index))
    assert (counts.probes_fitted, counts.probes_reused) == (1, 1)
    gap = np.concatenate([plain[0][2], plain[2][2]]).mean(0) - plain[4][2].mean(0)
    assert fitted["linear"][0].probe.direction == pytest.approx(gap / np.linalg.norm(gap), abs=1e-4)

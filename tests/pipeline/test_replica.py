"""One load of the weights, for many models and tasks."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

from farm.errors import FarmError, OutOfMemoryError
from farm.models import parity
from farm.models.adapters import checksums
from farm.models.checkpoints import find_checkpoint, find_tuning
from farm.models.model import Model
from farm.models.network import load_network
from farm.models.passes import Pass
from farm.models.reference import CheckPrompts
from farm.models.tokens import Tokenizer
from farm.pipeline import extraction
from farm.pipeline import replica as replicas
from farm.pipeline.extraction import ShardTask
from farm.pipeline.replica import Replica
from farm.pipeline.writers import Writers, writer_count
from farm.prompts import Span
from farm.store.index import Index
from farm.store.shards import read_vectors
from farm.store.storage import Storage
from farm.util.hashing import digest
from tests import literal, tiny
from tests.helpers import prompts
from tests.quirky.test_tuning import FULL, LORA, plan_of, train

TOKENS = (3, 4, 5, 6)


def task_of(*tokens):
    return ShardTask([Pass("row", tokens, (Span(len(tokens) - 1, len(tokens)),))], (3,), 1, False)


class ReplicaHarness:
    def __init__(self, store):
        self.storage, self.replica, self.loads = Storage.create(store), Replica(gpus=0), 0

    def open(self, model):
        encodings = Tokenizer(model.checkpoint).encode(prompts("The city", "The end"))
        check_prompts = CheckPrompts.of(encodings, model.checkpoint)
        self.loads += self.replica.open(
            self.storage, model, check_prompts, torch.get_num_threads()
        )[0]

    def vector(self, model):
        self.open(model)
        keys = self.replica.extract(task_of(*TOKENS)).result().shards[0].keys
        return read_vectors(self.storage, Index(self.storage, model.key).locate(keys, 3))[0]

    def fine_tune(self, plan):
        self.open(plan.base)
        self.replica.start_tuning(plan)
        while self.replica.train() < plan.schedule.steps:
            pass
        return plan.result(self.storage, "tuned").model


@pytest.fixture
def harness(tmp_path):
    return ReplicaHarness(tmp_path / "store")


@pytest.fixture
def base(model_folder):
    return Model("m", find_checkpoint(str(model_folder)), "float32")


def plain_vector(adapter=None, network=None):
    network = network or tiny.network()
    if adapter:
        network = PeftModel.from_pretrained(network, adapter).get_base_model()
    return literal.run_alone(network, TOKENS)[0][3, -1]


def test_fine_tunes_and_their_extractions_share_one_load_and_leave_it_as_it_was(
    harness, base, model_folder, tmp_path
):
    harness.replica.preload(base)
    clean = harness.vector(base)
    plans = [plan_of(model_folder, replace(LORA, steps=steps)) for steps in (3, 5)]
    tuned = [harness.fine_tune(plan) for plan in plans]
    assert tuned[1].key == train(tmp_path / "alone", plans[1]).model.key
    for model in (*tuned, tuned[0]):
        expected = plain_vector(model.tuning.source)
        assert literal.relative_error(harness.vector(model), expected) < 1e-5
        assert literal.relative_error(clean, expected) > 1e-3
    np.testing.assert_array_equal(harness.vector(base), clean)
    assert harness.loads == 1


def test_checksums_see_one_bit_and_not_the_number_of_threads():
    layer, threads = torch.nn.Linear(1001, 1001, dtype=torch.bfloat16), torch.get_num_threads()
    before = checksums(layer)
    try:
        torch.set_num_threads(threads + 1)
        assert checksums(layer) == before
    finally:
        torch.set_num_threads(threads)
    layer.weight.data.view(torch.int16)[5, 5] ^= 1
    assert checksums(layer) != before


def test_base_weights_are_reloaded_after_a_full_fine_tune(harness, base, model_folder, tmp_path):
    clean, full = harness.vector(base), plan_of(model_folder, replace(FULL, steps=2))
    harness.fine_tune(plan_of(model_folder, replace(LORA, steps=1)))
    assert harness.fine_tune(full).key == train(tmp_path / "alone", full).model.key
    np.testing.assert_array_equal(harness.vector(base), clean)
    assert harness.loads == 2


@pytest.mark.parametrize(
    "options",
    [{"bias": "all"}, {"modules_to_save": ["input_layernorm"]}, {"init_lora_weights": "pissa"}],
    ids=lambda options: next(iter(options)),
)
def test_an_adapter_that_changes_other_weights_never_reaches_the_next_model(
    harness, tmp_path, options
):
    def network():
        return tiny.network(attention_bias=True)

    base = Model("m", find_checkpoint(str(tiny.save(tmp_path / "base", network()))), "float32")
    tuned = get_peft_model(network(), LoraConfig(r=2, target_modules=["v_proj"], **options))
    for weight in tuned.parameters():
        weight.data += 0.1 * weight.requires_grad
    tuned.save_pretrained(tmp_path / "adapter")
    adapted = replace(base, tuning=find_tuning(str(tmp_path / "adapter"), base.checkpoint))
    clean, expected = harness.vector(base), plain_vector(tmp_path / "adapter", network())
    assert literal.relative_error(harness.vector(adapted), expected) < 1e-5
    np.testing.assert_array_equal(harness.vector(base), clean)


def test_an_adapter_on_a_tied_head_leaves_the_embeddings_alone(harness, tmp_path):
    def network():
        return tiny.network(tie_word_embeddings=True)

    base = Model("m", find_checkpoint(str(tiny.save(tmp_path / "base", network()))), "float32")
    config = LoraConfig(r=2, target_modules=["lm_head", "v_proj"], init_lora_weights=False)
    get_peft_model(network(), config).save_pretrained(tmp_path / "adapter")
    tuning = find_tuning(str(tmp_path / "adapter"), base.checkpoint)
    adapted, expected = replace(base, tuning=tuning), plain_vector(tmp_path / "adapter", network())
    assert literal.relative_error(harness.vector(adapted), expected) < 1e-5

    def error(model):
        alone = plain_vector(network=load_network(model, torch.device("cpu")))
        return literal.relative_error(alone, expected)

    assert error(adapted) < 1e-5
    # What version 0.1.0 stored is never reused, and the probes that it fitted keep their vectors.
    assert adapted.key != digest(base.checkpoint.commit, "float32", "transformers", tuning.commit)
    assert error(replace(base, tuning=replace(tuning, is_always_merged=True))) > 0.01


def test_old_weights_are_freed_before_new_ones_load(harness, base, tmp_path, monkeypatch):
    alive, load = weakref.WeakSet(), replicas.load_network

    def watched(*arguments):
        assert not alive
        network = load(*arguments)
        alive.add(network.lm_head.weight)
        return network

    monkeypatch.setattr(replicas, "load_network", watched)
    folder = tiny.save(tmp_path / "other", tiny.network(seed=1))
    harness.vector(base)
    other = harness.vector(Model("other", find_checkpoint(str(folder)), "float32"))
    assert literal.relative_error(other, plain_vector(network=tiny.network(seed=1))) < 1e-5
    assert harness.loads == 2


def test_a_check_with_no_room_beside_the_model_runs_on_the_cpu(base, monkeypatch):
    devices, check = [], parity.check_transformers

    def crowded(model, device, *rest):
        devices.append(device)
        if device == "balanced":
            raise OutOfMemoryError("It does not fit.")
        return check(model, device, *rest)

    monkeypatch.setattr(parity, "check_transformers", crowded)
    check_prompts = CheckPrompts.of(
        Tokenizer(base.checkpoint).encode(prompts("A")), base.checkpoint
    )
    assert parity.trees_are_safe(base, "balanced", check_prompts.passes) == (True, "")
    assert devices == ["balanced", torch.device("cpu")]


def test_extraction_continues_while_a_shard_is_written(harness, base, monkeypatch):
    may_write, write = threading.Event(), extraction.write_shard
    monkeypatch.setattr(extraction, "write_shard", lambda *a: may_write.wait(60) and write(*a))
    harness.open(base)
    written = [harness.replica.extract(task_of(3, 4, n)) for n in range(5)]
    assert not any(future.done() for future in written)
    may_write.set()
    assert len({future.result().shards[0].name for future in written}) == 5


def test_a_nan_is_named_from_a_writers_thread_and_never_stored(harness, tmp_path):
    network = tiny.network()
    network.model.embed_tokens.weight.data[9] = float("nan")
    harness.open(Model("m", find_checkpoint(str(tiny.save(tmp_path / "m", network))), "float32"))
    with pytest.raises(FarmError, match=r"^row: the model gives NaN"):
        harness.replica.extract(task_of(3, 9)).result()
    assert not harness.storage.walk("activations")


def test_shards_that_wait_to_be_written_stay_within_the_budget():
    writers, lock, held, peaks = Writers(2), threading.Lock(), [], []

    def submit(number):
        size = int(writers.budget * (1.5 if number == 20 else 0.3))

        def write():
            threading.Event().wait(0.02)
            with lock:
                held.remove(size)
            return 1 / (number - 7)

        def launch():
            if number == 11:
                raise KeyError(number)
            with lock:
                held.append(size)
                peaks.append(list(held))
            return write

        return writers.submit(size, launch).result()

    with ThreadPoolExecutor(8) as callers:
        results = [callers.submit(submit, number) for number in range(40)]
    assert [n for n, future in enumerate(results) if future.exception()] == [7, 11]
    assert all(sum(sizes) <= writers.budget or len(sizes) == 1 for sizes in peaks)
    assert max(map(len, peaks)) == 3


def test_the_writer_count_follows_the_core_count():
    assert [*map(writer_count, (1, 2, 4, 16, 64))] == [1, 1, 3, 12, 12]

"""From prompts to Parquet and back."""

import random
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import farm
from farm.errors import FarmError
from farm.pipeline import extraction
from farm.prompts import LAST, Position
from farm.studies.truth_judgment.datasets import geography
from farm.studies.truth_judgment.recipe import FITTERS
from farm.studies.truth_judgment.samples import render
from tests import literal, tiny
from tests.helpers import Extraction, contents, prompts, write_sweep

LAYERS = range(1, tiny.DEPTH + 1)
TEXTS = ["a", "The city", "The city is", "The city is in Europe.", "South", "Korea is a city"]
FAMILIES = ["gpt2", "gpt_neox", "llama", "mistral+window", "qwen2", "qwen3", "gemma"]


def study_prompts():
    source = geography.load(2)
    return [
        prompt
        for sample in source.samples
        for prompt in render("geography", source.wording, sample)
    ]


def plain_vectors(name, inputs):
    network = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    runs = (literal.run_alone(network, tokenizer.encode(prompt.text)) for prompt in inputs)
    return np.stack([streams[1:, -1] for streams, _ in runs])


@pytest.mark.parametrize(
    "case", [*FAMILIES, "gemma2+window", "gemma3_text+window", "olmo", "olmo2"]
)
def test_stored_vectors_equal_plain_transformers(case, tmp_path):
    folder, inputs = tiny.save(tmp_path / "model", tiny.network(case)), study_prompts()
    stored = Extraction(tmp_path / "store", folder, inputs, LAYERS).vectors()
    assert literal.relative_error(stored, plain_vectors(folder, inputs)) < 1e-4


def test_stored_vectors_of_a_pretrained_model_equal_plain_transformers(tmp_path):
    name, inputs = "HuggingFaceTB/SmolLM2-135M-Instruct", study_prompts()
    stored = Extraction(tmp_path, name, inputs, range(1, 31)).vectors()
    assert literal.relative_error(stored, plain_vectors(name, inputs)) < 1e-4


def test_vectors_are_matched_to_rows_by_key(tmp_path, model_folder, monkeypatch):
    monkeypatch.setattr(extraction, "SHARD_NODES", 8)
    for seed in range(2):
        texts = TEXTS * 2
        random.Random(seed).shuffle(texts)
        done = Extraction(tmp_path, model_folder, prompts(*texts), LAYERS)
        assert done.computed == (0 if seed else len(TEXTS) * tiny.DEPTH)
        expected = plain_vectors(model_folder, prompts(*texts))
        assert literal.relative_error(done.vectors(), expected) < 1e-4
    assert len(list(tmp_path.glob("activations/*/*.parquet"))) > 1


def test_only_what_determines_a_vector_makes_it_stale(tmp_path):
    folder, inputs = tiny.save(tmp_path / "model"), prompts(*TEXTS)

    def computed(inputs, layers=(1,), **options):
        return Extraction(tmp_path / "store", folder, inputs, layers, **options).computed

    assert computed(inputs) == len(TEXTS)
    assert computed([replace(prompt, label=1, dataset="other") for prompt in inputs]) == 0
    # These have as many tokens as each other, and the same last one.
    texts = ["1 is a city", "2 is a city"]
    first, other = map(tiny.tokenizer().encode, texts)
    assert (len(first), first[-1]) == (len(other), other[-1])
    assert [computed(prompts(*TEXTS, text)) for text in texts] == [1, 1]
    assert computed(prompts(*(f"Say: {text}" for text in TEXTS))) == len(TEXTS)
    assert computed(inputs, layers=[1, 2]) == len(TEXTS)
    assert computed(inputs[1:4], positions=[LAST, Position("mean", pool="mean")]) == 3
    assert computed(inputs, dtype="bfloat16") == len(TEXTS)
    tiny.save(folder, tiny.network(seed=1))
    assert computed(inputs) == len(TEXTS)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_huge_channel_is_stored_exactly_and_leaves_probes_finite(tmp_path, dtype):
    network = tiny.network()
    network.model.embed_tokens.weight.data[tiny.tokenizer().convert_tokens_to_ids("x"), 0] = 1e5
    folder = tiny.save(tmp_path / "model", network)
    inputs = prompts(*(f"{n} is {verdict}" for n in range(20) for verdict in "xy"))
    vectors = Extraction(tmp_path / "store", folder, inputs, [0, 2], dtype=dtype).vectors()
    embeddings = network.model.embed_tokens.weight.detach().to(getattr(torch, dtype)).float()
    last_tokens = [tiny.tokenizer().encode(prompt.text)[-1] for prompt in inputs]
    np.testing.assert_array_equal(vectors[:, 0], embeddings[last_tokens])
    assert vectors[::2, :, 0].min() > 9e4
    sides = torch.tensor(vectors[::2, 1]), torch.tensor(vectors[1::2, 1])
    for fitter in FITTERS.values():
        candidates = fitter(sides, torch.arange(20) % 2, 0)
        assert candidates
        assert candidates[0].probe(*sides).isfinite().all()


def test_a_shard_is_plain_parquet_with_a_row_group_for_each_layer(tmp_path, model_folder):
    Extraction(tmp_path, model_folder, prompts(*TEXTS), LAYERS)
    (shard,) = map(pq.ParquetFile, tmp_path.glob("activations/*/*.parquet"))
    groups = [shard.read_row_group(n)["layer"].to_pylist() for n in range(shard.num_row_groups)]
    assert groups == [[layer] * len(TEXTS) for layer in LAYERS]
    assert "BYTE_STREAM_SPLIT" in shard.metadata.row_group(0).column(2).encodings


def test_a_damaged_shard_is_named_and_never_read_as_numbers(tmp_path, model_folder):
    done = Extraction(tmp_path, model_folder, prompts(*TEXTS), [1])
    (shard,) = tmp_path.glob("activations/*/*.parquet")
    data = bytearray(shard.read_bytes())
    data[pq.read_metadata(shard).row_group(0).column(2).data_page_offset + 300] ^= 1
    shard.write_bytes(data)
    with pytest.raises(FarmError, match=shard.name):
        done.vectors()


def test_a_plan_leaves_even_a_damaged_store_as_it_is(tmp_path, model_folder):
    Extraction(tmp_path / "store", model_folder, prompts(*TEXTS), [1])
    next(tmp_path.glob("store/activations/*/*.parquet")).write_bytes(b"")
    before = contents(tmp_path / "store")
    sweep = write_sweep(tmp_path / "sweep.yaml", [model_folder], store="store")
    assert farm.plan(sweep, gpu=False)["vectors_stored"].item() == 0
    assert contents(tmp_path / "store") == before

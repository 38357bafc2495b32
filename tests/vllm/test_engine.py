"""A real vLLM engine against plain transformers, one prompt at a time."""

from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import farm
from farm.models.backends.vllm.engine import VllmBackend
from farm.models.checkpoints import find_checkpoint, find_tuning
from farm.models.edits import Edit
from farm.models.model import Model
from farm.models.parity import open_vllm
from farm.models.passes import Pass
from farm.models.reference import check_pass
from farm.models.tokens import Tokenizer
from farm.prompts import Span
from tests import literal, tiny
from tests.helpers import command, prompts, write_sweep

pytestmark = pytest.mark.skipif(not find_spec("vllm"), reason="`make test-vllm` runs these")

SMOL = "HuggingFaceTB/SmolLM2-135M"
# Longer than a block of the prefix cache, on a CPU too.
PREFIX = "".join(f"Note {n} says that Lima is in Peru. " for n in range(16))


def passes_of(checkpoint):
    """Clean and edited passes of the same tokens, so that a cache could leak either way."""
    texts = ("Yes", "Lima is in Peru.", f"{PREFIX}It is correct.", f"{PREFIX}It is incorrect.")
    clean = [
        Pass(each.name, each.tokens, (Span(n - 1, n), Span(n // 3, n)), (Span(n - 3, n),) * (n > 3))
        for each in Tokenizer(checkpoint).encode(prompts(*texts))
        for n in [len(each.tokens)]
    ]
    direction = np.random.default_rng(0).normal(size=checkpoint.width).astype(np.float32)
    edits = [Edit("", "add", (0, 1), direction), Edit("", "reflect", (2,), direction)]
    places = [(3, 4), (5,)]
    return clean + [
        replace(p, edit=e, edited=at) for p in clean[2:] for e in edits for at in places
    ]


def assert_agrees(model, network, gpus):
    # Before the engine, which patches the classes of architectures that it takes from transformers.
    passes, alone = passes_of(model.checkpoint), {}
    for one in passes:
        edit = (
            (lambda v, e=one.edit: e(v[None])[0], one.edit.layers, one.edited) if one.edit else ()
        )
        alone[one] = literal.run_alone(network, one.tokens, *edit)
    engine = VllmBackend(model, gpus=gpus, longest=500)
    for _ in range(2):
        outputs = engine.run(passes, range(model.checkpoint.layers + 1))
    vectors, log_probs = [], []
    for one in outputs.passes:
        streams, logs = alone[one]
        vectors += [streams[:, start:stop].mean(axis=1) for start, stop in one.reads]
        log_probs += [literal.log_prob(logs, one.tokens, *span) for span in one.answers]
    error = literal.relative_error(outputs.vectors, np.stack(vectors, axis=1))
    print(f"largest relative error: {error:.1e}")
    assert len(outputs.passes) == len(passes)
    assert error < 1e-4
    assert outputs.log_probs == pytest.approx(log_probs, rel=1e-4)


@pytest.mark.parametrize("adapted", [False, True], ids=["plain", "adapter"])
def test_smollm2_agrees_clean_and_edited(tmp_path, adapted):
    model = Model("m", find_checkpoint(SMOL), "float32", "vllm")
    network = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    if adapted and torch.cuda.is_available():
        pytest.skip("on a GPU, vLLM has no float32 adapters")
    if adapted:
        torch.manual_seed(0)
        config = LoraConfig(r=4, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)
        (tuned := get_peft_model(network, config)).save_pretrained(tmp_path)
        model = replace(model, tuning=find_tuning(str(tmp_path), model.checkpoint))
        network = tuned.get_base_model()
    assert_agrees(model, network, gpus=1)


@pytest.mark.parametrize(("case", "ranks"), [("llama", 2), ("gpt_neox", 1)])
def test_tensor_parallel_ranks_and_blocks_that_keep_one_stream(tmp_path, case, ranks):
    if 0 < torch.cuda.device_count() < ranks:
        pytest.skip(f"it needs {ranks} GPUs")
    shape = {"hidden_size": 128, "intermediate_size": 128, "max_position_embeddings": 1024}
    network = tiny.network(case, **shape | ({"head_dim": 32} if case == "llama" else {}))
    model = Model("m", find_checkpoint(str(tiny.save(tmp_path, network))), "float32", "vllm")
    assert_agrees(model, network, gpus=ranks)


def test_an_adapter_in_bfloat16_passes_a_runs_own_check(tmp_path):
    config = LoraConfig(
        r=4, lora_alpha=1, target_modules=["v_proj", "up_proj"], init_lora_weights=False
    )
    get_peft_model(AutoModelForCausalLM.from_pretrained(SMOL), config).save_pretrained(tmp_path)
    checkpoint = find_checkpoint(SMOL)
    model = Model("m", checkpoint, "bfloat16", "vllm", find_tuning(str(tmp_path), checkpoint))
    samples = [*map(check_pass, Tokenizer(checkpoint).encode(prompts("It is so", PREFIX)))]
    engine = open_vllm(model, samples, gpus=1, longest=500)
    assert (engine.run(samples, [30]).log_probs < 0).all()


def test_a_whole_sweep_gives_the_numbers_of_transformers(tmp_path):
    models = [
        {"name": SMOL, "label": b, "backend": b, "dtype": "float32"}
        for b in ("vllm", "transformers")
    ]
    study = {"samples": 40, "methods": "mean-diff", "layers": [12, 18]}
    study["intervene"] = {"strengths": 4, "samples": 10}
    result = command("farm", "run", write_sweep(tmp_path / "s.yaml", models, study, store="store"))
    assert result.returncode == 0, result.stderr
    store = farm.Store(tmp_path / "store")
    ours, theirs = (store.activations(layer=18, model=m["label"])[0] for m in models)
    assert literal.relative_error(ours, theirs) < 1e-4
    for rows in (
        "score FROM scores JOIN probes p USING (probe_id) WHERE model = ? AND method = 'lm-head' "
        "ORDER BY trained_on, example_id, variant",
        "effect_raw FROM interventions WHERE model = ? ORDER BY method, variant, layer, label",
    ):
        ours, theirs = (store.sql(f"SELECT {rows}", [m["label"]]).to_numpy() for m in models)
        assert len(ours) > 0
        assert ours == pytest.approx(theirs, abs=2e-3)

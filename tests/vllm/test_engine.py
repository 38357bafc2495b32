"""A real vLLM engine against plain transformers, one prompt at a time."""

from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import polars as pl
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import farm
from farm.errors import FarmError
from farm.models.backends.vllm import worker
from farm.models.backends.vllm.engine import VllmBackend
from farm.models.checkpoints import find_checkpoint, find_tuning
from farm.models.edits import Edit
from farm.models.model import Model
from farm.models.parity import open_vllm
from farm.models.passes import Pass
from farm.models.reference import make_check_pass
from farm.models.tokens import Tokenizer
from farm.prompts import Span
from tests import literal, tiny
from tests.helpers import brief_edits, buried_rows, command, prompts, write_jsonl, write_sweep
from tests.monitor.made_up import exported

pytestmark = [
    pytest.mark.skipif(not find_spec("vllm"), reason="`make test-vllm` runs these"),
    pytest.mark.usefixtures("spawned_ranks"),
]

SMOL = "HuggingFaceTB/SmolLM2-135M"
# Longer than a block of the prefix cache, on a CPU too.
PREFIX = "".join(f"Note {n} says that Lima is in Peru. " for n in range(16))
WIDE = {"hidden_size": 128, "intermediate_size": 128, "max_position_embeddings": 1024}


def passes_of(checkpoint):
    """Clean and edited passes of the same tokens, so that a cache could leak either way."""
    texts = ("Yes", "Lima is in Peru.", f"{PREFIX}It is correct.", f"{PREFIX}It is incorrect.")
    clean = [
        Pass(
            encoding.name,
            encoding.tokens,
            (Span(n - 1, n), Span(n // 3, n)),
            (Span(n - 3, n),) * (n > 3),
        )
        for encoding in Tokenizer(checkpoint).encode(prompts(*texts))
        for n in [len(encoding.tokens)]
    ]
    direction = np.random.default_rng(0).normal(size=checkpoint.width).astype(np.float32)
    edits = [Edit("", "add", (0, 1), direction), Edit("", "reflect", (2,), direction)]
    places = [(3, 4), (5,)]
    return clean + [
        replace(p, edit=e, edited=at) for p in clean[2:] for e in edits for at in places
    ]


def tiny_model(folder, case="llama", ranks=1, **changes):
    """With heads as wide as vLLM's attention needs."""
    if 0 < torch.cuda.device_count() < ranks:
        pytest.skip(f"it needs {ranks} GPUs")
    network = tiny.network(
        case, **WIDE | ({} if case == "gpt_neox" else {"head_dim": 32}) | changes
    )
    return Model("m", find_checkpoint(str(tiny.save(folder, network))), "float32", "vllm"), network


def open_checked(model, gpus=1):
    check_passes = [
        *map(make_check_pass, Tokenizer(model.checkpoint).encode(prompts("It is so", PREFIX)))
    ]
    return open_vllm(model, check_passes, gpus=gpus, longest=500), check_passes


def assert_agrees(model, network, gpus):
    # Before the engine, which patches the classes of architectures that it takes from transformers.
    passes, alone = passes_of(model.checkpoint), {}
    for forward_pass in passes:
        edit, at = forward_pass.edit, forward_pass.edited
        change = (lambda v, e=edit: e(v[None])[0], edit.layers, at) if edit else ()
        alone[forward_pass] = literal.run_alone(network, forward_pass.tokens, *change)
    engine = VllmBackend(model, gpus=gpus, longest=500)
    for _ in range(2):
        outputs = engine.run(passes, range(model.checkpoint.layers + 1))
    vectors, log_probs = [], []
    for forward_pass in outputs.passes:
        streams, logs = alone[forward_pass]
        vectors += [streams[:, start:stop].mean(axis=1) for start, stop in forward_pass.reads]
        log_probs += [
            literal.log_prob(logs, forward_pass.tokens, *span) for span in forward_pass.answers
        ]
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
    assert_agrees(*tiny_model(tmp_path, case, ranks), gpus=ranks)


def test_a_multimodal_wrapper_runs_its_language_model(tmp_path):
    """Idefics 3, which vLLM imports without torchvision. Its tower is as deep as its text model."""
    text = tiny.config("llama", **WIDE, head_dim=32).to_dict()
    config = AutoConfig.for_model("idefics3", text_config=text, vision_config=dict(tiny.TOWER))
    network = tiny.randomised(AutoModelForImageTextToText, config)
    model = Model("m", find_checkpoint(str(tiny.save(tmp_path, network))), "float32", "vllm")
    assert_agrees(model, network, gpus=1)


@pytest.mark.parametrize("case", ["gemma3+window", "mistral3+window", "qwen3_vl"])
def test_wrappers_that_vllm_imports_with_torchvision(tmp_path, case):
    pytest.importorskip("torchvision")
    assert_agrees(*tiny_model(tmp_path, case), gpus=1)


def test_after_its_check_on_two_ranks_an_engine_answers_with_every_block(tmp_path):
    model, network = tiny_model(tmp_path, ranks=2)
    assert model.checkpoint.check_blocks < model.checkpoint.layers
    engine, (short, _) = open_checked(model, gpus=2)
    logs = literal.run_alone(network, short.tokens)[1]
    expected = literal.log_prob(logs, short.tokens, *short.answers[0])
    assert engine.run([short], []).log_probs == pytest.approx([expected], rel=1e-4)


def test_a_runs_check_catches_an_unreduced_block_beyond_those_it_compares(tmp_path, monkeypatch):
    model, _ = tiny_model(tmp_path, ranks=2, num_hidden_layers=4)
    assert model.checkpoint.check_blocks == 2
    monkeypatch.setenv("UNREDUCED_BLOCK", "2")
    with pytest.raises(FarmError, match=r"ranks differ by .* at layer 3"):
        open_checked(model, gpus=2)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_runs_check_catches_wrong_answers(tmp_path, monkeypatch, dtype):
    answer = worker.Hooks._answer
    monkeypatch.setattr(
        worker.Hooks, "_answer", lambda self, net, args, normed: answer(self, net, args, 2 * normed)
    )
    with pytest.raises(FarmError, match="differ from plain transformers"):
        open_checked(replace(tiny_model(tmp_path)[0], dtype=dtype))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_runs_check_catches_edits_that_the_next_block_never_sees(tmp_path, monkeypatch, dtype):
    visit = worker.Hooks._visit
    monkeypatch.setattr(
        worker.Hooks,
        "_visit",
        lambda self, n, parts: visit(self, n, [p.clone() for p in parts] if n == 1 else parts),
    )
    with pytest.raises(FarmError, match="edited at layer 1"):
        open_checked(replace(tiny_model(tmp_path)[0], dtype=dtype))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_failed_start_names_its_cause(tmp_path, ranks):
    model, _ = tiny_model(tmp_path, ranks=ranks)
    weights = tmp_path / "model.safetensors"
    save_file(load_file(weights) | {"model.stray.weight": torch.ones(1)}, weights)
    with pytest.raises(FarmError, match=r"does not start with m \(ValueError: .*stray"):
        VllmBackend(model, gpus=ranks, longest=500)


def test_an_adapter_in_bfloat16_passes_a_runs_own_check(tmp_path):
    config = LoraConfig(
        r=4, lora_alpha=1, target_modules=["v_proj", "up_proj"], init_lora_weights=False
    )
    get_peft_model(AutoModelForCausalLM.from_pretrained(SMOL), config).save_pretrained(tmp_path)
    checkpoint = find_checkpoint(SMOL)
    model = Model("m", checkpoint, "bfloat16", "vllm", find_tuning(str(tmp_path), checkpoint))
    engine, check_passes = open_checked(model)
    assert (engine.run(check_passes, [30]).log_probs < 0).all()


def test_a_whole_sweep_gives_the_numbers_of_transformers(tmp_path):
    models = [
        {"name": SMOL, "label": b, "backend": b, "dtype": "float32"}
        for b in ("vllm", "transformers")
    ]
    study = {"samples": 40, "methods": "mean-diff", "layers": [12, 18]}
    study["intervene"] = brief_edits(4)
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


def test_a_corpus_gets_the_scores_of_transformers_for_every_token(tmp_path):
    probe, rows = exported(tmp_path / "probe", SMOL, "attention"), buried_rows(12)
    path, out = write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "out"
    result = command("farm", "score", probe, path, "--out", out, "--backend", "vllm", "--tokens")
    assert result.returncode == 0, result.stderr
    ours = pl.read_parquet(out / "*.parquet")["token_scores"].explode().drop_nulls()
    theirs = farm.Probe.load(probe).score_file(path, tokens=True)["token_scores"]
    assert ours.to_numpy() == pytest.approx(theirs.explode().drop_nulls().to_numpy(), abs=1e-3)

"""Fine-tuning against a plain loop, and as a stage that is stored and resumed."""

import json
import re
import shutil
from dataclasses import astuple, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from farm.api.resolve import ResolvedModel
from farm.api.sweep import ModelSettings
from farm.errors import FarmError
from farm.models.backends.hf.backend import TransformersBackend
from farm.models.checkpoints import find_checkpoint, find_tuning
from farm.models.model import Model, Schedule
from farm.models.network import load_network
from farm.models.passes import Pass
from farm.models.tokens import Tokenizer
from farm.models.training import Training, learning_rate
from farm.pipeline import tuning
from farm.pipeline.tuning import TuningJob, TuningPlan, fetch_fine_tune
from farm.prompts import Span
from farm.requests import FineTune
from farm.store.storage import Storage
from farm.util.hashing import digest
from tests import literal, tiny
from tests.helpers import prompt

CPU = torch.device("cpu")
LORA = Schedule("lora", steps=12, lr=1e-2, batch=4, rank=2, alpha=4, targets="published")
FULL = replace(LORA, method="full", lr=1e-3)


def rows(answers="xy"):
    return [
        prompt(f"{n * 37} is {answers[n % 2]}z", answer=f"{answers[n % 2]}z") for n in range(10)
    ]


def plan_of(folder, schedule=LORA, taught=None, held_out=None, dtype="float32"):
    base = Model("base", find_checkpoint(str(folder)), dtype)
    request = FineTune("tuned", schedule, taught or rows(), held_out or rows(), "answer")
    return TuningPlan.of(request, base, Tokenizer(base.checkpoint))


def train(store, plan):
    folder = Storage.create(store)
    job = TuningJob(folder, plan, load_network(plan.base, CPU))
    while job.advance() < plan.schedule.steps:
        pass
    return plan.result(folder, "tuned")


def loss(network, passes):
    logits = torch.stack([network(torch.tensor([p.tokens[:-1]])).logits[0, -1] for p in passes])
    return torch.nn.functional.cross_entropy(logits, torch.tensor([p.tokens[-1] for p in passes]))


def test_the_rate_rises_for_15_percent_of_the_steps_and_falls_to_nothing():
    rates = [learning_rate(replace(LORA, steps=20, lr=1), step) for step in range(20)]
    assert rates == pytest.approx([1 / 3, 2 / 3, 1, *(n / 17 for n in range(17, 0, -1))])


def test_a_stored_fine_tune_that_has_changed_is_refused_and_kept(root, model_folder):
    plan = plan_of(model_folder, replace(LORA, steps=1))
    tuned, folder = train(root, plan).model, Storage(root)
    extra = f"{plan.name}/{tuned.tuning.commit}/tokenizer.json"
    folder.write_bytes(extra)
    before = [entry.name for entry in folder.walk()]
    with pytest.raises(FarmError, match=f"has changed .* delete .*{plan.name} to train it again"):
        fetch_fine_tune(folder, tuned)
    assert [entry.name for entry in folder.walk()] == before
    folder.delete(extra)
    assert load_network(fetch_fine_tune(folder, tuned), CPU).config.model_type == "llama"


def test_full_fine_tuning_equals_a_plain_loop_on_the_first_answer_token(model_folder):
    plan = plan_of(model_folder, replace(FULL, steps=4, batch=10))
    assert tiny.tokenizer().decode(plan.rows[1].tokens[1:]) == "37 is y"
    ours, plain = tiny.network(), tiny.network()
    training = Training(ours, plan.schedule, plan.rows, plan.held_out)
    optimiser = torch.optim.AdamW(plain.parameters(), betas=(0.9, 0.95), weight_decay=0.1)
    for step in range(4):
        training.advance()
        optimiser.zero_grad()
        loss(plain, plan.rows).backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1)
        optimiser.param_groups[0]["lr"] = learning_rate(plan.schedule, step)
        optimiser.step()
    assert training.history[-1] == (4, pytest.approx(loss(plain, plan.rows).item(), rel=1e-4))
    assert training.history[-1][1] < training.history[0][1] - 0.1


@pytest.mark.parametrize("schedule", [LORA, FULL], ids=["lora", "full"])
def test_the_best_checkpoint_is_kept_and_loads_as_others_would_load_it(
    tmp_path, model_folder, schedule
):
    """What it is taught contradicts the held-out rows, so their loss turns upwards."""
    schedule = replace(schedule, steps=40, lr=schedule.lr * 5)
    plan = plan_of(model_folder, schedule, held_out=rows("yx"))
    tuned = train(tmp_path, plan)
    assert list(tuned.losses) == [1, 2, 4, 8, 16, 32, 40]
    assert min(tuned.losses.values()) < tuned.losses[40] - 0.01

    source = tuned.model.tuning.source
    if schedule.method == "lora":
        plain = PeftModel.from_pretrained(tiny.network(), source).get_base_model()
        adapted = {name.split(".")[-3] for name in load_file(f"{source}/adapter_model.safetensors")}
        assert adapted == {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "down_proj"}
    else:
        plain = AutoModelForCausalLM.from_pretrained(source)
    assert loss(plain, plan.held_out).item() == pytest.approx(min(tuned.losses.values()), rel=1e-4)

    elsewhere = find_tuning(source, plan.base.checkpoint)
    assert elsewhere == tuned.model.tuning
    read = Pass("", (3, 4, 5), reads=(Span(2, 3),))
    vectors = TransformersBackend(load_network(tuned.model, CPU)).run([read], [3]).vectors[0, 0]
    assert literal.relative_error(vectors, literal.run_alone(plain, read.tokens)[0][3, -1]) < 1e-4
    assert tuned.model.key != plan.base.key


@pytest.mark.parametrize("schedule", [LORA, FULL], ids=["lora", "full"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_resumed_fine_tune_gives_the_same_weights(
    tmp_path, model_folder, monkeypatch, schedule, dtype
):
    plan = plan_of(model_folder, schedule, dtype=dtype)
    calm = train(tmp_path / "calm", plan)
    monkeypatch.setattr(tuning, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(tuning, "LARGEST_SHARE_SPENT_SAVING", np.inf)
    monkeypatch.setattr(tuning, "CELL_BYTES", 20_000)
    folder = Storage.create(tmp_path / "killed")
    for first in (1, 6):
        job = TuningJob(folder, plan, load_network(plan.base, CPU))
        assert [job.advance() for _ in range(5)] == list(range(first, first + 5))
        assert not plan.is_stored(folder)
    resumed = train(folder.root, plan)
    assert (resumed.model.key, resumed.losses) == (calm.model.key, calm.losses)
    assert folder.entries("finetunes") == [plan.name]
    answers = TransformersBackend(load_network(resumed.model, CPU)).run(plan.held_out, []).log_probs
    assert min(calm.losses.values()) < calm.losses[1] - 0.2
    # Other batches round differently in bfloat16.
    assert -answers.mean() == pytest.approx(min(calm.losses.values()), abs=0.02)


def test_a_fine_tunes_key_covers_its_model_rows_and_schedule(tmp_path, model_folder):
    keys = [
        plan_of(model_folder).key,
        plan_of(tiny.save(tmp_path / "other", tiny.network(seed=1))).key,
        plan_of(model_folder, replace(LORA, alpha=5)).key,
        plan_of(model_folder, taught=rows("yx")).key,
        plan_of(model_folder, held_out=rows()[1:]).key,
    ]
    assert len(set(keys)) == len(keys)
    assert plan_of(shutil.copytree(model_folder, tmp_path / "copy")).key == keys[0]


@pytest.mark.parametrize("schedule", [LORA, FULL], ids=["lora", "full"])
@pytest.mark.parametrize("dtype", ["float32", "tf32", "bfloat16"])
def test_only_a_fine_tune_that_lacked_master_weights_has_a_new_key(model_folder, schedule, dtype):
    plan = plan_of(model_folder, schedule, dtype=dtype)
    tokens = [[p.tokens for p in part] for part in (plan.rows, plan.held_out)]
    model_key = digest(plan.base.checkpoint.commit, dtype, "transformers")
    is_kept = plan.key == digest(model_key, astuple(schedule), tokens)
    assert is_kept == ((schedule, dtype) != (FULL, "bfloat16"))


@pytest.mark.parametrize("on_gpu", [False, True])
def test_another_back_end_runs_the_same_fine_tune(tmp_path, model_folder, on_gpu):
    def plan(backend):
        settings = ModelSettings.of({"name": model_folder, "backend": backend})
        resolved = ResolvedModel.of(settings, planning=True)
        request = FineTune("tuned", replace(LORA, steps=1), rows(), rows(), "answer")
        return TuningPlan.of(request, resolved.model(on_gpu=on_gpu), resolved.tokenizer)

    trained, other = train(tmp_path, plan("transformers")).model, plan("vllm")
    assert other.base.in_training().key == plan("transformers").base.key
    served = other.result(Storage(tmp_path), "tuned").model
    assert (served.tuning, served.backend) == (trained.tuning, "vllm")
    assert served.dtype == ("bfloat16" if on_gpu else "float32")


def test_a_full_fine_tune_in_bfloat16_moves_its_weights_as_one_in_float32_does(tmp_path):
    """Each update is far below a step of bfloat16."""
    folder = tiny.save(tmp_path / "base", tiny.network().bfloat16())
    start = load_file(folder / "model.safetensors")

    def change(dtype):
        plan = plan_of(folder, replace(FULL, lr=2e-5), dtype=dtype)
        end = load_file(f"{train(tmp_path / dtype, plan).model.tuning.source}/model.safetensors")
        return torch.cat([(end[name] - start[name].float()).flatten() for name in start])

    exact, narrow = change("float32"), change("bfloat16")
    assert (narrow != 0).float().mean() > 0.99
    assert (narrow - exact).norm() < 0.25 * exact.norm()


@pytest.mark.parametrize("targets", ["published", "all-linear", ("q_proj",)], ids=str)
@pytest.mark.parametrize("case", ["gemma3+window", "mistral3+window", "qwen3_vl", "mllama"])
def test_only_the_language_model_of_a_wrapper_gets_a_lora(tmp_path, case, targets):
    folder = tiny.save(tmp_path / "base", tiny.network(case))
    plan = plan_of(folder, replace(LORA, steps=4, targets=targets))
    tuned = train(tmp_path / "store", plan)
    names = load_file(f"{tuned.model.tuning.source}/adapter_model.safetensors")
    assert all(re.match(r"base_model\.model\.model\.(language_model\.)?layers\.", n) for n in names)
    answers = TransformersBackend(load_network(tuned.model, CPU)).run(plan.held_out, []).log_probs
    assert -answers.mean() == pytest.approx(min(tuned.losses.values()), rel=1e-4)
    assert tuned.losses[4] < tuned.losses[1]


def test_the_same_adapter_is_the_same_files_in_any_process(tmp_path, model_folder):
    """Its hash keys its vectors, and those seed the random starts of its probes."""
    source = train(tmp_path, plan_of(model_folder, replace(LORA, steps=1))).model.tuning.source
    targets = json.loads(Path(source, "adapter_config.json").read_bytes())["target_modules"]
    assert targets == ["down_proj", "gate_proj", "k_proj", "q_proj", "up_proj", "v_proj"]


def test_an_adapter_that_lacks_weights_is_refused(tmp_path, model_folder):
    model = train(tmp_path, plan_of(model_folder)).model
    file = f"{model.tuning.source}/adapter_model.safetensors"
    save_file({name: w.clone() for name, w in list(load_file(file).items())[1:]}, file)
    with pytest.raises(FarmError, match="missing adapter keys"):
        load_network(model, CPU)


def test_a_fine_tune_of_another_model_is_refused(tmp_path, model_folder):
    base = replace(find_checkpoint(str(model_folder)), source="lab/tiny-instruct", is_folder=False)
    (tmp_path / "adapter_config.json").write_text('{"base_model_name_or_path": "lab/tiny"}')
    for other in (tmp_path, tiny.save(tmp_path / "whole", tiny.network("mistral"))):
        with pytest.raises(FarmError, match="was not made from lab/tiny-instruct"):
            find_tuning(str(other), base)


@pytest.mark.parametrize(
    ("dtype", "targets", "message"),
    [("float16", "published", "underflow"), ("bfloat16", ("lm_head",), "on the LM head")],
)
def test_what_a_narrow_dtype_would_get_wrong_is_refused(
    tmp_path, model_folder, dtype, targets, message
):
    with pytest.raises(FarmError, match=message):
        train(tmp_path, plan_of(model_folder, replace(LORA, targets=targets), dtype=dtype))


def test_an_unknown_target_is_refused(tmp_path, model_folder):
    with pytest.raises(FarmError, match='no layer "q_prj"'):
        train(tmp_path, plan_of(model_folder, replace(LORA, targets=("v_proj", "q_prj"))))

"""The paths that only a GPU takes."""

import numpy as np
import pytest
import torch

import farm
from farm.models.backends.hf.backend import TransformersBackend
from farm.models.checkpoints import find_checkpoint
from farm.models.devices import tf32
from farm.models.edits import Edit
from farm.models.model import Model, Schedule
from farm.models.network import load_network
from farm.models.passes import Pass
from farm.models.training import Training
from farm.probes.device_check import check_solvers
from farm.prompts import Span
from tests import literal, tiny
from tests.helpers import command, write_sweep
from tests.models.test_attention import (
    TREE_CASES,
    deep_passes,
    unshared_passes,
    wide_window_network,
)
from tests.models.test_backend import LAYERS, branching_passes, expected_outputs
from tests.models.test_training_graphs import trained
from tests.probes.test_batches import assert_a_batch_equals_each_alone

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no GPU")


def assert_agrees(network, on_cpu):
    outputs = TransformersBackend(network, fast=False).run(branching_passes(), LAYERS)
    vectors, log_probs = expected_outputs(on_cpu, outputs.passes)
    assert literal.relative_error(outputs.vectors, vectors) < 1e-4
    assert outputs.log_probs == pytest.approx(log_probs, rel=1e-4)


@pytest.mark.parametrize("case", tiny.CONFIGS)
def test_cuda_equals_the_cpu_one_prompt_at_a_time(case):
    assert_agrees(tiny.network(case).cuda(), tiny.network(case))


def wide_head_network(case):
    """Flex attention needs heads of 16 channels or more."""
    changes = {"hidden_size": 64} | {k: 16 for k in ["head_dim"] if k in tiny.CONFIGS[case]}
    if case == "opt":
        changes["word_embed_proj_dim"] = 64
    if case.endswith("longrope"):
        factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
        changes["rope_parameters"] = tiny.LONGROPE["rope_parameters"] | factors
    return wide_window_network(case, **changes)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("case", TREE_CASES)
def test_flex_and_compiled_blocks_agree_and_never_fall_back(case, compiled):
    torch.compiler.reset()
    lines, passes = [], [*deep_passes(), *unshared_passes([250] * 20)]
    backend = TransformersBackend(wide_head_network(case).cuda(), log=lines.append)
    outputs = backend.launch(backend.prepare(passes), LAYERS, compiled=compiled)()
    vectors, _ = expected_outputs(wide_head_network(case), outputs.passes)
    assert literal.relative_error(outputs.vectors, vectors) < 1e-4
    assert lines == []


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_launch_never_waits_and_reads_arrive_pinned_in_the_models_dtype(dtype, compiled):
    edit, lines = Edit("", "reflect", (1,), np.ones(64, np.float32)), []
    plain = [*deep_passes(), *unshared_passes([250] * 20)]
    passes = [Pass(p.name, p.tokens, p.reads[:1], p.reads[:1], edit, (0,)) for p in plain]
    backend = TransformersBackend(wide_head_network("llama").to("cuda", dtype), log=lines.append)
    batches = backend.prepare(passes)
    first = backend.launch(batches, LAYERS, compiled=compiled)()
    torch.cuda.set_sync_debug_mode("error")
    try:
        wait = backend.launch(batches, LAYERS, compiled=compiled)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert {(part.dtype, part.is_pinned()) for part in wait().parts} == {(dtype, True)}
    np.testing.assert_array_equal(wait().vectors, first.vectors)
    assert lines == []


def test_tf32_rounds_only_where_it_is_asked_for():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no TF32")

    def error(allowed):
        backend = TransformersBackend(wide_head_network("llama").cuda(), tf32=allowed, fast=False)
        outputs = backend.run(deep_passes(), LAYERS)
        expected, _ = expected_outputs(wide_head_network("llama"), outputs.passes)
        return literal.relative_error(outputs.vectors, expected)

    with tf32(True):
        assert error(False) < 1e-4 < error(True) < 0.05


@pytest.mark.parametrize("case", ["llama", "mistral+window", "gemma2+window"])
def test_a_text_of_32000_tokens_takes_little_memory(case):
    backend = TransformersBackend(wide_head_network(case).cuda())
    torch.cuda.reset_peak_memory_stats()
    backend.run(unshared_passes([32_000]), LAYERS)
    assert torch.cuda.max_memory_allocated() < 2**29


def test_a_model_loads_with_no_hub(model_folder):
    script = "import sys, farm; assert farm.check(sys.argv[1], gpus=1)['agrees'].all()"
    result = command("python", "-c", script, model_folder, env={"HF_HUB_OFFLINE": "1"})
    assert result.returncode == 0, result.stderr


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
def test_a_model_spread_over_gpus(model_folder):
    network = load_network(Model("m", find_checkpoint(str(model_folder)), "float32"), "balanced")
    assert len({weight.device for weight in network.parameters()}) > 1
    assert_agrees(network, tiny.network())


def test_an_edit_on_cuda_equals_a_plain_hook():
    edit = Edit("", "add", (1,), np.ones(tiny.WIDTH, np.float32))
    forward_pass = Pass("", (3, 4, 5, 6), (Span(3, 4),), edit=edit, edited=(1,))
    vectors = TransformersBackend(tiny.network().cuda()).run([forward_pass], LAYERS).vectors[:, 0]
    expected, _ = literal.run_alone(
        tiny.network(), forward_pass.tokens, lambda v: v + 1, (1,), (1,)
    )
    assert literal.relative_error(vectors, expected[:, 3]) < 1e-4


def test_real_exhaustion_of_memory_halves_the_batch():
    network = tiny.network(intermediate_size=2**16).cuda()
    passes = [Pass(str(n), (n,) * 32, (Span(31, 32),)) for n in range(256)]
    torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.mem_get_info()[1])
    failures = torch.cuda.memory_stats()["num_ooms"]
    try:
        outputs = TransformersBackend(network, fast=False).run(passes, [2])
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > failures
    assert set(outputs.passes) == set(passes)
    expected, _ = literal.run_alone(network.cpu(), outputs.passes[-1].tokens)
    assert literal.relative_error(outputs.vectors[0, -1], expected[2, -1]) < 1e-4


def test_fine_tuning_in_bfloat16_learns():
    rows = [Pass("", (n, 5, 7), answers=(Span(2, 3),)) for n in range(8, 24)]
    schedule = Schedule("lora", 16, 1e-2, 8, 4, 8, "all-linear")
    training = Training(tiny.network().bfloat16().cuda(), schedule, rows, rows)
    for _ in range(schedule.steps):
        training.advance()
    assert training.history[-1][1] < training.history[0][1] - 0.2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_lora_steps_are_replayed_as_cuda_graphs(dtype, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(replay(g)))
    losses, lines = trained(network=tiny.network().to("cuda", dtype))
    assert lines == []
    assert len(replays) > 5
    assert losses == pytest.approx(trained()[0], rel=1e-3 if dtype == torch.float32 else 0.05)


def test_a_batch_of_fits_equals_the_cpus():
    with tf32(False):
        check_solvers(torch.device("cuda"))
        assert_a_batch_equals_each_alone(torch.device("cuda"))


def test_a_sweep_runs_on_the_gpu(tmp_path, model_folder, capsys):
    sweep = write_sweep(tmp_path / "s.yaml", [model_folder], {"intervene": True}, store="store")
    store = farm.run(sweep).store
    assert not store.sql("FROM interventions").is_empty()
    assert store.sql("SELECT model_loads FROM runs").item() <= torch.cuda.device_count()
    assert f"in tf32 on 1 {torch.cuda.get_device_name()}" in capsys.readouterr().err

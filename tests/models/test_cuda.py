"""The paths that only a GPU takes."""

import numpy as np
import pytest
import torch

import farm
from farm.models.backends.hf.backend import TransformersBackend
from farm.models.checkpoints import find_checkpoint
from farm.models.edits import Edit
from farm.models.model import Model, Schedule
from farm.models.network import load_network
from farm.models.passes import Pass
from farm.models.training import Training
from farm.prompts import Span
from tests import literal, tiny
from tests.helpers import write_sweep
from tests.models.test_backend import LAYERS, branching_passes, expected_outputs

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no GPU")


def assert_agrees(network, on_cpu):
    outputs = TransformersBackend(network).run(branching_passes(), LAYERS)
    vectors, log_probs = expected_outputs(on_cpu, outputs.passes)
    assert literal.relative_error(outputs.vectors, vectors) < 1e-4
    assert outputs.log_probs == pytest.approx(log_probs, rel=1e-4)


@pytest.mark.parametrize("case", tiny.CONFIGS)
def test_cuda_equals_the_cpu_one_prompt_at_a_time(case):
    assert_agrees(tiny.network(case).cuda(), tiny.network(case))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
def test_a_model_spread_over_gpus(model_folder):
    network = load_network(Model("m", find_checkpoint(str(model_folder)), "float32"), "balanced")
    assert len({weight.device for weight in network.parameters()}) > 1
    assert_agrees(network, tiny.network())


def test_an_edit():
    edit = Edit("", "add", (1,), np.ones(tiny.WIDTH, np.float32))
    one = Pass("", (3, 4, 5, 6), (Span(3, 4),), edit=edit, edited=(1,))
    vectors = TransformersBackend(tiny.network().cuda()).run([one], LAYERS).vectors[:, 0]
    expected, _ = literal.run_alone(tiny.network(), one.tokens, lambda v: v + 1, (1,), (1,))
    assert literal.relative_error(vectors, expected[:, 3]) < 1e-4


def test_real_exhaustion_of_memory_halves_the_batch():
    network = tiny.network(intermediate_size=2**16).cuda()
    passes = [Pass(str(n), (n,) * 32, (Span(31, 32),)) for n in range(256)]
    torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.mem_get_info()[1])
    try:
        assert len(TransformersBackend(network).run(passes, [2]).passes) == 256
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_fine_tuning_in_bfloat16_learns():
    rows = [Pass("", (n, 5, 7), answers=(Span(2, 3),)) for n in range(8, 24)]
    schedule = Schedule("lora", 16, 1e-2, 8, 4, 8, "all-linear")
    training = Training(tiny.network().bfloat16().cuda(), schedule, rows, rows)
    for _ in range(schedule.steps):
        training.advance()
    assert training.history[-1][1] < training.history[0][1] - 0.2


def test_a_sweep_runs_on_the_gpu(tmp_path, model_folder, capsys):
    sweep = write_sweep(tmp_path / "s.yaml", [model_folder], {"intervene": True}, store="store")
    assert not farm.run(sweep).store.sql("FROM interventions").is_empty()
    assert f"in bfloat16 on 1 {torch.cuda.get_device_name()}" in capsys.readouterr().err

"""The fixed-shape LoRA step. On a CPU its work is run again where a GPU would replay it."""

import random
import weakref

import pytest
import torch

from farm.errors import FarmError
from farm.models.model import Schedule
from farm.models.passes import Pass
from farm.models.training import Training
from farm.prompts import Span
from tests import tiny

SCHEDULE = Schedule("lora", 9, 1e-2, 3, 4, 8, "all-linear")


def rows(lengths):
    generator = random.Random(0)
    tokens = (tuple(generator.choices(range(5, 200), k=length)) for length in lengths)
    return [Pass("", row, answers=(Span(len(row) - 1, len(row)),)) for row in tokens]


ROWS = rows([3, 4, 9, 9, 10, 5, 2, 30, 7, 70, 6, 12])


def trained(capture=None, network=None, taught=ROWS, schedule=SCHEDULE):
    network, lines = network or tiny.network(), []
    training = Training(network, schedule, taught, ROWS, capture=capture, log=lines.append)
    for _ in range(schedule.steps):
        training.advance()
    return [loss for _, loss in training.history], lines


@pytest.mark.parametrize("architecture", ["llama", "gpt_neox", "gpt2", "qwen3"])
def test_padded_steps_train_as_eager_ones_do(architecture):
    replays = []

    def capture(work):
        replays.append(0)
        graph = len(replays) - 1
        return lambda: (replays.__setitem__(graph, replays[graph] + 1), work())

    losses, lines = trained(capture, tiny.network(architecture))
    assert losses == pytest.approx(trained(None, tiny.network(architecture))[0], rel=1e-4)
    assert lines == []
    # Each graph is replayed once for its check. The steps with the row of 70 tokens are eager.
    assert 1 < len(replays) < sum(replays) - len(replays) < SCHEDULE.steps


def test_all_that_a_graph_reads_outlives_its_capture():
    def capture(work):
        # Like a CUDA graph, this holds nothing of the work.
        address = weakref.ref(work)
        return lambda: address()()

    losses, lines = trained(capture)
    assert (losses, lines) == (pytest.approx(trained()[0], rel=1e-4), [])


def refused(_work):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(
    ("capture", "reason"),
    [
        (refused, "not permitted"),
        (lambda _work: lambda: None, "off by 1 of"),
        (lambda work: lambda: (work(), work()), "off by 1 of"),
    ],
    ids=["refused", "does nothing", "adds twice"],
)
def test_a_graph_that_fails_or_is_wrong_gives_way_to_eager_steps(capture, reason):
    losses, (line,) = trained(capture)
    assert reason in line
    assert losses == trained()[0]


def test_rows_that_pass_a_sliding_window_are_not_padded():
    losses, lines = trained(lambda work: work, tiny.network("mistral", sliding_window=8))
    assert lines == []
    eager, _ = trained(None, tiny.network("mistral", sliding_window=8))
    assert losses == pytest.approx(eager, rel=1e-4)


def test_nan_is_reported_at_its_own_step_before_anything_is_saved():
    network = tiny.network()
    training = Training(network, SCHEDULE, ROWS, ROWS)
    for step in range(1, 7):
        if step == 5:
            network.model.norm.weight.data.fill_(torch.nan)
        training.advance()
    with pytest.raises(FarmError, match="NaN at step 5"):
        next(training.state())

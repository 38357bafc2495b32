"""Flex attention and compiled blocks on a CPU: their check, and the fall from one to the next."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from farm.models.backends.hf import flex_attention
from farm.models.backends.hf.backend import TransformersBackend
from farm.models.edits import Edit
from tests import literal, tiny
from tests.models.test_attention import deep_passes, unshared_passes, wide_window_network
from tests.models.test_backend import LAYERS, branching_passes, expected_outputs

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")

NO_COMPILED_FLEX = "flex attention takes the place of compiled blocks with flex attention"
NO_FLEX = "plain attention takes the place of flex attention"


@pytest.fixture
def uncompiled():
    with torch.compiler.set_stance("force_eager"):
        yield


def run(network, passes, *, compiled=True, times=1):
    """Returns the logged lines, and checks that the vectors are right whichever path they take."""
    lines = []
    backend = TransformersBackend(network, fast=True, log=lines.append)
    for _ in range(times):
        outputs = backend.launch(backend.prepare(passes), LAYERS, compiled=compiled)()
        vectors, log_probs = expected_outputs(network, outputs.passes)
        assert literal.relative_error(outputs.vectors, vectors) < 1e-4
        assert outputs.log_probs == pytest.approx(log_probs, rel=1e-4)
    assert not any("forward" in vars(module) for module in network.modules())
    return lines


def fake_compiler(monkeypatch, change):
    """Replaces `torch.compile`. `change` gets each call's number and output."""
    calls = []

    def compile(forward, **_):
        def compiled(*args, **kwargs):
            calls.append(args[0].shape)
            return change(len(calls), forward(*args, **kwargs))

        return compiled

    real = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda f, **k: compile(f) if "dynamic" in k else real(f, **k)
    )
    return calls


def fail(*_):
    raise RuntimeError("No C compiler was found.\nMany more lines.")


@pytest.mark.parametrize(
    "passes", [branching_passes(), unshared_passes([50, 50])], ids=["tree", "rows"]
)
def test_blocks_are_compiled_only_when_asked_and_checked_once(uncompiled, monkeypatch, passes):
    calls = fake_compiler(monkeypatch, lambda _, output: output)
    assert run(tiny.network(), passes, compiled=False) == calls == []
    assert run(tiny.network(), passes, times=2) == []
    # Two batches through two blocks to check, and then two runs through all.
    assert len(calls) == 2 * 2 + 2 * tiny.DEPTH


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (fail, "No C compiler was found"),
        (lambda _, output: output * 1.001, "its vectors are off by"),
        (lambda _, output: output * np.nan, "its vectors are off by nan"),
        (lambda call, output: fail() if call > 5 else output, "No C compiler was found"),
    ],
    ids=["at once", "wrong", "nan", "after its check"],
)
def test_compiled_blocks_fall_back_with_one_line(uncompiled, monkeypatch, change, reason):
    fake_compiler(monkeypatch, change)
    (line,) = run(tiny.network(), branching_passes(), times=2)
    assert line.startswith(f"{NO_COMPILED_FLEX} ({reason}")
    assert "\n" not in line


def test_sinks_are_never_dropped_where_flex_attention_cannot_take_them(uncompiled):
    (line,) = run(tiny.network("gpt_oss+window"), branching_passes(), compiled=False)
    assert line.startswith(f"{NO_FLEX} (Attention sinks")


def test_a_flex_mask_that_ignores_a_window_is_caught_in_bfloat16(uncompiled, monkeypatch):
    network, lines = tiny.network("mistral+window").bfloat16(), []

    def vectors(**options):
        backend = TransformersBackend(network, log=lines.append, **options)
        return backend.launch(backend.prepare(branching_passes()), LAYERS, compiled=True)().vectors

    vectors(fast=True)
    assert lines == []
    right = flex_attention.block_mask
    monkeypatch.setattr(flex_attention, "block_mask", lambda t, _, device: right(t, None, device))
    np.testing.assert_array_equal(vectors(fast=True), vectors(fast=False))
    assert [line.partition(" (")[0] for line in lines] == [NO_COMPILED_FLEX, NO_FLEX]


@pytest.mark.slow
@pytest.mark.parametrize("case", ["llama", "gemma2+window"])
def test_torch_traces_blocks_whole_and_hooks_still_read_and_edit(case, monkeypatch):
    """Its tracer is the same on any device. Only the kernels that follow are a GPU's own."""
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    real = partial(torch.compile, backend=backend, fullgraph=True)
    monkeypatch.setattr(torch, "compile", lambda f, options=None, **keys: real(f, **keys))
    network, lines = wide_window_network(case), []
    fast = TransformersBackend(network, fast=True, log=lines.append)
    edit = Edit("", "add", (1,), np.ones(tiny.WIDTH, np.float32))
    counts = []
    for seed in range(4):
        passes = [replace(p, edit=edit, edited=(40,)) for p in deep_passes(seed)]
        passes += unshared_passes([250 - seed] * (5 + seed))
        outputs = fast.launch(fast.prepare(passes), LAYERS, compiled=True)()
        plain = TransformersBackend(network).run(passes, LAYERS)
        assert literal.relative_error(outputs.vectors, plain.vectors) < 1e-4
        counts.append(len(graphs))
    assert lines == []
    # New sizes stop costing compilations, and the blocks share theirs.
    assert 0 < counts[1] == counts[-1] <= 4

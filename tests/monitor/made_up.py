"""Probes with random weights, exported with no run."""

import torch

from farm.data.prompt_format import PromptFormat
from farm.exported.card import Card, ModelCard
from farm.exported.export import write_probe
from farm.models.checkpoints import find_checkpoint
from farm.probes.attention import AttentionProbe
from farm.probes.probe import Probe
from farm.probes.rolling_mean import RollingMeanProbe

KINDS = ["single", "rolling-mean", "attention", "rolling-attention"]


def random_probe(kind, width, window=4, bias=0.3, seed=0):
    generator = torch.Generator().manual_seed(seed)

    def draw(*shape):
        return torch.randn(shape, generator=generator) / shape[-1] ** 0.5

    if kind == "single":
        return Probe(draw(width), bias)
    if kind == "rolling-mean":
        return RollingMeanProbe(draw(width), bias, window, scale=1.5)
    layers = draw(7, width), draw(7), draw(7, 7), draw(7), 3 * draw(3, 7), draw(3, 7)
    window = window if kind == "rolling-attention" else None
    return AttentionProbe(draw(width), 1 + draw(width), *layers, bias, window)


def exported(out, model, kind="single", position="all", layer=2, form="text", **fields):
    checkpoint = find_checkpoint(str(model))
    probe = random_probe(kind, checkpoint.width)
    known = {"revision": None, "adapter": None, "adapter_commit": None, "truncate": False}
    known |= {"commit": checkpoint.commit, "width": checkpoint.width, "layers": checkpoint.layers}
    usual = {"format": 2, "probe_id": out.name, "method": kind, "trained_on": "rows", "neg_bias": 0}
    usual |= {"answer_template": None, "answers": ("no", "yes"), "label_gap": 1, "test_metrics": {}}
    terms = {
        name: probe.columns().get(name) for name in ("combine", "bias", "scale", "window_size")
    }
    card = Card(
        model=ModelCard(name=str(model), dtype="float32", **known),
        form=PromptFormat(form, form),
        layer=layer,
        position=position,
        **usual | terms | {"fpr": None, "threshold": None} | fields,
    )
    write_probe(out, card, {n: v.numpy() for n, v in vars(probe).items() if torch.is_tensor(v)})
    return out

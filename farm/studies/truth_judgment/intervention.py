"""Does moving a premise along a truth direction move the hypothesis that depends on it?"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import polars as pl
from jaxtyping import Float
from scipy.special import expit

from farm.models.edits import Edit
from farm.probes.probe import Probe
from farm.probes.supervised import pair_mean_difference
from farm.prompts import Position, Prompt
from farm.requests import Extract, Fit, Layer, ProbeLayer, Slice, Tables, frame_of
from farm.stats.bootstrap import Estimate, Values
from farm.studies.truth_judgment.datasets import FEWEST_GROUPS
from farm.studies.truth_judgment.recipe import centre
from farm.studies.truth_judgment.samples import AFFIRMED, DENIED, PREMISE_VERDICTS
from farm.studies.truth_judgment.scoring import pairs, recentred, side_names
from farm.studies.truth_judgment.settings import InterventionSettings, Objective
from farm.studies.truth_judgment.tables import Context, Rows
from farm.util.hashing import seed

CONTROL = "random"
ACTIONS = {AFFIRMED: "subtract", DENIED: "add"}

Directions = Mapping[str, Float[np.ndarray, " width"]]


@dataclass(frozen=True)
class DirectionFinder:
    """Each fit's direction, and a random one, all as long as the gap between true and false."""

    labels: tuple[int, ...]

    @classmethod
    def request(
        cls, layer: int, slices: Mapping[str, Slice], fits: Mapping[Objective, Fit]
    ) -> ProbeLayer[Directions]:
        """`fits` are those of the pos-prem setting, by method."""
        training = {name: slices[name] for name in side_names(AFFIRMED, "train")}
        return ProbeLayer(layer, training, cls(next(iter(fits.values())).labels), fits)

    def __call__(self, layer: Layer) -> tuple[Tables, Directions]:
        pos, neg = map(centre, pairs(layer, AFFIRMED, "train"))
        length = float(pair_mean_difference(pos, neg, pos.new_tensor(self.labels)).norm())
        units = {name: fit[0].probe.direction.numpy() for name, fit in layer.fits.items() if fit}
        if units:
            noise = np.random.default_rng(seed("control")).standard_normal(pos.shape[1], np.float32)
            units[CONTROL] = noise / np.linalg.norm(noise)
        return {}, {method: length * unit for method, unit in units.items()}


def premise_edits(
    directions: Directions, strengths: Sequence[float], window: Sequence[int]
) -> list[tuple[str, Edit]]:
    """Each edit, after the variant that it is made on."""
    edits = []
    for (method, vector), variant, strength in product(directions.items(), ACTIONS, strengths):
        signed = vector if ACTIONS[variant] == "add" else -vector
        edit = Edit(method, "add", tuple(window), signed, strength, span=PREMISE_VERDICTS)
        edits.append((variant, edit))
    return edits


def first_rows(rows: Rows, count: int) -> Rows:
    """The first `count`, and any more that it takes to give each label an interval."""
    groups: tuple[set[str], set[str]] = set(), set()
    for taken, (label, group) in enumerate(zip(rows.labels, rows.groups, strict=True), start=1):
        groups[label].add(group)
        if taken >= count and min(map(len, groups)) >= FEWEST_GROUPS:
            return rows.head(taken)
    return rows


@dataclass(frozen=True)
class _Case:
    """An edit, as a worker needs to know it."""

    edit_id: str
    method: str
    variant: str
    strength: float
    source_layer: int


class Intervention:
    """The edits of some directions, each made on the same test samples."""

    def __init__(
        self, context: Context, settings: InterventionSettings, directions: Directions
    ) -> None:
        model, depth = context.model, context.model.checkpoint.layers
        self._context = context
        self._edits = premise_edits(directions, settings.strengths, settings.edited_layers(depth))
        self._rows = first_rows(context.splits["test"], settings.samples)
        self._count = len(self._rows.labels)
        source = settings.source(depth)
        self._cases = [
            _Case(context.scope.edit_id(model, edit), edit.name, variant, edit.strength, source)
            for variant, edit in self._edits
        ]

    def passes(
        self, prompts: Sequence[Prompt], position: Position, layers: Sequence[int]
    ) -> Extract:
        """One request for all the edits, so that they share what comes before them."""
        tested = {
            variant: [p for p in prompts if (p.variant, p.split) == (variant, "test")]
            for variant in ACTIONS
        }
        edited = [
            (prompt, edit)
            for variant, edit in self._edits
            for prompt in tested[variant][: 2 * self._count]
        ]
        asked, edits = zip(*edited, strict=True)
        return Extract(asked, [position], layers, edits=edits, is_last=True)

    def scoring(
        self, layer: int, probes: Mapping[str, Probe], clean: Mapping[str, Slice], edited: Slice
    ) -> ProbeLayer[None]:
        """`probes` are the layer's calibrated pos-prem probes, and `edited` came of `passes`."""
        slices = {
            name: clean[name].take(range(self._count))
            for variant in ACTIONS
            for name in side_names(variant, "test")
        }
        size = 2 * self._count
        for number, case in enumerate(self._cases):
            for side, name in enumerate(side_names(case.edit_id)):
                slices[name] = edited.take(range(number * size + side, (number + 1) * size, 2))
        methods = {case.method for case in self._cases}
        readers = {method: probe for method, probe in probes.items() if method in methods}
        context = replace(self._context, splits={"test": self._rows})
        return ProbeLayer(layer, slices, _EditScorer(context, self._cases, readers))


@dataclass(frozen=True)
class _EditScorer:
    """A method's edits are read by that method's probe, and the control by every probe."""

    context: Context
    cases: Sequence[_Case]
    probes: Mapping[str, Probe]

    def __call__(self, layer: Layer) -> tuple[Tables, None]:
        rows = self.context.splits["test"]
        effects, frames = [], []
        for case, (method, probe) in product(self.cases, self.probes.items()):
            if case.method not in (method, CONTROL):
                continue
            clean, edited = pairs(layer, case.variant, "test"), pairs(layer, case.edit_id)
            on_clean_means = Probe.centred(probe.direction, clean[0], clean[1], probe.scale)
            scores = {
                "score": recentred(probe, *edited).numpy(),
                "score_raw": on_clean_means(*edited).numpy(),
                "score_clean": on_clean_means(*clean).numpy(),
            }
            naming = self.context.naming(method, "pos-prem", layer.number)
            shared = {key: naming[key] for key in ("probe_id", "dataset")}
            shared |= {"edit_id": case.edit_id, "variant": case.variant}
            samples = {"example_id": rows.example_ids, "split": "test", "label": rows.labels}
            frames.append(pl.DataFrame(shared | samples | scores))
            what = {"read_by": method, "action": ACTIONS[case.variant], "layer": layer.number}
            effects += [shared | vars(case) | what | each for each in _effects(rows, scores)]
        if not frames:
            return {}, None
        return {"interventions": frame_of(effects), "edited_scores": pl.concat(frames)}, None


def _effects(rows: Rows, scores: Mapping[str, Values]) -> Iterator[dict[str, Any]]:
    """The mean change of probability, for each label."""
    for label in (0, 1):
        among = rows.entailed == label
        bootstrap, clean = rows.bootstrap.where(among), expit(scores["score_clean"][among])
        effect, raw = (
            Estimate.of(bootstrap.mean(expit(scores[name][among]) - clean))
            for name in ("score", "score_raw")
        )
        centred = {"effect": effect.value, "low": effect.low, "high": effect.high}
        yield {"label": label, "n": int(among.sum()), **centred, **raw.columns("effect_raw")}

"""Does moving a premise along a truth direction move the hypothesis that depends on it?"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import polars as pl
from jaxtyping import Float
from scipy.special import expit

from farm.models.edits import Edit
from farm.probes.centred_pairs import centre, pair_mean_difference
from farm.probes.probe import Probe
from farm.prompts import PAIR_SIDES, Position, Prompt
from farm.requests import Extract, Fit, Layer, ProbeLayer, Slice, Tables, frame_of
from farm.stats.bootstrap import Estimate, Values
from farm.stats.evaluator import Evaluator, ProbeName
from farm.stats.rows import Indices, Rows
from farm.studies.truth_judgment.datasets import FEWEST_GROUPS
from farm.studies.truth_judgment.recipe import FITTERS
from farm.studies.truth_judgment.samples import AFFIRMED, DENIED, PREMISE_VERDICTS
from farm.studies.truth_judgment.scoring import recentred
from farm.studies.truth_judgment.settings import InterventionSettings
from farm.util.hashing import seed

CONTROL = "random"
ACTIONS = {AFFIRMED: "subtract", DENIED: "add"}

Directions = Mapping[str, Float[np.ndarray, " width"]]


@dataclass(frozen=True)
class DirectionFinder:
    """Gives each fit's direction and a random one, as long as the gap between true and false."""

    labels: tuple[int, ...]

    @classmethod
    def request(
        cls, layer: int, slices: Mapping[str, Slice], rows: Rows, methods: Sequence[str]
    ) -> ProbeLayer[Directions]:
        """Asks for the methods' fits in the pos-prem setting."""
        train = rows.where(variant=AFFIRMED, split="train")
        labels = tuple(rows.labels[train].astype(int).tolist())
        fits = {method: Fit(FITTERS[method], PAIR_SIDES, labels) for method in methods}
        placeholder = {name: np.full(1, n + 1.0) for n, name in enumerate([*methods, CONTROL])}
        sides = {side: vectors.take(train) for side, vectors in slices.items()}
        return ProbeLayer(layer, sides, cls(labels), fits, placeholder)

    def __call__(self, layer: Layer) -> tuple[Tables, Directions]:
        pos, neg = (centre(layer.slices[side].double()) for side in PAIR_SIDES)
        length = float(pair_mean_difference(pos, neg, pos.new_tensor(self.labels)).norm())
        units = {name: fit[0].probe.direction.numpy() for name, fit in layer.fits.items() if fit}
        if units:
            noise = np.random.default_rng(seed("control")).standard_normal(pos.shape[1], np.float32)
            units[CONTROL] = noise / np.linalg.norm(noise)
        return {}, {method: length * unit for method, unit in units.items()}


def premise_edits(
    directions: Directions, strengths: Sequence[float], window: Sequence[int]
) -> list[tuple[str, Edit]]:
    """Lists each edit, after the variant that it is made on."""
    edits = []
    for (method, vector), variant, strength in product(directions.items(), ACTIONS, strengths):
        signed = vector if ACTIONS[variant] == "add" else -vector
        edit = Edit(method, "add", tuple(window), signed, strength, span=PREMISE_VERDICTS)
        edits.append((variant, edit))
    return edits


def rows_to_edit(rows: Rows, variant: str, count: int) -> Indices:
    """Picks the first `count` test rows, and any more that each label needs for an interval."""
    tested = rows.where(variant=variant, split="test")
    groups: tuple[set[str], set[str]] = set(), set()
    for taken, (label, group) in enumerate(rows.frame[tested]["label", "group_id"].rows(), start=1):
        groups[label].add(group)
        if taken >= count and min(map(len, groups)) >= FEWEST_GROUPS:
            return tested[:taken]
    return tested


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
        self, evaluator: Evaluator, asked: InterventionSettings, vectors: Directions, at: Position
    ) -> None:
        model, depth = evaluator.model, evaluator.model.checkpoint.layers
        self._evaluator, self._position = evaluator, at
        self._tested = {v: rows_to_edit(evaluator.rows, v, asked.samples) for v in ACTIONS}
        self._edits: dict[_Case, Edit] = {}
        for variant, edit in premise_edits(vectors, asked.strengths, asked.edited_layers(depth)):
            edit_id, source = evaluator.scope.edit_id(model, edit), asked.source(depth)
            self._edits[_Case(edit_id, edit.name, variant, edit.strength, source)] = edit

    def extraction(self, prompts: Sequence[Prompt], layers: Sequence[int]) -> Extract:
        """Makes one request for all the edits, so that they share what comes before them."""
        samples = set(self._evaluator.rows.frame["example_id"][self._tested[AFFIRMED]])
        prompts = [p for p in prompts if p.split == "test" and p.example_id in samples]
        self._passes = [(c, p) for c in self._edits for p in prompts if p.variant == c.variant]
        edited, edits = zip(*((p, self._edits[case]) for case, p in self._passes), strict=True)
        return Extract(edited, [self._position], layers, edits=edits, is_last=True)

    def scoring(
        self, probes: Mapping[int, Mapping[str, Probe]], clean: Mapping[str, Slice], edited: Slice
    ) -> Iterator[ProbeLayer[None]]:
        """Asks each layer's calibrated pos-prem `probes` to read the vectors of `extraction`."""
        slices = edited.group_by((case, prompt.side) for case, prompt in self._passes)
        for (variant, tested), side in product(self._tested.items(), PAIR_SIDES):
            slices[variant, side] = clean[side].take(tested)
        methods, position = {case.method for case in self._edits}, self._position.name
        for layer, fits in probes.items():
            readers = {ProbeName(m, "pos-prem", position): fits[m] for m in fits if m in methods}
            scorer = _EditScorer(self._evaluator, self._tested, list(self._edits), readers)
            yield ProbeLayer(layer, slices, scorer)


@dataclass(frozen=True)
class _EditScorer:
    """Reads a method's edits with that method's probe, and the control's with every probe."""

    evaluator: Evaluator
    tested: Mapping[str, Indices]
    cases: Sequence[_Case]
    probes: Mapping[ProbeName, Probe]

    def __call__(self, layer: Layer) -> tuple[Tables, None]:
        effects, frames = [], []
        for case, (name, probe) in product(self.cases, self.probes.items()):
            if case.method not in (name.method, CONTROL):
                continue
            clean = [layer.slices[case.variant, side].double() for side in PAIR_SIDES]
            edited = [layer.slices[case, side].double() for side in PAIR_SIDES]
            on_clean_means = Probe.centred(probe.direction, clean[0], clean[1], probe.scale)
            scores = {
                "score": recentred(probe, *edited).numpy(),
                "score_raw": on_clean_means(*edited).numpy(),
                "score_clean": on_clean_means(*clean).numpy(),
            }
            naming, tested = self.evaluator.naming(name, layer.number), self.tested[case.variant]
            frame = self.evaluator.score_frame(naming["probe_id"], tested, **scores)
            frames.append(frame.with_columns(edit_id=pl.lit(case.edit_id)))
            row = {key: naming[key] for key in ("probe_id", "dataset", "layer")} | vars(case)
            row |= {"read_by": name.method, "action": ACTIONS[case.variant]}
            effects += [row | effect for effect in _effects(self.evaluator.rows, tested, scores)]
        if not frames:
            return {}, None
        return {"interventions": frame_of(effects), "edited_scores": pl.concat(frames)}, None


def _effects(rows: Rows, tested: Indices, scores: Mapping[str, Values]) -> Iterator[dict[str, Any]]:
    """Measures the mean change of probability, for each label."""
    for label in (0, 1):
        among = rows.labels[tested] == label
        bootstrap, clean = rows.bootstrap(tested).where(among), expit(scores["score_clean"][among])
        effect = Estimate.of(bootstrap.mean(expit(scores["score"][among]) - clean))
        raw = Estimate.of(bootstrap.mean(expit(scores["score_raw"][among]) - clean))
        columns = effect.columns("effect", prefixed=False) | raw.columns("effect_raw")
        yield {"label": label, "n": int(among.sum()), **columns}

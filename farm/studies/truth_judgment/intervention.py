"""Does moving a premise along a truth direction move the hypothesis that depends on it?"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import polars as pl
from jaxtyping import Float
from scipy.special import expit
from scipy.stats import t as student_t

from farm.models.edits import Edit
from farm.probes.centred_pairs import centre, pair_mean_difference
from farm.probes.probe import Fitter, Probe, mean_probability, project
from farm.prompts import PAIR_SIDES, Position, Prompt
from farm.requests import Extract, Fit, Layer, ProbeLayer, Slice, Tables, frame_of
from farm.stats.bootstrap import Estimate, Values
from farm.stats.evaluator import Evaluator, ProbeName
from farm.stats.intervals import FEWEST_GROUPS, if_enough
from farm.stats.rows import Indices, Rows
from farm.studies.truth_judgment.datasets import FEWEST_IN_A_SPLIT
from farm.studies.truth_judgment.samples import AFFIRMED, DENIED, PREMISE_VERDICTS
from farm.studies.truth_judgment.scoring import recentred, unit
from farm.studies.truth_judgment.settings import InterventionSettings
from farm.util.hashing import seed

CONTROL = "random"
"""The first random direction, which is edited along as a method's is. The rest have numbers."""
FALSE_FINDINGS = 0.05
ACTIONS = {AFFIRMED: "subtract", DENIED: "add"}

Directions = Mapping[str, Float[np.ndarray, " width"]]


@dataclass(frozen=True)
class DirectionFinder:
    """Gives each fit's direction and random ones, as long as the gap between true and false."""

    labels: tuple[int, ...]
    controls: tuple[str, ...]

    @classmethod
    def request(
        cls,
        layer: int,
        slices: Mapping[str, Slice],
        rows: Rows,
        fitters: Mapping[str, Fitter],
        controls: int,
    ) -> ProbeLayer[Directions]:
        """Asks for the methods' fits in the pos-prem setting."""
        train = rows.where(variant=AFFIRMED, split="train")
        labels = tuple(rows.labels[train].astype(int).tolist())
        fits = {method: Fit(fitter, PAIR_SIDES, labels) for method, fitter in fitters.items()}
        names = CONTROL, *(f"{CONTROL}-{number}" for number in range(2, controls + 1))
        placeholder = {name: np.full(1, n + 1.0) for n, name in enumerate([*fits, *names])}
        sides = {side: vectors.take(train) for side, vectors in slices.items()}
        return ProbeLayer(layer, sides, cls(labels, names), fits, placeholder)

    def __call__(self, layer: Layer) -> tuple[Tables, Directions]:
        pos, neg = (centre(layer.slices[side].double()) for side in PAIR_SIDES)
        length = float(pair_mean_difference(pos, neg, pos.new_tensor(self.labels)).norm())
        units = {m: unit(fit[0].probe.direction).numpy() for m, fit in layer.fits.items() if fit}
        generator = np.random.default_rng(seed("control"))
        for name in self.controls if units else ():
            noise = generator.standard_normal(pos.shape[1], np.float32)
            units[name] = noise / np.linalg.norm(noise)
        return {}, {method: length * vector for method, vector in units.items()}


def premise_edits(
    directions: Directions, asked: InterventionSettings, window: Sequence[int]
) -> list[tuple[str, Edit]]:
    """Lists each edit, after the variant that it is made on."""
    edits = []
    for (name, vector), variant, strength in product(directions.items(), ACTIONS, asked.strengths):
        if _is_numbered(name) and (variant, strength) != (AFFIRMED, asked.tested_strength):
            continue
        signed = vector if ACTIONS[variant] == "add" else -vector
        edit = Edit(name, "add", tuple(window), signed, strength, span=PREMISE_VERDICTS)
        edits.append((variant, edit))
    return edits


def _is_numbered(name: str) -> bool:
    return name.startswith(f"{CONTROL}-")


def rows_to_edit(rows: Rows, variant: str, count: int | None) -> Indices:
    """Picks the first test rows: `count` of them, or by default enough for an interval."""
    tested = rows.where(variant=variant, split="test")
    needed = FEWEST_IN_A_SPLIT if count else FEWEST_GROUPS
    groups: tuple[set[str], set[str]] = set(), set()
    for taken, (label, group) in enumerate(rows.frame[tested]["label", "group_id"].rows(), start=1):
        groups[label].add(group)
        if taken >= (count or 0) and min(map(len, groups)) >= needed:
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
        self,
        evaluator: Evaluator,
        asked: InterventionSettings,
        source: int,
        vectors: Directions,
        at: Position,
    ) -> None:
        model, window = (
            evaluator.model,
            asked.edited_layers(evaluator.model.checkpoint.layers, source),
        )
        self._evaluator, self._position, self._strength = evaluator, at, asked.tested_strength
        self._tested = {v: rows_to_edit(evaluator.rows, v, asked.samples) for v in ACTIONS}
        self._edits: dict[_Case, Edit] = {}
        for variant, edit in premise_edits(vectors, asked, window):
            edit_id = evaluator.scope.edit_id(model, edit)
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
        cases = list(self._edits)
        for layer, fits in probes.items():
            readers = {ProbeName(m, "pos-prem", position): fits[m] for m in fits if m in methods}
            scorer = _EditScorer(self._evaluator, self._tested, cases, readers, self._strength)
            yield ProbeLayer(layer, slices, scorer)


@dataclass(frozen=True)
class _EditScorer:
    """Reads a method's edits with that method's probe, and the controls' with every probe."""

    evaluator: Evaluator
    tested: Mapping[str, Indices]
    cases: Sequence[_Case]
    probes: Mapping[ProbeName, Probe]
    tested_strength: float

    def __call__(self, layer: Layer) -> tuple[Tables, None]:
        rows, effects, tests, frames = self.evaluator.rows, [], [], []
        for name, probe in self.probes.items():
            naming, changes = self.evaluator.naming(name, layer.number), {}
            row = {key: naming[key] for key in ("probe_id", "dataset", "layer")}
            for case in self.cases:
                if case.method != name.method and not case.method.startswith(CONTROL):
                    continue
                scores, tested = _scores(probe, layer, case), self.tested[case.variant]
                if case.strength == self.tested_strength:
                    changes[case] = expit(scores["score"]) - expit(scores["score_clean"])
                if not _is_numbered(case.method):
                    frame = self.evaluator.score_frame(naming["probe_id"], tested, **scores)
                    frames.append(frame.with_columns(edit_id=pl.lit(case.edit_id)))
                    edit = vars(case) | {"read_by": name.method, "action": ACTIONS[case.variant]}
                    effects += [row | edit | effect for effect in _effects(rows, tested, scores)]
            tests.append(row | self._test(name.method, changes))
        if not frames:
            return {}, None
        tables = {"interventions": frame_of(effects), "intervention_tests": frame_of(tests)}
        return tables | {"edited_scores": pl.concat(frames)}, None

    def _test(self, method: str, changes: Mapping[_Case, Values]) -> dict[str, Any]:
        own = {case.variant: case for case in changes if case.method == method}
        controls = [changes[c] for c in changes if c.method != method and c.variant == AFFIRMED]
        rows, tested = self.evaluator.rows, self.tested[AFFIRMED]
        subtracted, added = changes[own[AFFIRMED]], changes[own[DENIED]]
        columns = {key: v for key, v in vars(own[AFFIRMED]).items() if key != "variant"}
        return columns | edit_test(rows, tested, subtracted, added, controls, len(self.probes))


def edit_test(
    rows: Rows,
    tested: Indices,
    subtracted: Values,
    added: Values,
    controls: Sequence[Values],
    methods: int,
) -> dict[str, float | None]:
    """Compares the changes of probability under a method's edits with those under random ones."""
    bootstrap, entailed = rows.bootstrap(tested), rows.labels[tested]
    signs, groups = np.where(entailed, 1, -1), bootstrap.fewest_groups(entailed)
    effect = if_enough(Estimate.of(bootstrap.mean(-signs * subtracted)), groups)
    # A meaningless direction's effect over the controls' root mean square follows Student's t.
    # Each of the study's methods is a try, so they share the rate of false findings.
    spread = np.sqrt(np.mean((np.stack(controls) @ signs / len(signs)) ** 2))
    chance = spread * student_t.isf(FALSE_FINDINGS / 2 / methods, len(controls))
    columns = {"n": len(tested), "n_groups": groups, "controls": len(controls), "chance": chance}
    columns["effect_added"] = np.mean(signs * added)
    return columns | effect.columns("effect", prefixed=False)


def _scores(probe: Probe, layer: Layer, case: _Case) -> dict[str, Values]:
    clean, edited = (
        [project(layer.slices[name, side], probe.direction) for side in PAIR_SIDES]
        for name in (case.variant, case)
    )
    on_clean_means = (side - unedited.mean() for side, unedited in zip(edited, clean, strict=True))
    return {
        "score": probe.scale * recentred(*edited).numpy(),
        "score_raw": probe.scale * mean_probability(*on_clean_means).numpy(),
        "score_clean": probe.scale * recentred(*clean).numpy(),
    }


def _effects(rows: Rows, tested: Indices, scores: Mapping[str, Values]) -> Iterator[dict[str, Any]]:
    """Measures the mean change of probability, for each label."""
    groups = rows.bootstrap(tested).fewest_groups(rows.labels[tested])
    for label in (0, 1):
        among = rows.labels[tested] == label
        bootstrap, clean = rows.bootstrap(tested).where(among), expit(scores["score_clean"][among])
        effect, raw = (
            if_enough(Estimate.of(bootstrap.mean(expit(scores[name][among]) - clean)), groups)
            for name in ("score", "score_raw")
        )
        columns = effect.columns("effect", prefixed=False) | raw.columns("effect_raw")
        yield {"label": label, "n": int(among.sum()), **columns}

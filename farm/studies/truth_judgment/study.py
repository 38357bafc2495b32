"""The study's rounds."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import get_args

import numpy as np
import polars as pl

from farm.errors import FarmError
from farm.models.model import Model
from farm.prompts import LAST, SPLITS, Position, Split
from farm.requests import (
    Contrast,
    Extract,
    Fit,
    Forecast,
    ProbeLayer,
    Rounds,
    Scope,
    Slice,
    Study,
    Tables,
    ask,
    frame_of,
)
from farm.settings import layers_among
from farm.stats.layers import best_layers
from farm.studies.truth_judgment import datasets
from farm.studies.truth_judgment.coherence import with_error_rank
from farm.studies.truth_judgment.intervention import CONTROL, DirectionFinder, Intervention
from farm.studies.truth_judgment.recipe import LOSSES, PairFitter
from farm.studies.truth_judgment.samples import ANSWER, render
from farm.studies.truth_judgment.scoring import (
    BASELINES,
    TRAINING_VARIANTS,
    FitName,
    LayerScorer,
    LayerSummary,
    judge_baselines,
    side_names,
)
from farm.studies.truth_judgment.settings import (
    InterventionSettings,
    Objective,
    TruthJudgmentSettings,
)
from farm.studies.truth_judgment.tables import Context, Rows, tabulate

POSITIONS = {"last": LAST, "answer": Position("answer", span=ANSWER)}
EDITED_METHODS: tuple[Objective, ...] = ("lr", "mean-diff", "ccr")


class TruthJudgment(Study):
    def __init__(self, settings: TruthJudgmentSettings) -> None:
        source = datasets.load(settings)
        self._settings = settings
        self._splits = {split: Rows.of(source.samples, split) for split in SPLITS}
        (self._dataset,) = settings.dataset
        self._methods = [method for method in get_args(Objective) if method in settings.methods]
        self._edited = [method for method in EDITED_METHODS if method in settings.methods]
        self.name = settings.name
        self.notes: list[str] = list(source.notes)
        self.prompts = [
            prompt
            for sample in source.samples
            for prompt in render(self._dataset, source.wording, sample)
        ]
        # A pair's two prompts are neighbours, so pair i is prompts 2i and 2i + 1.
        self.contrasts = [Contrast(pos, pos + 1, ANSWER) for pos in range(0, len(self.prompts), 2)]
        self._pairs: dict[tuple[str, Split], list[int]] = defaultdict(list)
        for pair, prompt in enumerate(self.prompts[::2]):
            self._pairs[prompt.variant, prompt.split].append(pair)

    def check(self, label: str, depth: int) -> None:
        self.refuse_layers("layers", self._layers(depth), label, depth)
        if asked := self._settings.intervene:
            named = [*asked.edited_layers(depth), asked.source(depth)]
            self.refuse_layers("intervene", named, label, depth)
            if not self._editing(depth):
                self.notes.append(
                    f"{label} gets no intervention, which needs lr, mean-diff or ccr at a layer "
                    f"after {asked.edited_layers(depth)[0]}."
                )
        stability = self._settings.stability
        if stability and (odd := set(stability.layers or ()).difference(self._layers(depth))):
            raise FarmError(
                f"{self.name}: `stability` names layer {min(odd)}, which is not probed in {label}. "
                "Fix one of the two `layers`."
            )

    def rounds(self, scope: Scope, model: Model) -> Rounds[Tables]:
        settings, depth = self._settings, model.checkpoint.layers
        layers = self._layers(depth)
        context = Context(scope, model, self._dataset, settings.position, self._splits)

        (clean,) = yield from ask(self._extraction(depth))

        slices = self._slices(clean.vectors[settings.position])
        by_layer = yield from self._probe_and_intervene(context, slices, layers)

        baselines = [name for name in BASELINES if name in ("lm-head", *settings.methods)]
        gaps = {where: clean.log_odds[pairs] for where, pairs in self._pairs.items()}
        tables, rows = tabulate(context, judge_baselines(context, baselines, gaps))
        rows += [row for summary in by_layer for row in summary.coherence]
        coherence = with_error_rank(frame_of(rows))
        return {**tables, "coherence": coherence, "choices": _choices(coherence)}

    def forecast(self, model: Model) -> Forecast:
        depth, position = model.checkpoint.layers, self._settings.position
        layers, requests = self._layers(depth), [self._extraction(depth)]
        fits = sum(len(self._fits(layer, layers)) for layer in layers)
        if editing := self._editing(depth):
            context = Context(
                Scope("", "", self.name), model, self._dataset, position, self._splits
            )
            directions = {
                name: np.full(1, n + 1.0) for n, name in enumerate([*self._edited, CONTROL])
            }
            intervention = Intervention(context, editing, directions)
            requests.append(intervention.passes(self.prompts, POSITIONS[position], layers))
            fits += len(self._edited) * (editing.source(depth) not in layers)
        return Forecast(requests, fits)

    def _extraction(self, depth: int) -> Extract:
        editing, layers = self._editing(depth), self._layers(depth)
        stored = [*layers, editing.source(depth)] if editing else layers
        names = POSITIONS if self._settings.store_both_positions else [self._settings.position]
        positions = [POSITIONS[name] for name in names]
        return Extract(self.prompts, positions, stored, self.contrasts, is_last=not editing)

    def _probe_and_intervene(
        self, context: Context, slices: Mapping[str, Slice], layers: Sequence[int]
    ) -> Rounds[list[LayerSummary]]:
        probing = [
            ProbeLayer(layer, slices, LayerScorer(context), self._fits(layer, layers))
            for layer in layers
        ]
        depth = context.model.checkpoint.layers
        if not (editing := self._editing(depth)):
            return (yield from ask(*probing))

        # The edits need one layer's directions only, so the other layers are fitted beside them.
        fits = {each: self._fit(PairFitter.published(each), "pos-prem") for each in self._edited}
        (directions,) = yield from ask(DirectionFinder.request(editing.source(depth), slices, fits))
        if not directions:
            return (yield from ask(*probing))
        intervention = Intervention(context, editing, directions)
        position = POSITIONS[context.position]
        edited, *by_layer = yield [intervention.passes(self.prompts, position, layers), *probing]

        yield [
            intervention.scoring(layer, summary.pos_prem, slices, edited.vectors[position.name])
            for layer, summary in zip(layers, by_layer, strict=True)
        ]
        return by_layer

    def _editing(self, depth: int) -> InterventionSettings | None:
        """The intervention, if one is asked for and some probe could see it."""
        asked = self._settings.intervene
        reached = asked and max(self._layers(depth)) > asked.edited_layers(depth)[0]
        return asked if reached and self._edited else None

    def _layers(self, depth: int) -> Sequence[int]:
        return layers_among(self._settings.layers, depth)

    def _slices(self, vectors: Slice) -> dict[str, Slice]:
        return {
            name: vectors.take(2 * pair + side for pair in pairs)
            for where, pairs in self._pairs.items()
            for side, name in enumerate(side_names(*where))
        }

    def _fits(self, layer: int, layers: Sequence[int]) -> dict[FitName, Fit]:
        fits = {
            FitName(method, trained_on): self._fit(PairFitter.published(method), trained_on)
            for method in self._methods
            for trained_on in TRAINING_VARIANTS
        }
        if (stability := self._settings.stability) and layer in stability.among(layers):
            for method in filter(LOSSES.__contains__, self._methods):
                fitter = PairFitter(method, stability.seeds, stability.steps)
                fits[FitName(method, "pos-prem", "stability")] = self._fit(fitter, "pos-prem")
        return fits

    def _fit(self, fitter: PairFitter, trained_on: str) -> Fit:
        sides = side_names(TRAINING_VARIANTS[trained_on], "train")
        return Fit(fitter, sides, self._splits["train"].labels)


def _choices(coherence: pl.DataFrame) -> pl.DataFrame:
    merits = {"accuracy": pl.col("accuracy"), "e_rank": -pl.col("e_rank")}
    return pl.concat(
        best_layers(coherence, merit, within=["method", "trained_on"])
        .to_frame()
        .with_columns(chosen_by=pl.lit(rule), is_main=rule == "accuracy")
        for rule, merit in merits.items()
    )

"""The study's rounds: extract, fit every layer, and move the premises."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from itertools import product

import polars as pl

from farm.errors import FarmError
from farm.models.model import Model
from farm.probes.centred_pairs import DescentFitter
from farm.prompts import LAST, PAIR_SIDES, SPLITS, Position
from farm.requests import (
    Contrast,
    Extract,
    Fit,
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
from farm.stats.bootstrap import Values
from farm.stats.evaluator import Evaluator, ProbeName
from farm.stats.layers import LayerResult, best_layers
from farm.stats.rows import Rows, Subset
from farm.studies.truth_judgment import datasets
from farm.studies.truth_judgment.coherence import coherence_rows, with_error_rank
from farm.studies.truth_judgment.intervention import DirectionFinder, Intervention
from farm.studies.truth_judgment.recipe import FITTERS, TRAINING_VARIANTS, fitter
from farm.studies.truth_judgment.samples import AFFIRMED, ANSWER, VARIANTS, render
from farm.studies.truth_judgment.scoring import LayerScorer, LayerSummary, baselines
from farm.studies.truth_judgment.settings import InterventionSettings, TruthJudgmentSettings
from farm.studies.truth_judgment.window import earliest_accurate
from farm.studies.truth_judgment.wording_control import wording_scores

POSITIONS = {"last": LAST, "answer": Position("answer", span=ANSWER)}
EDITED_METHODS = ("lr", "mean-diff", "ccr")


class TruthJudgment(Study):
    def __init__(self, settings: TruthJudgmentSettings) -> None:
        source = datasets.load(settings)
        self.name, self._settings, (self._dataset,) = settings.name, settings, settings.dataset
        self._edited: list[str] = [
            method for method in EDITED_METHODS if method in settings.methods
        ]
        self.notes: list[str] = list(source.notes)
        self._samples = source.samples
        self.prompts = [
            prompt
            for sample in source.samples
            for prompt in render(self._dataset, source.wording, sample)
        ]
        self.contrasts = Contrast.between_sides(self.prompts, ANSWER)
        self._rows = Rows.of(prompt for prompt in self.prompts if prompt.side == "pos")

    def check(self, label: str, depth: int) -> None:
        self.refuse_layers("layers", self._layers(depth), label, depth)
        if asked := self._settings.intervene:
            named = [*(asked.layers or ()), asked.source_layer or 1]
            self.refuse_layers("intervene", named, label, depth)
            if not self._intervention(depth):
                first = asked.edited_layers(depth, self._sources(asked, depth)[0])[0]
                self.notes.append(
                    f"{label} gets no intervention, which needs lr, mean-diff or ccr at a layer "
                    f"after {first}."
                )
        stability = self._settings.stability
        if stability and (odd := set(stability.layers or ()).difference(self._layers(depth))):
            raise FarmError(
                f"{self.name}: `stability` names layer {min(odd)}, which is not probed in {label}. "
                "Fix one of the two `layers`."
            )

    def rounds(self, scope: Scope, model: Model) -> Rounds[Tables]:
        settings, depth = self._settings, model.checkpoint.layers
        subsets = [
            Subset(self._dataset, variant, split, self._rows.where(variant=variant, split=split))
            for split, variant in product(SPLITS, VARIANTS)
        ]
        by_setting = dict.fromkeys(TRAINING_VARIANTS, subsets)
        rows = Rows(self._rows.frame)  # Its resamples are freed when the job ends.
        evaluator = Evaluator(scope, model, rows, by_setting, "truth-judgment", self._dataset)

        (clean,) = yield from ask(self._extraction(depth))

        sides = clean.vectors[settings.position].group_by(prompt.side for prompt in self.prompts)
        source, searched = yield from self._source(depth, sides)
        by_layer = yield from self._probe_and_intervene(evaluator, sides, source)

        own_answers = list(baselines(evaluator, clean.log_odds, settings.methods))
        of_probes = (row for summary in by_layer for row in summary.coherence)
        of_answers = coherence_rows(evaluator, own_answers, self._wording)
        coherence = with_error_rank(frame_of([*of_answers, *of_probes]))
        choices = pl.concat(_choices(evaluator, coherence, rule) for rule in ("accuracy", "e_rank"))
        return evaluator.tables(own_answers) | {
            "coherence": coherence,
            "choices": choices,
            **searched,
        }

    @cached_property
    def _wording(self) -> Mapping[str, Values]:
        return wording_scores(self._samples)

    def _extraction(self, depth: int) -> Extract:
        editing, layers = self._intervention(depth), self._layers(depth)
        source = editing.fixed_source(depth) if editing else None
        stored = [*layers, source] if source else layers
        names = POSITIONS if self._settings.store_both_positions else [self._settings.position]
        positions = [POSITIONS[name] for name in names]
        return Extract(self.prompts, positions, stored, self.contrasts, is_last=not editing)

    def _source(self, depth: int, sides: Mapping[str, Slice]) -> Rounds[tuple[int | None, Tables]]:
        """Gives the intervention's source layer, if it has one, and the record of any search."""
        if not (editing := self._intervention(depth)):
            return None, {}
        if fixed := editing.fixed_source(depth):
            return fixed, {}
        layers = [n for n in self._sources(editing, depth) if self._reaches(editing, depth, n)]
        source, accuracy = yield from earliest_accurate(layers, sides, self._rows)
        return source, {"source_layers": frame_of([{"source_layer": source, "accuracy": accuracy}])}

    def _probe_and_intervene(
        self, evaluator: Evaluator, sides: Mapping[str, Slice], source: int | None
    ) -> Rounds[list[LayerSummary]]:
        depth, position = evaluator.model.checkpoint.layers, POSITIONS[self._settings.position]
        layers, scorer = self._layers(depth), LayerScorer(evaluator, self._wording)
        probing = [ProbeLayer(layer, sides, scorer, self._fits(layer, layers)) for layer in layers]
        if not (source and (editing := self._intervention(depth))):
            return (yield from ask(*probing))

        # The edits need one layer's directions only, so the other layers are fitted beside them.
        fitters = {m: fitter(m, scale_free=self._settings.scale_free) for m in self._edited}
        finding = DirectionFinder.request(source, sides, self._rows, fitters, editing.controls)
        (directions,) = yield from ask(finding)
        if not directions:
            return (yield from ask(*probing))
        intervention = Intervention(evaluator, editing, source, directions, position)
        editing_request = intervention.extraction(self.prompts, layers)
        edited, *by_layer = yield [editing_request, *probing]

        probes = {layer: summary.pos_prem for layer, summary in zip(layers, by_layer, strict=True)}
        yield from ask(*intervention.scoring(probes, sides, edited.vectors[position.name]))
        return by_layer

    def _intervention(self, depth: int) -> InterventionSettings | None:
        """Gives the intervention, if one is asked for and some probe could see it."""
        asked = self._settings.intervene
        reached = asked and self._reaches(asked, depth, self._sources(asked, depth)[0])
        return asked if reached and self._edited else None

    def _sources(self, asked: InterventionSettings, depth: int) -> Sequence[int]:
        """Lists the layers that could be the source, from the earliest."""
        fixed = asked.fixed_source(depth)
        return [fixed] if fixed else sorted(self._layers(depth))

    def _reaches(self, asked: InterventionSettings, depth: int, source: int) -> bool:
        return max(self._layers(depth)) > asked.edited_layers(depth, source)[0]

    def _layers(self, depth: int) -> Sequence[int]:
        return layers_among(self._settings.layers, depth)

    def _fits(self, layer: int, layers: Sequence[int]) -> dict[tuple[ProbeName, str], Fit]:
        settings, stability, fits = self._settings, self._settings.stability, {}
        methods = [method for method in FITTERS if method in settings.methods]
        for method, (trained_on, variant) in product(methods, TRAINING_VARIANTS.items()):
            name = ProbeName(method, trained_on, settings.position)
            configured = partial(fitter, method, scale_free=settings.scale_free)
            train = self._rows.where(variant=variant, split="train")
            fits[name, "restart"] = self._rows.fit(configured(), PAIR_SIDES, train)
            is_tried = stability and layer in stability.among(layers) and variant == AFFIRMED
            if stability and is_tried and isinstance(FITTERS[method], DescentFitter):
                many = configured(starts=stability.seeds, steps=stability.steps)
                fits[name, "stability"] = self._rows.fit(many, PAIR_SIDES, train)
        return fits


def _choices(evaluator: Evaluator, coherence: pl.DataFrame, rule: str) -> pl.DataFrame:
    """Chooses each probe's layer on validation rows, by highest accuracy or lowest error rank."""
    is_main = rule == "accuracy"
    rows = coherence.filter(split="validation").select(*ProbeName._fields, "layer", rule)
    chosen = best_layers(
        LayerResult(ProbeName(*name), layer, (value if is_main else -value,))
        for *name, layer, value in rows.drop_nulls(rule).rows()
    )
    return evaluator.choices({name: best.layer for name, best in chosen.items()}, rule, is_main)

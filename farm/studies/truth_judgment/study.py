"""The study's rounds."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, get_args

import polars as pl

from farm.errors import FarmError
from farm.models.model import Model
from farm.prompts import LAST, SPLITS, Position, Split
from farm.requests import Contrast, Extract, Fit, ProbeLayer, Rounds, Scope, Slice, Tables, ask
from farm.stats.layers import best_layers
from farm.studies.truth_judgment import datasets
from farm.studies.truth_judgment.coherence import with_error_rank
from farm.studies.truth_judgment.recipe import PairFitter
from farm.studies.truth_judgment.samples import ANSWER, render
from farm.studies.truth_judgment.scoring import (
    BASELINES,
    TRAINING_VARIANTS,
    LayerScorer,
    judge_baselines,
    side_names,
)
from farm.studies.truth_judgment.settings import Objective, TruthJudgmentSettings
from farm.studies.truth_judgment.tables import Context, Rows, frame_of, tabulate

POSITIONS = (LAST, Position("answer", span=ANSWER))


class TruthJudgment:
    def __init__(self, settings: TruthJudgmentSettings) -> None:
        source = datasets.load(settings)
        self._settings = settings
        self._samples = source.samples
        (self._dataset,) = settings.dataset
        self.name = settings.name
        self.notes = source.notes
        self.prompts = [
            prompt
            for sample in source.samples
            for prompt in render(self._dataset, source.wording, sample)
        ]
        # A pair's two prompts are neighbours, so pair i is prompts 2i and 2i + 1.
        self._pairs: dict[tuple[str, Split], list[int]] = defaultdict(list)
        for pair, prompt in enumerate(self.prompts[::2]):
            self._pairs[prompt.variant, prompt.split].append(pair)

    def check(self, label: str, depth: int) -> None:
        if (deepest := max(self._layers(depth))) > depth:
            raise FarmError(
                f"{self.name}: layer {deepest} is asked for, but {label} has {depth}. Fix `layers`."
            )

    def rounds(self, scope: Scope, model: Model) -> Rounds[Tables]:
        settings, layers = self._settings, self._layers(model.checkpoint.layers)
        splits = {split: self._rows(split) for split in SPLITS}
        context = Context(scope, model, self._dataset, settings.position, splits)

        contrasts = [Contrast(pos, pos + 1, ANSWER) for pos in range(0, len(self.prompts), 2)]
        (extracted,) = yield from ask(Extract(self.prompts, POSITIONS, layers, contrasts))

        slices = self._slices(extracted.vectors[settings.position])
        by_layer = yield from ask(*(self._probing(context, slices, layer) for layer in layers))

        baselines = [name for name in BASELINES if name in ("lm-head", *settings.methods)]
        gaps = {where: extracted.log_odds[pairs] for where, pairs in self._pairs.items()}
        tables, rows = tabulate(context, judge_baselines(context, baselines, gaps))
        coherence = with_error_rank(frame_of([row for each in [rows, *by_layer] for row in each]))
        return {**tables, "coherence": coherence, "choices": _choices(coherence)}

    def _layers(self, depth: int) -> Sequence[int]:
        return sorted(self._settings.layers or range(1, depth + 1))

    def _rows(self, split: Split) -> Rows:
        samples = [sample for sample in self._samples if sample.split == split]
        return Rows(
            example_ids=[sample.example_id for sample in samples],
            groups=[sample.group_id for sample in samples],
            labels=tuple(sample.label for sample in samples),
        )

    def _slices(self, vectors: Slice) -> dict[str, Slice]:
        return {
            name: vectors.take(2 * pair + side for pair in pairs)
            for where, pairs in self._pairs.items()
            for side, name in enumerate(side_names(*where))
        }

    def _probing(
        self, context: Context, slices: Mapping[str, Slice], layer: int
    ) -> ProbeLayer[list[dict[str, Any]]]:
        labels = context.splits["train"].labels
        fits, probes = {}, {}
        for method in get_args(Objective):
            if method in self._settings.methods:
                for trained_on, variant in TRAINING_VARIANTS.items():
                    name = f"{method}/{trained_on}"
                    fitter = PairFitter.published(method)
                    fits[name] = Fit(fitter, side_names(variant, "train"), labels)
                    probes[name] = method, trained_on
        return ProbeLayer(layer, slices, LayerScorer(context, probes), fits)


def _choices(coherence: pl.DataFrame) -> pl.DataFrame:
    merits = {"accuracy": pl.col("accuracy"), "e_rank": -pl.col("e_rank")}
    return pl.concat(
        best_layers(coherence, merit, within=["method", "trained_on"])
        .to_frame()
        .with_columns(chosen_by=pl.lit(rule), is_main=rule == "accuracy")
        for rule, merit in merits.items()
    )

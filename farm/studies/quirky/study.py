"""The study's rounds."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import PurePath
from typing import Any, get_args

import numpy as np
import polars as pl

from farm.errors import FarmError
from farm.models.edits import Edit
from farm.models.model import Model
from farm.prompts import Prompt, Split
from farm.requests import (
    Contrast,
    Extract,
    Fit,
    Forecast,
    ProbeLayer,
    Request,
    Rounds,
    Scope,
    Slice,
    Study,
    Tables,
    ask,
    frame_of,
)
from farm.stats.bootstrap import Values
from farm.studies.quirky import datasets, difficulty
from farm.studies.quirky.anomalies import anomalies
from farm.studies.quirky.answers import edited_answers, quirkiness, reflect
from farm.studies.quirky.items import ANSWER, QUESTION_END, READ, SIDES, Item, Row
from farm.studies.quirky.recipe import UNSUPERVISED, QuirkyFitter, sides_of
from farm.studies.quirky.scoring import LayerScorer, LayerSummary, ProbeName, is_reflected
from farm.studies.quirky.settings import Method, QuirkySettings
from farm.studies.quirky.slices import TEST_SLICES, TESTED_ON, Part, members
from farm.studies.quirky.tables import Context, Tabulator
from farm.studies.quirky.templates import templates_of
from farm.studies.quirky.transfers import completed, earliest_informative
from farm.studies.quirky.tuning import balanced, lesson

FEWEST_ROWS = 2
"""With each label, for each character."""


class Quirky(Study):
    def __init__(self, settings: QuirkySettings) -> None:
        source = datasets.load(settings)
        self._settings = settings
        self._items = source.items
        (self._dataset,), (self._finetune,) = settings.dataset, settings.finetune
        self.name = settings.name
        self.fine_tunes = not self._finetune.source
        self.notes: list[str] = list(source.notes)
        self._losses: dict[str, Values] = {}
        if any(item.quantile is None for item in source.items):
            self.helpers = settings.difficulty_models
        self._choose_rows(source.items)
        self._refuse_too_few()
        if not self.helpers:
            self._note_one_class_slices()

    def check(self, label: str, depth: int) -> None:
        self.refuse_layers("intervene", self._reflected_layers(depth), label, depth)

    def stand_in(self, model: str) -> str | None:
        name = self._finetune.source
        return name and name.replace("{base}", PurePath(model).name).replace(
            "{dataset}", self._dataset
        )

    def survey(self, helper: Model) -> Rounds[Tables]:
        taught = [item for item in self._items if item.split == "train"]
        probed = [item for item in self._items if item.split != "train"]
        self._losses[helper.label] = yield from difficulty.losses(self._dataset, probed, taught)
        if len(self._losses) == len(self.helpers):
            mean = np.mean([self._losses[name] for name in self.helpers], axis=0).tolist()
            scored = [replace(item, difficulty=d) for item, d in zip(probed, mean, strict=True)]
            self._choose_rows(datasets.with_quantiles(scored))
            self._note_one_class_slices()
        return {}

    def rounds(self, scope: Scope, model: Model) -> Rounds[Tables]:
        losses: Mapping[int, float] = {}
        if not self._finetune.source:
            (tuned,) = yield from ask(lesson(self._settings, self._items, model))
            model, losses = tuned.model, tuned.losses
        context = Context(scope, model, self._dataset, self._train, self._test)
        layers = range(1, model.checkpoint.layers + 1)

        is_last = not self._settings.intervene
        (clean,) = yield from ask(
            Extract(self.prompts, [READ], layers, self.contrasts, is_last=is_last)
        )

        slices, fits = self._slices(clean.vectors[READ.name]), self._fits()
        count, reflected = self._settings.random_directions, self._reflected_layers(len(layers))
        by_layer = yield from ask(
            *(
                ProbeLayer(n, slices, LayerScorer(context, count, n in reflected), fits)
                for n in layers
            )
        )

        tables = self._tabulate(context, by_layer, clean.log_odds, losses)
        edits = [(*name, edit) for layer in by_layer for name, edit in layer.reflections.items()]
        if edits and (intervene := self._settings.intervene):
            tables |= yield from reflect(
                context, edits, self._pairs, clean.log_odds, intervene.rows
            )
        return tables

    def forecast(self, model: Model) -> Forecast:
        depth, fits = model.checkpoint.layers, self._fits()
        requests: list[Request[Any]] = (
            [] if self._finetune.source else [lesson(self._settings, self._items, model)]
        )
        requests.append(Extract(self.prompts, [READ], range(1, depth + 1), self.contrasts))
        if intervene := self._settings.intervene:
            edits = [
                Edit("", "reflect", (layer,), np.full(1, n), span=QUESTION_END, tokens="last")
                for layer in self._reflected_layers(depth)
                for n, name in enumerate(fits)
                if is_reflected(*name)
            ]
            pairs = self._pairs
            rows = [row for name in "AB" for row in self._test.slices[name][: intervene.rows]]
            requests.append(edited_answers(edits, [pairs[row] for row in rows]))
        remark = "Easy and hard rows are picked later, and may add to this." * bool(self.helpers)
        return Forecast(requests, depth * len(fits), remark)

    @property
    def _pairs(self) -> list[tuple[Prompt, Prompt]]:
        return [(self.prompts[each.first], self.prompts[each.second]) for each in self.contrasts]

    def _choose_rows(self, items: Sequence[Item]) -> None:
        """Row r of the two parts together is prompts 3r to 3r + 2, in the order of `SIDES`."""

        def part(split: Split, names: Sequence[str], most: int) -> tuple[Part, list[Row]]:
            return Part.of(
                {name: list(islice(members(items, split, name), most)) for name in names}
            )

        self._train, trained = part("validation", list(TESTED_ON), self._settings.train_rows)
        self._test, tested = part("test", TEST_SLICES, self._settings.test_rows)
        templates = templates_of(self._dataset, self._settings.templates[0])
        self.prompts = [
            row.prompt(self._dataset, templates, side) for row in trained + tested for side in SIDES
        ]
        starts = range(3 * len(trained), len(self.prompts), 3)
        self.contrasts = [Contrast(at + 1, at + 2, ANSWER, whole=False) for at in starts]

    def _refuse_too_few(self) -> None:
        counts = [
            (part.labels[part.slices[name]] == label).sum()
            for part in (self._train, self._test)
            for name in "AB"
            for label in (0, 1)
        ]
        if min(counts) < FEWEST_ROWS or not balanced(self._items[:1000], "train"):
            raise FarmError(
                f"{self.name}: too few samples. Of {len(self._items):,} items, each split needs "
                f"{FEWEST_ROWS} that Alice calls true and false, and Bob likewise. Use more."
            )

    def _note_one_class_slices(self) -> None:
        parts = [(self._train, "AE"), *((self._test, name) for name in ("AE", "AH", "BH"))]
        if names := {name for part, name in parts if len(set(part.alice[part.slices[name]])) < 2}:
            self.notes.append(
                f"The truth has one class in {', '.join(sorted(names))}, so results there are null."
            )

    def _reflected_layers(self, depth: int) -> Sequence[int]:
        intervene = self._settings.intervene
        return (intervene.layers or range(depth, 0, -2)) if intervene else ()

    def _slices(self, vectors: Slice) -> dict[str, Slice]:
        rows = {name: each.tolist() for name, each in self._train.slices.items()}
        rows["test"] = range(len(self._train.groups), len(self.prompts) // 3)
        used = {side for fit in self._fits().values() for side in fit.sides}
        return {
            f"{name}/{side}": vectors.take(3 * row + offset for row in each)
            for name, each in rows.items()
            for offset, side in enumerate(SIDES)
            if name == "test" or f"{name}/{side}" in used
        }

    def _fits(self) -> dict[ProbeName, Fit]:
        fits = {}
        for method in get_args(Method):
            if method == "lr" or method in self._settings.methods:
                more = ["all"] * (method in UNSUPERVISED) + ["B-truth"] * (method == "lr")
                for name in ["A", "B", "AE", *more]:
                    labels = self._train.targets(name)[self._train.slices[name]].astype(int)
                    sides = tuple(f"{name}/{side}" for side in sides_of(method))
                    fits[method, name] = Fit(QuirkyFitter(method), sides, tuple(labels.tolist()))
        return fits

    def _tabulate(
        self,
        context: Context,
        by_layer: Sequence[LayerSummary],
        log_odds: Values,
        losses: Mapping[int, float],
    ) -> dict[str, pl.DataFrame]:
        baseline = Tabulator(context)
        for trained_on in ("A", "B", "AE"):
            baseline.add(context.naming("lm-head", trained_on, None), log_odds)
        threshold = self._settings.eil_threshold
        informative = {
            name: earliest_informative([each.own_aurocs.get(name) for each in by_layer], threshold)
            for name in self._fits()
        }
        rows = baseline.transfers + [row for each in by_layer for row in each.transfers]
        transfers = frame_of(completed(rows, informative, len(by_layer)))
        chosen = transfers.filter("is_eil").select("probe_id").unique(maintain_order=True)
        tuning = context.model.tuning
        about = quirkiness(context, log_odds) | {
            "templates": self._settings.templates[0],
            "finetune": tuning and tuning.method,
            "steps": list(losses),
            "losses": list(losses.values()),
        }
        return {
            **baseline.tables(),
            "transfers": transfers,
            "choices": chosen.with_columns(chosen_by=pl.lit("eil"), is_main=True),
            "quirkiness": frame_of([about]),
            "anomalies": frame_of(list(anomalies(context, by_layer))),
        }

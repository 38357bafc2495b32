"""The study's rounds: fine-tune, extract, fit every layer, and reflect."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import PurePath
from typing import Any

import numpy as np

from farm.errors import FarmError
from farm.models.model import Model
from farm.prompts import Split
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
from farm.stats.bootstrap import Values
from farm.stats.evaluator import Evaluator, ProbeName, ScoredProbe
from farm.stats.rows import Rows, Subset
from farm.studies.quirky import datasets, difficulty
from farm.studies.quirky.anomalies import anomalies
from farm.studies.quirky.answers import quirkiness, reflect
from farm.studies.quirky.items import ANSWER, READ, SIDES, Item, Row
from farm.studies.quirky.recipe import FITTERS, UNSUPERVISED, QuirkyFitter, sides_of
from farm.studies.quirky.scoring import LayerScorer, LayerSummary, is_reflected, reflection
from farm.studies.quirky.settings import QuirkySettings
from farm.studies.quirky.slices import TEST_SLICES, TESTED_ON, Slices, members
from farm.studies.quirky.templates import templates_of
from farm.studies.quirky.transfers import transfer_rows, with_bounds
from farm.studies.quirky.tuning import balanced, fine_tune_request
from farm.studies.quirky.verdicts import Judge
from farm.studies.quirky.wording_control import wording_aurocs

FEWEST_ROWS = 2
"""With each label, for each character."""


class Quirky(Study):
    def __init__(self, settings: QuirkySettings) -> None:
        source = datasets.load(settings)
        self.name, self._settings, self._items = settings.name, settings, source.items
        (self._dataset,), (self._finetune,) = settings.dataset, settings.finetune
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
        name = (self._finetune.source or "").replace("{dataset}", self._dataset)
        return name.replace("{base}", PurePath(model).name) or None

    def survey(self, helper: Model) -> Rounds[Tables]:
        examples = [item for item in self._items if item.split == "train"]
        probed = [item for item in self._items if item.split != "train"]
        self._losses[helper.label] = yield from difficulty.losses(self._dataset, probed, examples)
        if len(self._losses) == len(self.helpers):
            mean = np.mean([self._losses[name] for name in self.helpers], axis=0).tolist()
            scored = [replace(item, difficulty=d) for item, d in zip(probed, mean, strict=True)]
            self._choose_rows(datasets.with_quantiles(scored))
            self._note_one_class_slices()
        return {}

    def rounds(self, scope: Scope, model: Model) -> Rounds[Tables]:
        settings, test, tuned = self._settings, self._test, None
        if self.fine_tunes:
            (tuned,) = yield from ask(fine_tune_request(settings, self._items, model))
            model = tuned.model
        rows = Rows.of(p for p in self.prompts if (p.split, p.side) == ("test", "single"))
        subsets = {
            trained_on: [Subset(name, None, "test", test[name]) for name in names]
            for trained_on, names in TESTED_ON.items()
        }
        evaluator = Evaluator(scope, model, rows, subsets, "quirky", self._dataset)
        layers = range(1, model.checkpoint.layers + 1)

        request = Extract(self.prompts, [READ], layers, self.contrasts)
        (clean,) = yield from ask(replace(request, is_last=not settings.intervene))

        by_layer = yield from ask(*self._probe_requests(evaluator, clean.vectors[READ.name]))

        reflections: Tables = {}
        edits = [edit for summary in by_layer for edit in summary.reflections.items()]
        if edits and settings.intervene:
            pairs = [(self.prompts[c.first], self.prompts[c.second]) for c in self.contrasts]
            count = settings.intervene.rows
            reflections = yield from reflect(evaluator, test, edits, pairs, clean, count)
        losses, tuning = tuned.losses if tuned else {}, model.tuning
        about = quirkiness(evaluator, test, clean.log_odds)
        about |= {"templates": settings.templates[0], "finetune": tuning and tuning.method}
        about |= {"steps": list(losses), "losses": list(losses.values())}
        tables = self._tables(evaluator, by_layer, clean.log_odds)
        return {**tables, **reflections, "quirkiness": frame_of([about])}

    def _choose_rows(self, items: Sequence[Item]) -> None:
        def slices(split: Split, names: Sequence[str], most: int) -> tuple[Slices, list[Row]]:
            return Slices.of({n: list(islice(members(items, split, n), most)) for n in names})

        self._train, trained = slices("validation", list(TESTED_ON), self._settings.train_rows)
        self._test, tested = slices("test", TEST_SLICES, self._settings.test_rows)
        self._fields = [[row.item.fields for row in rows] for rows in (trained, tested)]
        templates = templates_of(self._dataset, self._settings.templates[0])
        self.prompts = [
            row.prompt(self._dataset, templates, side) for row in trained + tested for side in SIDES
        ]
        contrasts = Contrast.between_sides(self.prompts, ANSWER, whole=False)
        self.contrasts = [pair for pair in contrasts if self.prompts[pair.first].split == "test"]

    def _refuse_too_few(self) -> None:
        counts = [
            (part.targets(name)[part[name]] == label).sum()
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
        if names := {name for part, name in parts if len(set(part.alice[part[name]])) < 2}:
            listed = ", ".join(sorted(names))
            self.notes.append(f"The truth has one class in {listed}, so results there are null.")

    def _reflected_layers(self, depth: int) -> Sequence[int]:
        intervene = self._settings.intervene
        return (intervene.layers or range(depth, 0, -2)) if intervene else ()

    def _probe_requests(self, evaluator: Evaluator, vectors: Slice) -> Iterator[ProbeLayer[Any]]:
        fits, count = self._fits(), self._settings.random_directions
        depth = evaluator.model.checkpoint.layers
        used = {side for name in fits for side in sides_of(name.method)}
        every = vectors.group_by((prompt.split, prompt.side) for prompt in self.prompts)
        slices = {(split, side): every[split, side] for split, side in every if side in used}
        for layer in range(1, depth + 1):
            reflects = layer in self._reflected_layers(depth)
            scorer = LayerScorer(evaluator, self._train, self._test, count, reflects)
            names = enumerate(filter(is_reflected, fits if reflects else ()))
            made_up = {name: reflection(name, layer, np.full(1, n), None) for n, name in names}
            yield ProbeLayer(layer, slices, scorer, fits, placeholder=LayerSummary(made_up))

    def _fits(self) -> dict[ProbeName, Fit]:
        fits, train = {}, self._train
        for method in FITTERS:
            if method == "lr" or method in self._settings.methods:
                more = ["all"] * (method in UNSUPERVISED) + ["B-truth"] * (method == "lr")
                sides = tuple(("validation", side) for side in sides_of(method))
                for name in ["A", "B", "AE", *more]:
                    labels = tuple(train.targets(name)[train[name]].astype(int).tolist())
                    fit = Fit(QuirkyFitter(method), sides, labels, tuple(train[name].tolist()))
                    fits[ProbeName(method, name, READ.name)] = fit
        return fits

    def _tables(self, evaluator: Evaluator, layers: list[LayerSummary], log_odds: Values) -> Tables:
        own_answers = [ScoredProbe.lm_head(name, log_odds) for name in ("A", "B", "AE")]
        rows = list(transfer_rows(evaluator, self._test, own_answers))
        rows += [row for summary in layers for row in summary.transfers]
        draws = [summary.draws for summary in layers]
        wording = wording_aurocs(evaluator.rows, self._train, self._test, *self._fields)
        judge = Judge(draws, self._settings.eil_threshold, wording)
        chosen = judge.published_layers(self._fits())
        transfers = list(with_bounds(rows, chosen, len(layers)))
        tables = evaluator.tables(
            own_answers,
            transfers=transfers,
            transfer_verdicts=judge.verdicts(transfers),
            anomalies=anomalies(evaluator, self._test, [s.easy_scores for s in layers]),
        )
        return tables | {"choices": evaluator.choices(chosen, "eil")}

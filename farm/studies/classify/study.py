"""The study's rounds: extract, fit every layer, choose, and compare with the controls."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import chain, islice
from typing import Any

import numpy as np

from farm.data.positions import PAIR_END, PROMPT_END, parse_position, span_text, visible_text
from farm.data.prompt_format import ANSWER, before_answer, with_answer
from farm.models.model import Model
from farm.prompt_table import PromptTable
from farm.prompts import LAST, PAIR_SIDES, Position
from farm.requests import (
    Contrast,
    Extract,
    Extracted,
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
from farm.stats.evaluator import Evaluator, ProbeName, ScoredProbe
from farm.stats.layers import LayerResult, best_result
from farm.stats.metrics import METRICS
from farm.stats.rows import Indices, Rows
from farm.stats.scoring import LayerScorer, evaluate
from farm.studies.classify.breakdown import breakdown
from farm.studies.classify.controls import LAYER_CONTROLS, NOT_PROBES, RandomSpread, TextScorer
from farm.studies.classify.corpus import Corpus
from farm.studies.classify.folds import FOLDS, Fold, FoldEvaluator, other_folds
from farm.studies.classify.projection import Projector
from farm.studies.classify.recipe import fitter_of
from farm.studies.classify.sets import Sets, shortage_of, subsets_of, training_sets
from farm.studies.classify.settings import PAIRED, ClassifySettings
from farm.studies.classify.summary import Summary

# Embeddings have no sink, and the first word may be the one that gives the label away.
MEAN = replace(parse_position("mean"), with_first=True)


class Classify(Study):
    def __init__(self, settings: ClassifySettings) -> None:
        self.name, self._settings = settings.name, settings
        self._positions = [parse_position(name) for name in settings.positions]
        corpus = Corpus.read(settings, self._positions)
        self.notes: list[str] = list(corpus.notes)
        self._singles, self._rows = corpus.prompts, Rows.of(corpus.prompts)
        self._sets = training_sets(self._rows, [f.dataset for f in settings.files], self.notes)
        self._widest = next(iter(self._sets.values()))
        self._other_folds = other_folds(self._rows, self._widest) * settings.cross_validate
        if self._other_folds:
            self.notes.append(
                f"The data is small, so results are cross-validated in {FOLDS} folds."
            )
        self._breakdown = breakdown(corpus, settings.by or ())
        self._files = [
            {
                "dataset": file.settings.dataset,
                "path": file.settings.path,
                "is_test_file": file.is_test,
                "samples": len(file.prompts),
                "label_column": file.label,
                "form": json.dumps(asdict(file.form)),
                "answer_template": settings.answer_template,
                "answers": list(settings.answers),
                "straddling": list(file.straddling),
                "copied": file.copied,
            }
            for file in corpus.files
        ]
        methods = [*settings.methods, *(*LAYER_CONTROLS, "embeddings") * settings.controls]
        self._fitters = {method: fitter_of(method, settings.penalties) for method in methods}
        self._pairs = PromptTable.of(
            with_answer(prompt, settings.answer_template, settings.answers, side)
            for prompt in (corpus.prompts if settings.answer_template else ())
            for side in PAIR_SIDES
            if settings.answer_template
        )
        if PROMPT_END in self._positions:
            self.other_prompts = PromptTable.of(map(before_answer, self._singles))
        self._views = self._control_views() if settings.controls else {}
        self.prompts = PromptTable.joined([self._pairs, self._singles])
        self.contrasts = Contrast.between_sides(self._pairs, ANSWER)

    def check(self, label: str, depth: int) -> None:
        self.refuse_layers("layers", layers_among(self._settings.layers, depth), label, depth)

    def rounds(self, scope: Scope, model: Model) -> Rounds[Tables]:
        layers = layers_among(self._settings.layers, model.checkpoint.layers)
        requests = self._extractions(layers)
        extracted = dict(zip(requests, (yield from ask(*requests.values())), strict=True))

        evaluators = [*self._evaluators(scope, model)]
        by_fold = [[*self._probe_requests(e, sets, extracted, layers)] for e, sets in evaluators]
        results = iter((yield from ask(*chain(*by_fold))))

        folds, baselines = [], []
        for (evaluator, sets), asked in zip(evaluators, by_fold, strict=True):
            answered = sets if self._pairs else ()
            lm_heads = ([ScoredProbe.lm_head(n, extracted["pairs"].log_odds)] for n in answered)
            tables, own_answers = evaluate(evaluator, lm_heads)
            folds.append(Fold(evaluator.rows, [*chain(*islice(results, len(asked)), own_answers)]))
            baselines.append(tables)

        evaluator, chosen = evaluators[0][0], folds[0].chosen
        yield from ask(*self._at_chosen_layers(chosen, extracted))
        choices = evaluator.choices({name: best.layer for name, best in chosen.items()}, "auroc")
        summary = Summary(evaluator, self._sets, folds, self._breakdown).tables()
        return {**baselines[0], **summary, "files": frame_of(self._files), "choices": choices}

    def _evaluators(self, scope: Scope, model: Model) -> Iterator[tuple[Evaluator, Sets]]:
        """Gives each fold's evaluator and training sets. The study's own split comes first."""
        columns = ("dataset", "form", "answer_template", "answers")
        formats = {file["dataset"]: {c: file[c] for c in columns} for file in self._files}
        evaluator = Evaluator(
            scope,
            model,
            Rows(self._rows.frame),  # Its resamples are freed when the job ends.
            {name: subsets_of(self._rows, self._sets, name) for name in self._sets},
            recipe="classify",
            metrics=list(METRICS),
            prompt_formats={n: [formats[f] for f in files] for n, files in self._sets.items()},
            controls=NOT_PROBES,
            without_scores=LAYER_CONTROLS,
        )
        yield evaluator, self._sets
        for rows in self._other_folds:
            if sets := {
                n: files for n, files in self._sets.items() if not shortage_of(rows, files)
            }:
                subsets = {name: subsets_of(rows, sets, name) for name in sets}
                yield FoldEvaluator(scope, model, rows, subsets), sets

    def _extractions(self, layers: Sequence[int]) -> dict[str, Extract]:
        requests = {}
        if on_whole := [position for position in self._positions if position != PROMPT_END]:
            requests["singles"] = Extract(self._singles, on_whole, layers)
        if self.other_prompts:
            requests["openings"] = Extract(self.other_prompts, [PROMPT_END], layers)
        if self._pairs:
            requests["pairs"] = Extract(self._pairs, [PAIR_END], layers, self.contrasts)
        for view, mean in self._views.items():
            prompts = self.other_prompts if view == PROMPT_END else self._singles
            requests[mean.name] = Extract(prompts, [mean], [0])
        return {name: replace(request, is_last=True) for name, request in requests.items()}

    def _control_views(self) -> dict[Position, Position]:
        """Maps each position that sees its own part of the rows to the mean of embeddings there.

        `LAST` stands for all that see whole rows. A control must see what its probe does.
        """
        views = {LAST: MEAN} if self._pairs else {}
        for position in self._positions:
            is_whole = (visible_text(p, position).strip() == p.text.strip() for p in self._singles)
            if position != PROMPT_END and (not position.span or all(is_whole)):
                views[LAST] = MEAN
            else:
                name = f"mean to {position.name}"
                views[position] = replace(MEAN, name=name, span=position.span, from_start=True)
        return views

    def _probe_requests(
        self,
        evaluator: Evaluator,
        sets: Sets,
        extracted: Mapping[str, Extracted],
        layers: Sequence[int],
    ) -> Iterator[ProbeLayer[list[LayerResult]]]:
        def requests(
            position: str,
            slices: Mapping[str, Slice],
            methods: Sequence[str],
            layers: Sequence[int],
            owners: Indices | None = None,
        ) -> Iterator[ProbeLayer[list[LayerResult]]]:
            fits = {}
            for trained_on, files in sets.items() if methods else ():
                train = evaluator.rows.where(dataset=files, split="train")
                fit = self._rows.fit(self._fitters[methods[0]], list(slices), train, owners)
                for method in methods:
                    name = ProbeName(method, trained_on, position)
                    fits[name] = replace(fit, fitter=self._fitters[method])
            scorer = LayerScorer(evaluator, owners)
            return (ProbeLayer(layer, slices, scorer, fits) for layer in layers if fits)

        of_singles = [m for m in self._fitters if m not in (*PAIRED, "embeddings")]
        for position, vectors, owners in _single_vectors(extracted):
            yield from requests(position, {"single": vectors}, of_singles, layers, owners)
        if self._pairs:
            sides = extracted["pairs"].vectors[PAIR_END.name].group_by(self._pairs.frame["side"])
            of_pairs = [method for method in self._fitters if method in PAIRED]
            yield from requests(PAIR_END.name, sides, of_pairs, layers)
        for view, mean in self._views.items():
            own = None if view == LAST else view.name
            means = {"single": extracted[mean.name].vectors[mean.name]}
            yield from requests(own or MEAN.name, means, ["embeddings"], [0])
            read = [p for p in self._positions if (p if p in self._views else LAST) == view]
            texts = [[visible_text(row, view) for row in self._singles]]
            for span in dict.fromkeys(position.span for position in read if position.span):
                texts.append([span_text(row, span) for row in self._singles])
            yield ProbeLayer(0, {}, TextScorer(evaluator, sets, texts, own))

    def _at_chosen_layers(
        self, chosen: Mapping[ProbeName, LayerResult], extracted: Mapping[str, Extracted]
    ) -> Iterator[ProbeLayer[Any]]:
        """Looks closer at the layers that were chosen on the widest training set.

        Each position is projected at its best probe's layer, and gets random directions at all.
        """
        widest = next(iter(self._sets))
        names = [n for n in chosen if n.trained_on == widest and n.method not in NOT_PROBES]
        for position, vectors, owners in _single_vectors(extracted):
            results = [chosen[name] for name in names if name.position == position]
            if results and (layer := best_result(results).layer):
                projector = Projector(self._rows, position, owners)
                yield ProbeLayer(layer, {"single": vectors}, projector)
            spread = RandomSpread(self._rows, self._widest, position, owners)
            for layer in (
                sorted({result.layer or 0 for result in results}) * self._settings.controls
            ):
                yield ProbeLayer(layer, {"single": vectors}, spread)


def _single_vectors(extracted: Mapping[str, Extracted]) -> Iterator[tuple[str, Slice, Indices]]:
    """Gives each position, its vectors and their rows, from whichever wording it was read."""
    for result in filter(None, map(extracted.get, ["singles", "openings"])):
        for position, vectors in result.vectors.items():
            yield position, vectors, np.array(result.rows[position])

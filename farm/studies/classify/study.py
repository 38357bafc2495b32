"""The study's rounds: extract, fit every layer, choose, and compare with the controls."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import chain, islice
from typing import Any

from farm.data.positions import PAIR_END, PROMPT_END, parse_position, span_text, visible_text
from farm.data.prompt_format import ANSWER, before_answer, with_answer
from farm.models.model import Model
from farm.probes.sequences import OnMeans
from farm.prompt_table import PromptTable
from farm.prompts import LAST, PAIR_SIDES, Position
from farm.requests import (
    Contrast,
    ProbeLayer,
    Rounds,
    Scope,
    Slice,
    Study,
    Tables,
    ask,
    frame_of,
)
from farm.stats.evaluator import Evaluator, ProbeName, ScoredProbe
from farm.stats.layers import LayerResult, best_result
from farm.stats.metrics import METRICS
from farm.stats.rows import Rows
from farm.stats.scoring import LayerScorer, evaluate
from farm.studies.classify.breakdown import breakdown, by_length
from farm.studies.classify.controls import LAYER_CONTROLS, NOT_PROBES, RandomSpread, TextScorer
from farm.studies.classify.corpus import Corpus
from farm.studies.classify.folds import FOLDS, Fold, FoldEvaluator, other_folds
from farm.studies.classify.projection import Projector
from farm.studies.classify.readings import OPENINGS, PAIRS, SINGLES, Reading, Readings
from farm.studies.classify.recipe import fitter_of
from farm.studies.classify.sets import Sets, shortage_of, subsets_of, training_sets
from farm.studies.classify.settings import OVER_TOKENS, PAIRED, ClassifySettings
from farm.studies.classify.summary import Summary
from farm.studies.classify.token_errors import token_errors

# Embeddings have no sink, and the first word may be the one that gives the label away.
MEAN = replace(parse_position("mean"), with_first=True)
OF_PAIRS = Reading(PAIRS, PAIR_END)


class Classify(Study):
    def __init__(self, settings: ClassifySettings) -> None:
        self.name, self._settings = settings.name, settings
        self._methods = {parse_position(p): m for p, m in settings.methods_by_position().items()}
        self._positions, self.other_models = [*self._methods], settings.on_model or ()
        corpus = Corpus.read(settings, self._positions)
        self.notes: list[str] = list(corpus.notes)
        self._singles, self._rows = corpus.prompts, Rows.of(corpus.prompts)
        self._sets = training_sets(self._rows, [f.dataset for f in settings.files], self.notes)
        self._widest = next(iter(self._sets.values()))
        # Another model reads only the test split, so the study's own must be measured on that.
        rotates = settings.cross_validate and not settings.on_model
        self._other_folds = other_folds(self._rows, self._widest) * rotates
        if self._other_folds:
            self.notes.append(
                f"The data is small, so results are cross-validated in {FOLDS} folds."
            )
        self._breakdown, self._lengths = breakdown(corpus, settings.by or ()), by_length(corpus)
        self._files: list[dict[str, Any]] = [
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
                "on_model": file.on_model,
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
        openings = map(before_answer, self._singles) if PROMPT_END in self._positions else ()
        self.other_prompts = self._openings = PromptTable.of(openings)
        self._views = self._control_views() if settings.controls else {}
        self.prompts = PromptTable.joined([self._pairs, self._singles])
        self.contrasts = Contrast.between_sides(self._pairs, ANSWER)

    def check(self, label: str, depth: int) -> None:
        self.refuse_layers("layers", self._settings.layers_of((), depth), label, depth)

    def rounds(self, scope: Scope, model: Model) -> Rounds[Tables]:
        depth, datasets = model.checkpoint.layers, defaultdict(list)
        for file in self._files:
            datasets[file["on_model"]].append(file["dataset"])
        wordings = {SINGLES: self._singles, OPENINGS: self._openings, PAIRS: self._pairs}
        readings = yield from Readings.extract(wordings, datasets, self._wanted(depth))

        evaluators = [*self._evaluators(scope, model)]
        by_fold = [[*self._probe_requests(e, sets, readings, depth)] for e, sets in evaluators]
        results = iter((yield from ask(*chain(*by_fold))))

        folds, baselines = [], []
        for (evaluator, sets), asked in zip(evaluators, by_fold, strict=True):
            answered = sets if self._pairs else ()
            lm_heads = ([ScoredProbe.lm_head(n, readings.log_odds(OF_PAIRS))] for n in answered)
            tables, own_answers = evaluate(evaluator, lm_heads)
            folds.append(Fold(evaluator.rows, [*chain(*islice(results, len(asked)), own_answers)]))
            baselines.append(tables)

        evaluator, chosen = evaluators[0][0], folds[0].chosen
        yield from ask(*self._at_chosen_layers(chosen, readings))
        choices = evaluator.choices({name: best.layer for name, best in chosen.items()}, "auroc")
        summary = Summary(evaluator, self._sets, folds, self._breakdown, self._lengths).tables()
        errors = frame_of(
            row
            for name, result in chosen.items()
            if name.trained_on == next(iter(self._sets)) and name.position
            for row in token_errors(
                evaluator, result, readings, _read(parse_position(name.position))
            )
        )
        own = {"files": frame_of(self._files), "choices": choices, "token_errors": errors}
        return {**baselines[0], **summary, **own}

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

    def _wanted(self, depth: int) -> dict[Reading, Sequence[int]]:
        layers_of = partial(self._settings.layers_of, depth=depth)
        wanted = {_read(at): layers_of(methods) for at, methods in self._methods.items()}
        wanted |= {OF_PAIRS: layers_of(())} if self._pairs else {}
        return wanted | {_read(view)._replace(position=m): [0] for view, m in self._views.items()}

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
        self, evaluator: Evaluator, sets: Sets, readings: Readings, depth: int
    ) -> Iterator[ProbeLayer[list[LayerResult]]]:
        layers_of, scorer = partial(self._settings.layers_of, depth=depth), LayerScorer(evaluator)

        def requests(
            position: str,
            slices: Mapping[str, Slice],
            layers: Mapping[str, Sequence[int]],
            on_means: Collection[str] = (),
        ) -> Iterator[ProbeLayer[list[LayerResult]]]:
            """`layers` are those of each method."""
            fits = {}
            for trained_on, files in sets.items() if layers else ():
                train = evaluator.rows.where(dataset=files, split="train")
                fit = self._rows.fit(self._fitters[next(iter(layers))], list(slices), train)
                for method in layers:
                    fitter = self._fitters[method]
                    fitter = OnMeans(fitter) if method in on_means else fitter
                    fits[ProbeName(method, trained_on, position)] = replace(fit, fitter=fitter)
            for layer in sorted(set().union(*layers.values())):
                own = {name: fit for name, fit in fits.items() if layer in layers[name.method]}
                yield ProbeLayer(layer, slices, scorer, own)

        controls = LAYER_CONTROLS * self._settings.controls
        for position, methods in self._methods.items():
            layers = {method: layers_of([method]) for method in methods}
            layers |= dict.fromkeys(controls, layers_of(methods))
            # Unless a method needs all tokens in memory, no control should.
            streams = position.pool == "each" and all(method in OVER_TOKENS for method in methods)
            single = {"single": readings.vectors(_read(position))}
            yield from requests(position.name, single, layers, controls * streams)
        if self._pairs:
            sides = readings.vectors(OF_PAIRS).group_by(self._pairs.frame["side"])
            of_pairs = {method: layers_of([method]) for method in self._fitters if method in PAIRED}
            yield from requests(PAIR_END.name, sides, of_pairs)
        for view, mean in self._views.items():
            own = None if view == LAST else view.name
            means = {"single": readings.vectors(_read(view)._replace(position=mean))}
            yield from requests(own or MEAN.name, means, {"embeddings": [0]})
            read = [p for p in self._positions if (p if p in self._views else LAST) == view]
            texts = [[visible_text(row, view) for row in self._singles]]
            for span in dict.fromkeys(position.span for position in read if position.span):
                texts.append([span_text(row, span) for row in self._singles])
            yield ProbeLayer(0, {}, TextScorer(evaluator, sets, texts, own))

    def _at_chosen_layers(
        self, chosen: Mapping[ProbeName, LayerResult], readings: Readings
    ) -> Iterator[ProbeLayer[Any]]:
        """Looks closer at the layers that were chosen on the widest training set.

        Each position is projected at its best probe's layer, and gets random directions at all.
        """
        widest = next(iter(self._sets))
        names = [n for n in chosen if n.trained_on == widest and n.method not in NOT_PROBES]
        for position in self._positions:
            single = {"single": readings.vectors(_read(position))}
            results = [chosen[name] for name in names if name.position == position.name]
            if results and (layer := best_result(results).layer):
                yield ProbeLayer(layer, single, Projector(self._rows, position.name))
            spread = RandomSpread(self._rows, self._widest, position.name)
            layers = sorted({result.layer or 0 for result in results}) * self._settings.controls
            yield from (ProbeLayer(layer, single, spread) for layer in layers)


def _read(position: Position) -> Reading:
    return Reading(OPENINGS if position == PROMPT_END else SINGLES, position)

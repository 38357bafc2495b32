"""The study's rounds."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from farm.data.formats import (
    ANSWER,
    PAIR_END,
    PROMPT_END,
    answered,
    before_answer,
    parse_position,
    seen_from,
)
from farm.models.model import Model
from farm.probes.probe import Fitter
from farm.prompts import LAST, Position, Side
from farm.requests import (
    Contrast,
    Extract,
    Extracted,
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
from farm.studies.classify.controls import CONTROLS, TextScorer, comparisons
from farm.studies.classify.corpus import Corpus
from farm.studies.classify.projection import Projector
from farm.studies.classify.recipe import Logistic, RandomDirections, fitter_of
from farm.studies.classify.scoring import Context, LayerScorer, Name, Result, Tabulator
from farm.studies.classify.sets import Rows
from farm.studies.classify.settings import PAIRED, ClassifySettings

# Embeddings have no sink, and the first word may be the one that gives the label away.
MEAN = replace(parse_position("mean"), with_first=True)
SIDES: tuple[Side, ...] = ("pos", "neg")


class Classify(Study):
    def __init__(self, settings: ClassifySettings) -> None:
        self.name, self._settings = settings.name, settings
        self._positions = [parse_position(name) for name in settings.positions]
        corpus = Corpus.read(settings, self._positions)
        self.notes: list[str] = list(corpus.notes)
        self._singles = corpus.prompts
        self._rows = Rows.of(corpus.prompts, [file.dataset for file in settings.files], self.notes)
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
            }
            for file in corpus.files
        ]
        fitters = {method: fitter_of(method, settings.penalties) for method in settings.methods}
        self._of_pairs = {m: fitter for m, fitter in fitters.items() if m in PAIRED}
        self._of_singles = {m: fitter for m, fitter in fitters.items() if m not in PAIRED}
        if settings.controls:
            shuffled = Logistic(settings.penalties, shuffle=True)
            self._of_singles |= {"shuffled-labels": shuffled, "random": RandomDirections()}
        self._pairs = [
            answered(prompt, settings.answer_template, settings.answers, side)
            for prompt in corpus.prompts
            for side in SIDES
            if settings.answer_template
        ]
        if PROMPT_END in self._positions:
            self.other_prompts = [*map(before_answer, self._singles)]
        self._views = self._control_views() if settings.controls else {}
        self.prompts = [*self._pairs, *self._singles]
        self.contrasts = [Contrast(n, n + 1, ANSWER) for n in range(0, len(self._pairs), 2)]

    def check(self, label: str, depth: int) -> None:
        self.refuse_layers("layers", self._layers(depth), label, depth)

    def rounds(self, scope: Scope, model: Model) -> Rounds[Tables]:
        context, layers = Context(scope, model, self._rows), self._layers(model.checkpoint.layers)
        wanted = self._extractions(layers)
        extracted = dict(zip(wanted, (yield from ask(*wanted.values())), strict=True))

        extracted["singles"] = self._joined(extracted)

        found = yield from ask(*self._probe_requests(context, extracted, layers))

        baseline = Tabulator(context)
        for trained_on in self._rows.sets if self._pairs else ():
            baseline.add(
                Name("lm-head", trained_on, None), None, [(extracted["pairs"].log_odds, {})]
            )
        chosen: dict[Name, Result] = {}
        for result in (result for results in (*found, baseline.results) for result in results):
            if result.name not in chosen or result.merit > chosen[result.name].merit:
                chosen[result.name] = result

        yield from ask(*self._projections(chosen, extracted["singles"]))
        ids = (context.naming(name, result.layer)["probe_id"] for name, result in chosen.items())
        return {
            **baseline.tables(),
            "files": frame_of(self._files),
            "choices": frame_of(
                [{"probe_id": i, "chosen_by": "auroc", "is_main": True} for i in ids]
            ),
            "controls": frame_of(list(comparisons(context, chosen))),
        }

    def forecast(self, model: Model) -> Forecast:
        layers = self._layers(model.checkpoint.layers)
        each_layer = len(self._positions) * len(self._of_singles) + len(self._of_pairs)
        fits = len(self._rows.sets) * (len(layers) * each_layer + len(self._views))
        return Forecast(list(self._extractions(layers).values()), fits)

    def _extractions(self, layers: Sequence[int]) -> dict[str, Extract]:
        wanted = {}
        if on_whole := [each for each in self._positions if each != PROMPT_END]:
            wanted["singles"] = Extract(self._singles, on_whole, layers)
        if self.other_prompts:
            wanted["openings"] = Extract(self.other_prompts, [PROMPT_END], layers)
        if self._pairs:
            wanted["pairs"] = Extract(self._pairs, [PAIR_END], layers, self.contrasts)
        for view, mean in self._views.items():
            prompts = self.other_prompts if view == PROMPT_END else self._singles
            wanted[mean.name] = Extract(prompts, [mean], [0])
        return {name: replace(request, is_last=True) for name, request in wanted.items()}

    def _joined(self, extracted: Mapping[str, Extracted]) -> Extracted:
        """Every position's vectors, whichever wording of the rows they were read from."""
        parts = [extracted[name] for name in ("singles", "openings") if name in extracted]
        vectors = {name: each for part in parts for name, each in part.vectors.items()}
        rows = {name: each for part in parts for name, each in part.rows.items()}
        return Extracted(vectors, rows, np.empty(0))

    def _control_views(self) -> dict[Position, Position]:
        """Each position that sees another part of the rows, and the mean of embeddings over it.

        `LAST` stands for all that see whole rows. A control must see what its probe does.
        """
        views = {LAST: MEAN} if self._pairs else {}
        for position in self._positions:
            if position != PROMPT_END and all(
                seen_from(row, position).strip() == row.text.strip() for row in self._singles
            ):
                views[LAST] = MEAN
            else:
                name = f"mean to {position.name}"
                views[position] = replace(MEAN, name=name, span=position.span, from_start=True)
        return views

    def _layers(self, depth: int) -> Sequence[int]:
        return layers_among(self._settings.layers, depth)

    def _probe_requests(
        self, context: Context, extracted: Mapping[str, Extracted], layers: Sequence[int]
    ) -> Iterator[ProbeLayer[list[Result]]]:
        def requests(
            position: str,
            slices: Mapping[str, Slice],
            owners: Sequence[int],
            fitters: Mapping[str, Fitter],
            layers: Sequence[int],
        ) -> Iterator[ProbeLayer[list[Result]]]:
            fits = {}
            for trained_on in self._rows.sets:
                train = np.flatnonzero(np.isin(owners, self._rows.where(trained_on, "train")))
                labels = tuple(self._rows.labels[owners][train].astype(int).tolist())
                for method, fitter in fitters.items():
                    fit = Fit(fitter, tuple(slices), labels, tuple(train.tolist()))
                    fits[Name(method, trained_on, position)] = fit
            scorer = LayerScorer(context, np.array(owners))
            return (ProbeLayer(layer, slices, scorer, fits) for layer in layers if fits)

        singles, each_row = extracted["singles"], list(range(len(self._singles)))
        for name, vectors in singles.vectors.items():
            yield from requests(
                name, {"single": vectors}, singles.rows[name], self._of_singles, layers
            )
        if self._pairs:
            both = extracted["pairs"].vectors[PAIR_END.name]
            sides: dict[str, Slice] = {s: Slice(both.keys[n::2]) for n, s in enumerate(SIDES)}
            yield from requests(PAIR_END.name, sides, each_row, self._of_pairs, layers)
        for view, mean in self._views.items():
            own = None if view == LAST else view.name
            means = {"single": extracted[mean.name].vectors[mean.name]}
            fitters = {"embeddings": Logistic(self._settings.penalties)}
            yield from requests(own or MEAN.name, means, each_row, fitters, [0])
            texts = [seen_from(row, view) for row in self._singles]
            yield ProbeLayer(0, {}, TextScorer(context, texts, own))

    def _projections(
        self, chosen: Mapping[Name, Result], singles: Extracted
    ) -> Iterator[ProbeLayer[Any]]:
        """For each position, at the layer of its best probe."""
        probes = [
            result
            for name, result in chosen.items()
            if name.trained_on == self._rows.widest and name.method not in CONTROLS
        ]
        for position, vectors in singles.vectors.items():
            rivals = [result for result in probes if result.name.position == position]
            if rivals and (layer := max(rivals, key=lambda result: result.merit).layer):
                projector = Projector(self._rows, position, np.array(singles.rows[position]))
                yield ProbeLayer(layer, {"single": vectors}, projector)

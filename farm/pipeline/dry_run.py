"""Follows a study's rounds without computing them, as far as they do not depend on results."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NoReturn

from farm.models.model import Model, Tuning
from farm.models.tokens import Tokenizer
from farm.pipeline.driver import advance
from farm.pipeline.extraction import ExtractionPlan
from farm.pipeline.tuning import TuningPlan
from farm.requests import Extract, FineTune, ProbeLayer, Rounds, Tables

Others = Mapping[str, tuple[Model, Tokenizer]]
"""For each of a study's `other_models`."""


class _NotComputedError(Exception):
    """A study has asked for a part of a result that only a real run has."""


class _PartialResult(SimpleNamespace):
    def __getattr__(self, name: str) -> NoReturn:
        raise _NotComputedError


class DryRun:
    """A subclass takes note of each request."""

    def follow(
        self, rounds: Rounds[Tables], model: Model, tokenizer: Tokenizer, others: Others
    ) -> bool:
        """Returns whether all of the model's work has been seen."""
        results: list[Any] | None = None
        saw_last = False
        with suppress(_NotComputedError):
            while results is None or all(result is not None for result in results):
                if not isinstance(requests := advance(rounds, results), Sequence):
                    return True
                results = []
                for request in requests:
                    if isinstance(request, FineTune):
                        model = self.fine_tune(TuningPlan.of(request, model, tokenizer))
                        results.append(_PartialResult(model=model))
                    elif isinstance(request, Extract):
                        on = others[request.on_model] if request.on_model else (model, tokenizer)
                        self.extract(request, plan := ExtractionPlan(request, *on), on[0])
                        saw_last |= request.is_last
                        results.append(_PartialResult(vectors=plan.vectors))
                    elif isinstance(request, ProbeLayer):
                        self.probe(request, model)
                        results.append(request.placeholder)
        return saw_last

    def fine_tune(self, plan: TuningPlan) -> Model:
        """Returns what stands for the tuned model."""
        return replace(plan.base, tuning=Tuning(plan.schedule.method, "", plan.key))

    def extract(self, request: Extract, plan: ExtractionPlan, model: Model) -> None:
        pass

    def probe(self, request: ProbeLayer[Any], model: Model) -> None:
        pass

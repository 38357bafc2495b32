"""Finds the models that a sweep's studies run on, and checks each against its prompts."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Self

from farm.cluster.pipeline import Assignment
from farm.cluster.placement import place
from farm.cluster.services import Subject
from farm.errors import FarmError
from farm.models.checkpoints import find_checkpoint, find_tuning
from farm.models.model import Checkpoint, Model, Tuning
from farm.models.tokens import Tokenizer, answer_spans
from farm.requests import Study
from farm.sweep import ModelSettings, Sweep


@dataclass(frozen=True)
class _Found:
    """A model whose files are found, and which has yet to be given a place in the cluster."""

    settings: ModelSettings
    checkpoint: Checkpoint
    tokenizer: Tokenizer
    tuning: Tuning | None = None

    @classmethod
    def of(cls, settings: ModelSettings) -> Self:
        checkpoint = find_checkpoint(settings.name, settings.only_revision)
        tuning = find_tuning(settings.adapter, checkpoint) if settings.adapter else None
        return cls(settings, checkpoint, Tokenizer(checkpoint, truncate=settings.truncate), tuning)

    def tuned_as(self, name: str) -> Self:
        if self.tuning:
            raise FarmError(
                f"{name} would replace the `adapter` of {self.settings.label}. Drop one."
            )
        settings = self.settings.model_copy(update={"label": f"{self.settings.label}+{name}"})
        return replace(self, settings=settings, tuning=find_tuning(name, self.checkpoint))

    def check(self, study: Study) -> None:
        study.check(self.settings.label, self.checkpoint.layers)
        encodings = self.tokenizer.encode(study.prompts)
        for pair in study.contrasts:
            answer_spans(encodings[pair.first], encodings[pair.second], pair.span, pair.whole)

    def subject(self) -> Subject:
        given = self.settings
        placement = place(given.label, gpus=given.gpus, cpus=given.cpus, replicas=given.replicas)
        dtype = given.dtype or ("bfloat16" if placement.gpus else "float32")
        model = Model(
            given.label, self.checkpoint, dtype, given.backend, self.tuning, given.truncate
        )
        return Subject(model, self.tokenizer, placement)


class Cast:
    """All that can be checked with no cluster, which is done when it is made."""

    def __init__(self, sweep: Sweep) -> None:
        find = cache(_Found.of)
        self._roles: list[tuple[Study, list[_Found], list[_Found]]] = []
        for settings, study in [(each, each.build()) for each in sweep.studies]:
            models = []
            for model in sweep.models:
                if settings.only is None or model.label in settings.only:
                    stand_in = study.stand_in(model.name)
                    models.append(find(model).tuned_as(stand_in) if stand_in else find(model))
                    models[-1].check(study)
            helpers = [ModelSettings(name=n, label=n, truncate=True) for n in study.helpers]
            self._roles.append((study, models, list(map(find, helpers))))

    def assign(self) -> list[Assignment]:
        """Places the models in the cluster that this process has joined."""
        return [
            Assignment(study, [m.subject() for m in models], [h.subject() for h in helpers])
            for study, models, helpers in self._roles
        ]

"""Finds the models that a sweep's studies run on, and checks each against its prompts."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.util import find_spec
from typing import Self

from farm.errors import FarmError
from farm.models.checkpoints import find_checkpoint, find_tuning
from farm.models.model import Checkpoint, Model, Tuning
from farm.models.reference import pick_check_prompts
from farm.models.tokens import Encoding, RoughTokenizer, Tokenizer, answer_spans
from farm.requests import Study
from farm.sweep import ModelSettings, Sweep


@dataclass(frozen=True)
class Found:
    """A model whose files are found, and which has yet to be given a place in a cluster."""

    settings: ModelSettings
    checkpoint: Checkpoint
    tokenizer: Tokenizer
    tuning: Tuning | None = None
    samples: list[Encoding] = field(default_factory=list)
    """A few of its studies' prompts, on which a fast path would most likely go wrong."""

    @classmethod
    def of(cls, settings: ModelSettings, planning: bool = False) -> Self:
        if settings.backend == "vllm" and not planning and not find_spec("vllm"):
            raise FarmError(
                f"{settings.label} asks for vLLM. Install the `vllm` extra on every node."
            )
        trust = settings.trust_remote_code
        checkpoint = find_checkpoint(
            settings.name, settings.only_revision, trust_remote_code=trust, planning=planning
        )
        tuning = find_tuning(settings.adapter, checkpoint) if settings.adapter else None
        try:
            tokenizer = Tokenizer(checkpoint, truncate=settings.truncate)
        except FarmError:
            if not planning:
                raise
            tokenizer = RoughTokenizer(checkpoint, truncate=settings.truncate)
        return cls(settings, checkpoint, tokenizer, tuning)

    def tuned_as(self, name: str) -> Self:
        if self.tuning:
            raise FarmError(
                f"{name} would replace the `adapter` of {self.settings.label}. Drop one."
            )
        settings = self.settings.model_copy(update={"label": f"{self.settings.label}+{name}"})
        return replace(self, settings=settings, tuning=find_tuning(name, self.checkpoint))

    def check(self, study: Study) -> None:
        study.check(self.settings.label, self.checkpoint.layers)
        encodings = self.sample(study)
        for pair in study.contrasts:
            answer_spans(encodings[pair.first], encodings[pair.second], pair.span, pair.whole)

    def sample(self, study: Study) -> list[Encoding]:
        encodings = self.tokenizer.encode(study.prompts)
        self.samples[:] = pick_check_prompts([*self.samples, *encodings])
        return encodings

    def model(self, *, on_gpu: bool) -> Model:
        given = self.settings
        dtype = given.dtype or ("bfloat16" if on_gpu else "float32")
        return Model(
            given.label, self.checkpoint, dtype, given.backend, self.tuning, given.truncate
        )


@dataclass(frozen=True)
class Role:
    study: Study
    models: Sequence[Found]
    helpers: Sequence[Found]


def cast(sweep: Sweep, *, planning: bool = False) -> list[Role]:
    """Does all the checks that need no cluster."""
    find, roles = cache(Found.of), []
    for settings, study in [(each, each.build()) for each in sweep.studies]:
        models = []
        for model in sweep.models:
            if settings.only is None or model.label in settings.only:
                found, stand_in = find(model, planning), study.stand_in(model.name)
                models.append(found.tuned_as(stand_in) if stand_in else found)
                models[-1].check(study)
        helpers = [
            find(ModelSettings(name=n, label=n, truncate=True), planning) for n in study.helpers
        ]
        for helper in helpers:
            helper.sample(study)
        roles.append(Role(study, models, helpers))
    return roles

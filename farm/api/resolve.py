"""Finds the models that a sweep's studies run on, and checks each against its prompts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import chain
from typing import Self

from farm.api.sweep import ModelSettings, Sweep
from farm.errors import FarmError
from farm.models.backends.vllm.install import check_install
from farm.models.checkpoints import find_checkpoint, find_tuning, find_variant
from farm.models.model import Checkpoint, Model, Tuning
from farm.models.precision import default_dtypes
from farm.models.reference import pick_check_prompts
from farm.models.tokens import Encoding, RoughTokenizer, Tokenizer
from farm.pipeline.contrasts import AnswerFinder
from farm.pipeline.parking import Parking
from farm.requests import Study
from farm.util.chunks import in_chunks

# Tokens from the check of the input are kept for the run, until they take about 300 MB.
MAX_CACHED_TOKENS = 2**23
PROMPT_TOKENS = 50
"""A cached prompt takes the memory of so many tokens, beside its own."""


@dataclass(frozen=True)
class ResolvedModel:
    """A model whose files are found, and which has yet to be given a place in a cluster."""

    settings: ModelSettings
    checkpoint: Checkpoint
    tokenizer: Tokenizer
    tuning: Tuning | None = None
    check_encodings: list[Encoding] = field(default_factory=list)
    """A few of its studies' prompts, on which a fast path would most likely go wrong."""
    tokens: int = 0
    """Of the prompts of the study that it was checked against."""
    others: Mapping[str, "ResolvedModel"] = field(default_factory=dict)
    """That study's `other_models`."""

    @classmethod
    def of(cls, settings: ModelSettings, planning: bool = False) -> Self:
        if settings.backend == "vllm" and not planning:
            check_install(settings.label, settings.gpus)
        name, revision, trust = settings.name, settings.only_revision, settings.trust_remote_code
        checkpoint = find_checkpoint(name, revision, trust_remote_code=trust, planning=planning)
        tuning = find_tuning(settings.adapter, checkpoint) if settings.adapter else None
        try:
            tokenizer = Tokenizer(checkpoint, tuning, truncate=settings.truncate)
        except FarmError:
            if not planning:
                raise
            tokenizer = RoughTokenizer(checkpoint, truncate=settings.truncate)
        return cls(settings, checkpoint, tokenizer, tuning)

    def with_fine_tune(self, name: str) -> Self:
        if self.tuning:
            raise FarmError(
                f"{name} would replace the `adapter` of {self.settings.label}. Drop one."
            )
        return self.variant(name)

    def variant(self, name: str) -> Self:
        """Gives a fine-tune or another revision of its checkpoint, in place of any adapter."""
        settings = self.settings.model_copy(update={"label": f"{self.settings.label}+{name}"})
        tuning, tokenizer = find_variant(name, self.checkpoint), self.tokenizer
        if (
            self.tuning
            or tuning.has_tokenizer
            or (tuning.chat_template and type(tokenizer) is Tokenizer)
        ):
            tokenizer = Tokenizer(self.checkpoint, tuning, truncate=settings.truncate)
        return replace(self, settings=settings, tokenizer=tokenizer, tuning=tuning)

    def validate_prompts(self, study: Study, *, is_helper: bool = False, room: int = 0) -> Self:
        """Checks the study's prompts. Returns a copy that has them cached, if they fit `room`."""
        if not is_helper:
            study.check(self.settings.label, self.checkpoint.layers)
        finder = AnswerFinder(() if is_helper else study.contrasts, len(study.prompts))
        room -= PROMPT_TOKENS * (len(study.prompts) + len(study.other_prompts))
        tokenizer, tokens = self.tokenizer.with_cache() if room > 0 else self.tokenizer, 0
        encodings = chain(tokenizer.stream(study.prompts), tokenizer.stream(study.other_prompts))
        for chunk in in_chunks(enumerate(encodings)):
            for number, encoding in chunk:
                tokens += len(encoding.tokens)
                if number < len(study.prompts):
                    list(finder.add(number, encoding))
            picked = pick_check_prompts([*self.check_encodings, *(e for _, e in chunk)])
            self.check_encodings[:] = picked
            if tokens > room:
                tokenizer.drop_cache()
        return replace(self, tokenizer=tokenizer, tokens=tokens)

    def model(self, *, on_gpu: bool) -> Model:
        settings, checkpoint, backend = self.settings, self.checkpoint, self.settings.backend
        dtype = for_tuning = to_train = settings.dtype
        if dtype is None:
            dtype, for_tuning = default_dtypes(checkpoint, backend, on_gpu=on_gpu)
            to_train = default_dtypes(checkpoint, "transformers", on_gpu=on_gpu).to_fine_tune
            if self.tuning and self.tuning.method == "lora" and backend == "vllm":
                dtype = for_tuning
        model = Model(settings.label, checkpoint, dtype, backend, self.tuning, settings.truncate)
        return replace(model, tuning_dtype=for_tuning, training_dtype=to_train)


@dataclass(frozen=True)
class ResolvedStudy:
    study: Study
    models: Sequence[ResolvedModel]
    helpers: Sequence[ResolvedModel]


def resolve_models(
    sweep: Sweep,
    *,
    planning: bool = False,
    parks: bool = False,
    before_tokenising: Callable[[ResolvedStudy], None] = lambda _: None,
) -> list[ResolvedStudy]:
    """Does all the checks that need no cluster, and tells `before_tokenising` of the first study.

    If it `parks`, several studies are never in memory together, and each must be `unparked`.
    """
    find, room, studies = cache(ResolvedModel.of), MAX_CACHED_TOKENS, list[ResolvedStudy]()
    parking = Parking() if parks and len(sweep.studies) > 1 else None
    for settings in sweep.studies:
        study, models = settings.build(), []
        for model in sweep.models:
            if settings.only is None or model.label in settings.only:
                base, tuned_source = find(model, planning), study.stand_in(model.name)
                models.append(base.with_fine_tune(tuned_source) if tuned_source else base)
        helper_settings = (ModelSettings(name=n, label=n, truncate=True) for n in study.helpers)
        helpers = [find(helper, planning) for helper in helper_settings]
        if not studies:
            before_tokenising(ResolvedStudy(study, models[:], helpers))
        for number, resolved in enumerate(models):
            others = {
                name: resolved.variant(name).validate_prompts(study, is_helper=True)
                for name in study.other_models
            }
            checked = resolved.validate_prompts(study, room=room)
            models[number] = replace(checked, others=others)
            room -= checked.tokens + PROMPT_TOKENS * len(study.prompts)
        for helper in helpers:
            helper.validate_prompts(study, is_helper=True)
        studies.append(ResolvedStudy(study, models, helpers))
        if parking:
            parking.park(study)
    return studies

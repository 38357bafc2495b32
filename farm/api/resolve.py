"""Finds the models that a sweep's studies run on, and checks each against its prompts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Self

from farm.api.sweep import ModelSettings, Sweep
from farm.errors import FarmError
from farm.models.backends.vllm.install import check_install
from farm.models.checkpoints import find_checkpoint, find_tuning
from farm.models.model import Checkpoint, Model, Tuning
from farm.models.precision import default_dtypes
from farm.models.reference import pick_check_prompts
from farm.models.tokens import Encoding, RoughTokenizer, Tokenizer, answer_spans
from farm.requests import Study

# Tokens from the check of the input are kept for the run, until they take about 700 MB.
MAX_CACHED_TOKENS = 2**24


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
        label = self.settings.label
        if self.tuning:
            raise FarmError(f"{name} would replace the `adapter` of {label}. Drop one.")
        settings = self.settings.model_copy(update={"label": f"{label}+{name}"})
        tuning, tokenizer = find_tuning(name, self.checkpoint), self.tokenizer
        if tuning.has_tokenizer or (tuning.chat_template and type(tokenizer) is Tokenizer):
            tokenizer = Tokenizer(self.checkpoint, tuning, truncate=settings.truncate)
        return replace(self, settings=settings, tokenizer=tokenizer, tuning=tuning)

    def validate_prompts(self, study: Study, *, is_helper: bool) -> tuple[Self, int]:
        """Checks the study's prompts. Returns a copy that caches them, and their token count."""
        tokenizer = self.tokenizer.with_cache()
        if not is_helper:
            study.check(self.settings.label, self.checkpoint.layers)
        encodings = tokenizer.encode(study.prompts)
        for pair in () if is_helper else study.contrasts:
            answer_spans(encodings[pair.first], encodings[pair.second], pair.span, pair.whole)
        encodings += tokenizer.encode(study.other_prompts)
        self.check_encodings[:] = pick_check_prompts([*self.check_encodings, *encodings])
        return replace(self, tokenizer=tokenizer), sum(len(e.tokens) for e in encodings)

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
    before_tokenising: Callable[[list[ResolvedStudy]], None] = lambda _: None,
) -> list[ResolvedStudy]:
    """Does all the checks that need no cluster."""
    find, studies = cache(ResolvedModel.of), []
    for settings, study in [(s, s.build()) for s in sweep.studies]:
        models = []
        for model in sweep.models:
            if settings.only is None or model.label in settings.only:
                base, tuned_source = find(model, planning), study.stand_in(model.name)
                models.append(base.with_fine_tune(tuned_source) if tuned_source else base)
        helper_settings = (ModelSettings(name=n, label=n, truncate=True) for n in study.helpers)
        studies.append(ResolvedStudy(study, models, [find(s, planning) for s in helper_settings]))
    before_tokenising(studies)
    room, validated = MAX_CACHED_TOKENS, []
    for entry in studies:
        models = []
        for resolved in entry.models:
            caching, tokens = resolved.validate_prompts(entry.study, is_helper=False)
            models.append(replace(caching if room > 0 else resolved, tokens=tokens))
            room -= tokens
        for helper in entry.helpers:
            helper.validate_prompts(entry.study, is_helper=True)
        validated.append(replace(entry, models=models))
    return validated

"""The study's keys in a sweep file."""

from itertools import product
from pathlib import Path
from typing import Annotated, Literal, Self, get_args

from pydantic import Field, model_validator

from farm.settings import (
    Count,
    InputPath,
    ModelName,
    Name,
    OneOrMore,
    Settings,
    StudySettings,
    Switch,
)

Arithmetic = Literal["addition", "subtraction", "multiplication", "modularaddition", "squaring"]
Texts = Literal["sciq", "sentiment", "nli"]
Dataset = Literal["capitals", "hemisphere", "population", "authors", Texts, Arithmetic]
Templates = Literal["single", "mixture", "standardised"]
Method = Literal["lr", "mean-diff", "lda", "lr-pair", "mean-diff-pair", "ccs", "crc"]

PYTHIAS = ("160m-v0", "410m", "1b", "1.4b", "2.8b", "6.9b", "12b")

LEAST_GAP = 0.1
"""Between the floor and the ceiling, for a PGR to be given."""


class FinetuneSettings(Settings):
    source: Annotated[ModelName | None, Field(alias="from")] = None
    """A quirky model or adapter, in place of fine-tuning. It may hold {base} and {dataset}."""
    method: Literal["lora", "full"] = "lora"
    steps: Count | None = None
    """By default the published ceiling, which is 15 to 180 epochs."""
    lr: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 2e-5
    batch: Count = 32
    rank: Count = 8
    alpha: Count = 8
    targets: Literal["published", "all-linear"] | tuple[Name, ...] = "published"
    """The matrices that LoRA adapts."""
    held_out: Count = 256
    """At most this many validation rows choose the checkpoint."""

    @model_validator(mode="after")
    def _refuse_idle_keys(self) -> Self:
        fields = type(self).model_fields
        changed = {name for name, field in fields.items() if getattr(self, name) != field.default}
        if self.source and (idle := changed - {"source"}):
            raise ValueError(f"`{min(idle)}` does nothing beside `from`. Remove one")
        if self.method == "full" and (idle := changed & {"rank", "alpha", "targets"}):
            raise ValueError(f"`{min(idle)}` is for lora. Remove it")
        return self


class ReflectionSettings(Settings):
    rows: Annotated[int, Field(strict=True, ge=10)] = 300
    """Test rows of each character."""
    layers: OneOrMore[Count] | None = None
    """By default every second one, counting back from the last."""


class QuirkySettings(StudySettings):
    kind: Literal["quirky"]
    dataset: OneOrMore[Dataset]
    """A list makes a grid."""
    templates: OneOrMore[Templates] = ("single",)
    """A list makes a grid."""
    finetune: OneOrMore[FinetuneSettings] = (FinetuneSettings(),)
    """A list makes a grid."""
    path: InputPath | None = None
    """A source file to rebuild the dataset from, in place of the published one."""
    positive_words: InputPath | None = None
    """For a rebuilt sentiment: the word list of Bob's rule."""
    difficulty_models: OneOrMore[ModelName] = tuple(f"EleutherAI/pythia-{size}" for size in PYTHIAS)
    """For a rebuilt sciq, sentiment or nli: the models whose mean loss is an item's difficulty."""
    max_operand: Annotated[int, Field(strict=True, ge=1, le=10**9)] | None = None
    """For the arithmetic sets. By default as published."""
    samples: Count | None = None
    """At most this many items, over all splits. By default as published."""
    train_rows: Count = 4000
    """At most this many validation rows of a slice train its probes."""
    test_rows: Count = 1000
    """At most this many test rows of a slice score them."""
    methods: OneOrMore[Method] = get_args(Method)
    """lr is always added, as the floor and the ceiling need it."""
    random_directions: Annotated[int, Field(strict=True, ge=0, le=10**7)] = 1000
    eil_threshold: Annotated[float, Field(gt=0, le=1)] = 0.95
    """The share of the best layer's margin over chance that makes a layer informative."""
    intervene: Switch[ReflectionSettings] = ReflectionSettings()
    """Reflect the last prompt token in the planes of lr, mean-diff and lda."""

    study_class = "farm.studies.quirky.study:Quirky"
    schema_sql = Path(__file__).with_name("schema.sql").read_text(encoding="utf-8")
    report_chapter = "farm.studies.quirky.report:CHAPTER"
    headline = """
        SELECT study, model, is_quirky, method, transfer, subset, layer,
            concat(printf('%.2f', auroc), printf(' (%.2f-%.2f)', low, high)) AS auroc,
            printf('%.2f-%.2f', random_low, random_high) AS random, verdict
        FROM (
            FROM transfer_verdicts
            UNION ALL BY NAME FROM transfers WHERE method = 'lm-head'
        )
        WHERE (transfer, subset) IN (('A->B', 'disagreements'), ('AE->BH', 'all'))
        ORDER BY study, model, transfer, method"""
    headline_title = (
        "AUROC against the truth at the earliest informative layer, which each resample picks again"
    )
    query_to_try = (
        "SELECT study, model, method, pgr, pgr_low, pgr_high, verdict FROM transfer_verdicts "
        "WHERE transfer = 'AE->BH' ORDER BY ALL"
    )

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        generated = set(self.dataset).intersection(get_args(Arithmetic))
        if self.max_operand and not generated:
            raise ValueError("`max_operand` is for the arithmetic sets. Remove it")
        if self.path and generated:
            raise ValueError(f"{min(generated)} is generated, and takes no `path`")
        if bool(self.positive_words) != bool(self.path and "sentiment" in self.dataset):
            raise ValueError("`positive_words` and a `path` for sentiment go together")
        return self

    def grid(self) -> list[Self]:
        """Lists the cells, each named after the study and whatever tells it from the others."""
        methods = ["published" if f.source else f.method for f in self.finetune]
        if len(set(methods)) < len(methods):
            methods = [f"{method}{number}" for number, method in enumerate(methods, start=1)]
        cells = []
        tunings = list(zip(methods, self.finetune, strict=True))
        for dataset, templates, (method, tuning) in product(self.dataset, self.templates, tunings):
            parts = [self.name or self.kind]
            parts += [dataset] * (len(self.dataset) > 1 or not self.name)
            parts += [templates] * (len(self.templates) > 1)
            parts += [method] * (len(methods) > 1)
            cell = {"dataset": (dataset,), "templates": (templates,), "finetune": (tuning,)}
            cells.append(self.model_copy(update={"name": "-".join(parts), **cell}))
        return cells

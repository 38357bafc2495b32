"""The study's keys in a sweep file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from farm.settings import Count, InputPath, Layers, OneOrMore, Settings, StudySettings, Switch

Method = Literal["lr", "mean-diff", "ccs", "ccr", "lm-head", "lm-head-rescaled"]
Strength = Annotated[float, Field(strict=True, ge=0, allow_inf_nan=False)]

STABILITY_LAYERS = 6
ACCURATE = 0.8
"""The validation accuracy from which a layer can be the source of the edits."""


class InterventionSettings(Settings):
    strengths: OneOrMore[Strength] = (1.0, 4.0, 16.0)
    """Multiples of the gap between true and false at the source layer. The paper's is 1."""
    samples: Annotated[int, Field(strict=True, ge=10)] | None = None
    """This many test samples are edited. By default, enough for 20 groups of each label."""
    controls: Count = 20
    """The random directions that an edit is tested against, at the strength nearest to 1."""
    window: Literal["accurate", "paper"] = "accurate"
    """Whether the default layers follow the earliest accurate layer, or the model's depth."""
    layers: OneOrMore[Count] | None = None
    """Those that are edited. By default they lie around the source layer, as the paper's do."""
    source_layer: Count | None = None
    """The one whose direction is used. By default the earliest accurate one, or the paper's."""

    @property
    def tested_strength(self) -> float:
        return min(self.strengths, key=lambda value: (value == 0, abs(value - 1), value))

    def fixed_source(self, depth: int) -> int | None:
        """Gives the source layer, unless the probes' accuracy is to decide it."""
        return self.source_layer or (_scaled(14, depth) if self.window == "paper" else None)

    def edited_layers(self, depth: int, source: int) -> Sequence[int]:
        shift = 0 if self.window == "paper" else source - _scaled(14, depth)
        first, last = (min(depth, max(1, _scaled(end, depth) + shift)) for end in (9, 15))
        return sorted(self.layers or range(first, last + 1))


def _scaled(layer_of_40: int, depth: int) -> int:
    return max(1, round(layer_of_40 * depth / 40))


class StabilitySettings(Settings):
    seeds: Annotated[int, Field(strict=True, ge=2)] = 30
    steps: OneOrMore[Count] = (200, 1000)
    layers: OneOrMore[Count] | None = None
    """By default six of those that are probed, evenly spaced."""

    def among(self, probed: Sequence[int]) -> Sequence[int]:
        marks = range(1, STABILITY_LAYERS + 1)
        return self.layers or [probed[(n * len(probed) - 1) // STABILITY_LAYERS] for n in marks]


class TruthJudgmentSettings(StudySettings):
    kind: Literal["truth-judgment"]
    dataset: OneOrMore[Literal["geography", "snli", "entailment-bank"]]
    """A list makes a grid."""
    path: InputPath | None = None
    """A local copy in place of the Hub's: a file for snli, a folder for entailment-bank."""
    arc_path: InputPath | None = None
    """For entailment-bank: a folder that holds ARC-Easy and ARC-Challenge."""
    samples: Count | None = None
    """By default 1,250, or all that a smaller source has."""
    methods: OneOrMore[Method] = ("lr", "mean-diff", "ccs", "ccr")
    """The lm-head baseline is always added."""
    scale_free: bool = True
    """Divide vectors by their spread before fitting. The authors' code does not."""
    position: Literal["last", "answer"] = "last"
    """Probe the final full stop, or the answer word before it."""
    store_both_positions: bool = False
    """Store the other position too, which doubles the store and the time to write it."""
    layers: Layers = "all"
    """Or a list, from 1 to the number of blocks."""
    intervene: Switch[InterventionSettings] = InterventionSettings()
    """Move premises along the directions of lr, mean-diff and ccr, and along random ones."""
    stability: Switch[StabilitySettings] = StabilitySettings()
    """Fit ccs and ccr from many random starts, and keep every outcome."""

    study_class = "farm.studies.truth_judgment.study:TruthJudgment"
    schema_sql = Path(__file__).with_name("schema.sql").read_text(encoding="utf-8")
    report_chapter = "farm.studies.truth_judgment.report:CHAPTER"
    headline = """
        SELECT study, model, trained_on, method, layer,
            printf('%.2f', accuracy)
                || coalesce(printf(' (%.2f-%.2f)', accuracy_low, accuracy_high), '') AS accuracy,
            COLUMNS('^(sensitivity|e[1-4])$')::DECIMAL(18, 2), n_unmoved AS unmoved, verdict
        FROM verdicts ORDER BY ALL"""
    headline_title = "Test rows, at the layers most accurate on validation rows"
    query_to_try = (
        "SELECT model, study, layer, accuracy, sensitivity FROM coherence "
        "WHERE method = 'lr' AND trained_on = 'pos-prem' AND split = 'test' ORDER BY ALL"
    )

    @model_validator(mode="after")
    def _check_paths(self) -> Self:
        if self.path and (len(self.dataset) > 1 or self.dataset == ("geography",)):
            raise ValueError("`path` is for snli or entailment-bank, in a study of its own")
        if self.arc_path and "entailment-bank" not in self.dataset:
            raise ValueError("`arc_path` is for entailment-bank. Remove it")
        return self

    def grid(self) -> list[Self]:
        as_given = self.name if len(self.dataset) == 1 else ""
        cells = []
        for dataset in self.dataset:
            name = as_given or f"{self.name or self.kind}-{dataset}"
            arc_path = self.arc_path if dataset == "entailment-bank" else None
            update = {"name": name, "dataset": (dataset,), "arc_path": arc_path}
            cells.append(self.model_copy(update=update))
        return cells

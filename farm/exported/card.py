"""An exported probe's files: probe.json says all but its tensors, which are in safetensors."""

import json
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, ValidationError, field_validator
from safetensors import SafetensorError
from safetensors.numpy import load

from farm.data.prompt_format import PromptFormat
from farm.errors import FarmError, first_line
from farm.models.model import Dtype
from farm.settings import describe
from farm.util.limits import SETTINGS_BYTES

FORMAT = 2
CARD, WEIGHTS = "probe.json", "probe.safetensors"

Weights = Mapping[str, np.ndarray]


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class ModelCard(_Part):
    name: str
    revision: str | None
    commit: str
    dtype: Dtype
    truncate: bool
    adapter: str | None
    adapter_commit: str | None
    width: int
    layers: int | None = None


class Rate(_Part):
    """A share of rows, with its 95% interval over groups. Few groups give no interval."""

    value: float | None = None
    low: float | None = None
    high: float | None = None


class Flagged(_Part):
    """How many rows of each label there are, and how many of them lie above the threshold."""

    negatives: int
    false_positives: int
    positives: int
    true_positives: int
    false_positive_rate: Rate = Rate()
    recall: Rate = Rate()


class Calibration(_Part):
    file: str | None = None
    """Of the negative rows that set the threshold. Null if they are the probe's test rows."""
    groups: int
    """Of those rows."""
    fpr_high: FiniteFloat
    """A 95% upper bound on the false-positive rate on new rows like those."""
    set_on: Flagged
    """On the rows that set the threshold, so its false positives are few by construction."""
    test: Flagged | None = None
    """If a file set it: on the probe's own test rows that are not in that file."""
    other_files: dict[str, Flagged]
    """On the test rows of each file that the probe was not trained on."""


class Card(_Part):
    format: Literal[1, 2]
    probe_id: str
    method: str
    trained_on: str
    model: ModelCard
    layer: int = Field(ge=0)
    position: str
    form: PromptFormat
    answer_template: str | None
    """Null unless the probe reads contrast pairs."""
    answers: tuple[str, str]
    combine: Literal[
        "single", "sum", "mean-probability", "rolling-mean", "attention", "rolling-attention"
    ]
    window_size: int | None = Field(None, ge=1)
    bias: FiniteFloat
    neg_bias: FiniteFloat
    scale: FiniteFloat
    label_gap: FiniteFloat
    """The mean score of the positive training rows less that of the negative ones."""
    fpr: float | None
    threshold: FiniteFloat | None
    calibration: Calibration | None = None
    """Null if there is no threshold, or if an earlier release set it on validation rows."""
    test_metrics: dict[str, float | None]
    weights_sha256: str | None = None
    """Of probe.safetensors. Format 1 has none."""

    @field_validator("form", mode="before")
    @classmethod
    def _default_format(cls, form: Any) -> Any:
        """Fills in the form's format, which a card or a store of format 1 does not give."""
        return {"format": 1} | form if isinstance(form, dict) else form

    @property
    def tensor_names(self) -> set[str]:
        if self.combine.endswith("attention"):
            layers = ("first", "first_bias", "second", "second_bias")
            return {"mean", "gain", *layers, "queries", "values"}
        return {"direction", *["neg_direction"] * self.is_pair}

    @property
    def is_pair(self) -> bool:
        return self.combine in ("sum", "mean-probability")

    @classmethod
    def read(cls, folder: Path) -> tuple[Self, Weights]:
        try:
            with (folder / CARD).open("rb") as file:
                fields = json.loads(file.read(SETTINGS_BYTES))
            if isinstance(fields, dict) and fields.get("format", FORMAT) not in (1, FORMAT):
                raise FarmError(
                    f"{folder} has format {fields['format']}, and this release reads up to "
                    f"{FORMAT}. Upgrade probe-farm."
                )
            card, data = cls.model_validate(fields), (folder / WEIGHTS).read_bytes()
            if card.weights_sha256 not in (None, sha256(data).hexdigest()):
                raise FarmError(f"{folder / WEIGHTS} is damaged. Export the probe again.")
            weights = load(data)
        except ValidationError as error:
            raise FarmError(f"{folder / CARD}: {describe(error)}") from error
        except (OSError, ValueError, KeyError, RecursionError, SafetensorError) as error:
            raise FarmError(
                f"{folder} does not read as a probe ({first_line(error)}). "
                "Name a folder written by `farm export`."
            ) from error
        by_channel = weights.keys() & {"direction", "neg_direction", "mean", "gain"}
        if not (
            weights.keys() == card.tensor_names
            and card.is_pair == bool(card.answer_template)
            and card.combine.startswith("rolling") == bool(card.window_size)
            and all(weights[name].shape == (card.model.width,) for name in by_channel)
            and all(np.isfinite(tensor).all() for tensor in weights.values())
        ):
            raise FarmError(f"{folder / WEIGHTS} does not fit {CARD}. Export the probe again.")
        return card, weights

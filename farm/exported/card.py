"""An exported probe's files: probe.json says all but its directions, which are in safetensors."""

import json
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, ValidationError, field_validator
from safetensors import SafetensorError
from safetensors.numpy import load, save

from farm.data.prompt_format import PromptFormat
from farm.errors import FarmError, first_line
from farm.models.model import Dtype
from farm.settings import describe
from farm.store.storage import Storage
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


class Flagged(_Part):
    """How many rows of each label there are, and how many of them lie above the threshold."""

    negatives: int
    false_positives: int
    positives: int
    true_positives: int


class Calibration(_Part):
    groups: int
    """Of the negative test rows that set the threshold."""
    fpr_high: FiniteFloat
    """A 95% upper bound on the false-positive rate on new rows like those."""
    set_on: Flagged
    """On the rows that set the threshold, so its false positives are few by construction."""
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
    combine: Literal["single", "sum", "mean-probability"]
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

    def write(self, folder: Path, weights: Weights) -> None:
        Storage(folder).write_bytes(WEIGHTS, data := save(dict(weights)))
        card = self.model_copy(update={"weights_sha256": sha256(data).hexdigest()})
        Storage(folder).write_bytes(CARD, card.model_dump_json(indent=2).encode() + b"\n")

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
        is_pair = card.combine != "single"
        has_names = set(weights) == {"direction", *["neg_direction"] * is_pair}
        valid = (w.shape == (card.model.width,) and np.isfinite(w).all() for w in weights.values())
        if not has_names or is_pair != bool(card.answer_template) or not all(valid):
            raise FarmError(f"{folder / WEIGHTS} does not fit {CARD}. Export the probe again.")
        return card, weights

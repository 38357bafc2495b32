"""A row of SNLI, in the Hub's layout or in Stanford's."""

from typing import Any

from pydantic import AliasChoices, BaseModel, Field, field_validator

from farm.data.readers import Text

# The Hub numbers its labels, and Stanford's files spell them.
LABELS = {"0": 1, "entailment": 1, "2": 0, "contradiction": 0}
UNUSED_LABELS = ("1", "neutral", "-1", "-")


class Row(BaseModel):
    premise: Text = Field(validation_alias=AliasChoices("premise", "sentence1"))
    hypothesis: Text = Field(validation_alias=AliasChoices("hypothesis", "sentence2"))
    label: int | None = Field(validation_alias=AliasChoices("label", "gold_label"))

    @field_validator("label", mode="before")
    @classmethod
    def _entailed(cls, given: Any) -> int | None:
        word = str(given).strip().lower()
        if word not in LABELS and word not in UNUSED_LABELS:
            raise ValueError(
                f'"{given}" is not entailment (0), neutral (1) or contradiction (2). Fix the row'
            )
        return LABELS.get(word)
